"""Long runs of episodes: advancing them quickly, and the overgrowth of an organism at their end."""

import math
from typing import Any

import numpy as np
import torch

from nca_envs.checks import check_array
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.task import Task
from nca_envs.interfaces import Agent, Float64Array
from nca_envs.morphogenesis import dynamics
from nca_envs.morphogenesis.rotation import AnyRotation
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.rules.base import Rule
from nca_policies.rules.cell import CellRule
from nca_policies.rules.registry import LOCAL_RULES

from .player import Player

# Fire masks are sampled in chunks of this many steps.
_CHUNK_STEPS = 64


def advance_episodes(player: Player[GridEpisodes], steps: int) -> None:
    """Play `steps` steps. A built-in rule uses `rollout` with the env's fire masks, which is several times faster."""
    # The leaderboards wrap an agent to check its locality, which a built-in rule has by construction.
    rule: Any = getattr(player.agent, "unchecked_agent", player.agent)
    if can_use_rollout(rule, player.episodes.task):
        player.returns += advance_by_rollout(rule, player.episodes, steps)
    else:
        player.play(steps)


def advance_by_rollout(rule: Rule, episodes: GridEpisodes, steps: int) -> Float64Array:
    """Advance `episodes` by `steps` steps of `rule.rollout`, and return the sum of each episode's rewards."""
    returns = np.zeros(len(episodes.grids))
    rule.eval()
    generator = torch.Generator()  # It does not affect the result, but leaves torch's global RNG state unchanged.
    while steps > 0:
        step_count = episodes.count_steps_to_event(min(steps, _CHUNK_STEPS))
        fire = torch.from_numpy(np.stack([episodes.draw_fire() for _ in range(step_count)]))[:, :, None]
        grids, inputs = torch.from_numpy(episodes.grids), torch.from_numpy(episodes.inputs)
        with torch.no_grad():
            physics = episodes.task.physics
            grids = rule.rollout(grids, step_count, physics=physics, inputs=inputs, fire=fire, generator=generator)
        final_grids = check_array("the rule's states", grids.numpy(), episodes.grids.shape)
        returns += episodes.skip_steps(final_grids, step_count)
        steps -= step_count
    return returns


def can_use_rollout(agent: Agent, task: Task) -> bool:
    """Return whether `agent` is a built-in rule whose rollout equals its steps in the env of `task`."""
    if not isinstance(agent, Rule) or type(agent) not in (CellRule, *LOCAL_RULES.values()):
        return False
    physics = task.physics
    weights = next(agent.parameters())
    return (
        (physics.has_kernels or physics.has_fixed_mask)
        and not physics.state_noise
        and physics.torus == agent.torus
        and physics.max_update <= agent.max_update
        and (agent.state_channels, agent.input_channels) == (task.shape[0], task.input_channels)
        and weights.is_cpu
        and weights.dtype is torch.float32
    )


def measure_overgrowth(episodes: GridEpisodes) -> Float64Array:
    """Return each grid's count of mature cells outside the target's alive mask, divided by the target's count.

    The result is NaN unless the task is a `PictureTask`.
    """
    task = episodes.task
    if not isinstance(task, PictureTask):
        return np.full(len(episodes.grids), math.nan)
    targets = episodes.targets
    if isinstance(task.objective, AnyRotation):
        pairs = zip(episodes.grids[:, : dynamics.VISIBLE], targets, strict=True)
        targets = np.stack([task.objective.fitted(*pair) for pair in pairs])
    outside_mask = ~dynamics.get_alive_mask(targets, task.dimensions)
    stray_mask = dynamics.get_mature_mask(episodes.grids, task.dimensions) & outside_mask
    target_mask = dynamics.get_mature_mask(targets, task.dimensions)
    return stray_mask.reshape(len(targets), -1).sum(1) / target_mask.reshape(len(targets), -1).sum(1)
