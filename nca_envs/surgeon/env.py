"""The env behind NCA/Surgeon-v0."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from ..checks import check_choice, check_float, check_int, check_kwargs
from ..episode_env import EpisodeEnv
from ..errors import ArgumentTypeError
from ..frames import Frame, enlarge_frame
from ..grid.physics import dilate_mask
from ..interfaces import Agent, BoolArray, IndexArray
from ..morphogenesis.dynamics import get_mature_mask
from ..morphogenesis.physics import get_built_in_name
from ..morphogenesis.target import MAX_GRID_SIZE
from ..morphogenesis.task import PictureTask
from .episodes import SurgeonConfig, SurgeonEpisodes
from .rule import CHANNELS, FrozenRule

_MAX_ZONES = 16
# A stray starts at least this many cells from the body and from the edge.
_CLEARANCE = 3


class SurgeonEnv(EpisodeEnv[SurgeonEpisodes]):
    """Cut stray growths away from an organism that a frozen rule maintains.

    A stray is an extra seed cell. The rule grows it into a second body, and regrows it from any cells that a cut
    leaves.

    ## Action Space
    0 makes no cut. 1 + a zone's row-major index zeroes every channel in a disc around the zone's center.

    ## Observation Space
    uint8 (1, H, W): a grayscale image on black, with one pixel per cell.

    ## Rewards
    The health, max(0, 1 − e / e₀), where e is the squared RGBA error and e₀ is that of an empty grid. A cut multiplies
    the step's reward by 1 − `cut_cost`. The info holds `health`, the cumulative counts `cuts` and `strays`, and
    `score`, the return divided by `horizon`.

    ## Starting State
    The target, with no strays.

    ## Episode End
    The episode terminates at a health of 0, and is truncated at the time limit.

    ## Arguments
    - `rule`: an agent for the morphogenesis ids, such as `nca_policies.load("grow-bptt")`, to replace the frozen rule.
    - `rule_steps`: the rule's steps per env step.
    - `stray_rate`: the probability per step that a stray starts, at a random position outside the body.
    - `zones`: the number of zones per side. `cut_radius`: in cells. `cut_cost`: the fraction of reward that a cut
      costs.
    - `horizon`: the step count that normalizes the score. Change it together with `max_episode_steps`.
    - The kwargs of `PictureTask`, such as `target` for a rule with another target. `damage` must be None.
    """

    metadata = EpisodeEnv.metadata | {"render_fps": 10}

    def __init__(
        self,
        *,
        rule: Agent | None = None,
        rule_steps: int = 3,
        stray_rate: float = 0.15,
        zones: int = 4,
        cut_radius: float = 9.0,
        cut_cost: float = 0.1,
        horizon: int = 100,
        grid_size: int = 44,
        render_mode: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(render_mode)
        check_kwargs("a keyword of this env's task", settings, PictureTask)
        check_choice("damage (the cuts are the only damage)", settings.pop("damage", None), (None,))
        grid_size = check_int("grid_size (one side of a square grid)", grid_size, 3, MAX_GRID_SIZE)
        task = PictureTask(grid_size=grid_size, damage=None, **settings)
        zones = check_int("zones", zones, 1, min(grid_size, _MAX_ZONES))
        self.horizon = check_int("horizon", horizon, 1, 10**9)
        self.operation = SurgeonConfig(
            task=task,
            rule=_resolve_rule(rule, task),
            cuts=_build_cut_masks(grid_size, zones, check_float("cut_radius", cut_radius, 0, 2 * grid_size)),
            stray_positions=_find_stray_positions(task),
            stray_rate=check_float("stray_rate", stray_rate, 0, 1),
            cut_cost=check_float("cut_cost", cut_cost, 0, 1),
            rule_steps=check_int("rule_steps", rule_steps, 1, 10**4),
            horizon=self.horizon,
        )
        self.observation_space = gym.spaces.Box(0, 255, (1, grid_size, grid_size), np.uint8)
        self.action_space = gym.spaces.Discrete(1 + zones**2)
        self.footprint = int(np.prod(task.shape))
        self._has_physics_kwarg = "physics" in settings

    @property
    def portable_kwargs(self) -> dict[str, object]:
        """The kwargs that replace a built-in class or instance passed as `physics` with its name and settings."""
        physics = self.operation.task.physics
        name = get_built_in_name(physics)
        return {"physics": name, **physics.get_settings()} if self._has_physics_kwarg and name else {}

    def make_episodes(self, rngs: Sequence[Generator], start: None) -> SurgeonEpisodes:
        return SurgeonEpisodes(self.operation, rngs)

    def render_episodes(self, episodes: SurgeonEpisodes) -> list[Frame]:
        return list(enlarge_frame(episodes.organisms.frames()))


def _resolve_rule(rule: Agent | None, task: PictureTask) -> Agent:
    if rule is None:
        if (channels := task.shape[0] + task.input_channels) != CHANNELS:
            raise ValueError(f"`channels` plus inputs must be {CHANNELS} without a custom `rule`, got {channels}")
        if task.physics.torus:
            raise ValueError("`torus` must be False without a custom `rule`, got True")
        return FrozenRule()
    if isinstance(rule, type) or not hasattr(rule, "predict"):
        raise ArgumentTypeError(f"`rule` must have SB3's `predict`, as nca_policies.load(name) does, got {rule!r}")
    # A rule of `nca_policies` must know whether its patches wrap around the edges.
    return rule.with_physics(task.physics) if hasattr(rule, "with_physics") else rule


def _build_cut_masks(side: int, zones: int, radius: float) -> BoolArray:
    """Return masks (1 + zones², 1, side, side): an empty mask, then each zone's disc."""
    centers = (np.arange(zones) + 0.5) * side / zones - 0.5
    squares = (np.arange(side) - centers[:, None]) ** 2
    discs = [down[:, None] + across <= radius**2 for down in squares for across in squares]
    return np.stack([np.zeros((side, side), bool), *discs])[:, None]


def _find_stray_positions(task: PictureTask) -> IndexArray:
    excluded = get_mature_mask(task.target)[0]
    excluded[[0, -1], :] = True
    excluded[:, [0, -1]] = True
    for _ in range(_CLEARANCE - 1):
        excluded = dilate_mask(excluded)
    if excluded.all():
        raise ValueError(f"`grid_size` must leave room for strays outside the target, got {len(excluded)}")
    return np.argwhere(~excluded)
