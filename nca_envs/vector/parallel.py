"""PettingZoo's parallel envs: each cell as an agent, and the steward against the attacker."""

import copy
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from ..checks import check_int
from ..episode_env import Info, Options
from ..frames import Frame
from ..grid.episodes import GridEpisodes
from ..substrate.env import AttackEnv, StewardEnv
from ..substrate.episodes import SubstrateEpisodes
from .batch import NO_LIMIT, Batch, EnvSource
from .cells import Cells, require_grid_task

AgentDict = dict[str, Any]
DUEL_IDS = ("NCA/Substrate-v0", "NCA/Substrate-v1")


def parallel_env(
    env_id: EnvSource = "NCA/Regenerate-v0", *, max_cycles: int | None = None, **kwargs: Any
) -> pettingzoo.ParallelEnv:
    """Return a PettingZoo env in which each cell is an agent or, for a steward's id, the two-player `DuelEnv`.

    Args:
        env_id: a morphogenesis or pattern id, a `Task`, "NCA/Substrate-v0" or "NCA/Substrate-v1".
        max_cycles: PettingZoo's name for `max_episode_steps`.
        **kwargs: those of `gym.make`; `active_channels` and `reward_radius` for cells; `wounds` for the attacker.
    """
    if max_cycles is not None:
        kwargs["max_episode_steps"] = max_cycles
    if isinstance(env_id, str) and env_id.removeprefix("nca_envs:") in DUEL_IDS:
        return DuelEnv(env_id, **kwargs)
    return CellsEnv(env_id, **kwargs)


class _BatchParallelEnv(pettingzoo.ParallelEnv):
    """A batch of one episode, in which all agents stay active until it ends."""

    def __init__(self, batch: Batch, observation_spaces: dict[str, Any], action_spaces: dict[str, Any]) -> None:
        self.batch = batch
        self.observation_spaces = observation_spaces
        self.action_spaces = action_spaces
        self.possible_agents = list(observation_spaces)
        self.agents: list[str] = []
        self.metadata = batch.env.metadata | {"name": batch.name, "is_parallelizable": True}
        self.render_mode = batch.env.render_mode
        self.state_space = batch.env.observation_space
        self.max_cycles = batch.limit

    def observation_space(self, agent: str) -> spaces.Space:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Space:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Options = None) -> tuple[AgentDict, AgentDict]:
        # PettingZoo's API requires an env to ignore unknown options.
        supported = ("grid", "goal", "next_goal")
        self.batch.reset(seed, {key: value for key, value in (options or {}).items() if key in supported})
        self.agents = list(self.possible_agents)
        self._on_reset()
        return self._to_agent_dict(self._get_observations()), self._to_agent_dict(self._get_infos())

    def step(self, actions: AgentDict) -> tuple[AgentDict, AgentDict, AgentDict, AgentDict, AgentDict]:
        if not self.agents:
            raise ResetNeeded("no episode is in progress: call reset()")
        unmatched = actions.keys() ^ self.action_spaces.keys()
        if unmatched:
            first = min(map(str, unmatched))
            raise ValueError(f"`actions` must have exactly one entry per agent, got a missing or unknown key {first!r}")
        rewards = self._to_agent_dict(self._apply_actions([actions[agent] for agent in self.agents]))
        terminated = self.batch.episodes.get_done_mask().item()
        truncated = bool(self.batch.episodes.steps[0] >= check_int("max_cycles", self.max_cycles, 1, NO_LIMIT))
        terminations, truncations = dict.fromkeys(self.agents, terminated), dict.fromkeys(self.agents, truncated)
        if terminated or truncated:
            self.agents = []
        observations, infos = self._to_agent_dict(self._get_observations()), self._to_agent_dict(self._get_infos())
        return observations, rewards, terminations, truncations, infos

    def _to_agent_dict(self, values: Iterable[Any]) -> AgentDict:
        return dict(zip(self.possible_agents, values, strict=True))

    def state(self) -> np.ndarray:
        """Return the single env's observation."""
        return self.batch.episodes.observe()[0]

    def render(self) -> Frame | None:
        return self.batch.render()[0]

    def _on_reset(self) -> None:
        pass

    def _get_observations(self) -> Iterable[np.ndarray]:
        raise NotImplementedError

    def _get_infos(self) -> list[Info]:
        raise NotImplementedError

    def _apply_actions(self, actions: list[Any]) -> list[float]:
        raise NotImplementedError


class CellsEnv(_BatchParallelEnv):
    """Agent `cell_{row}_{col}` observes its patch, (3, 3, channels), outputs its update and gets its cell's reward.

    A dead cell remains an agent, since it may become alive. Its info holds `alive` and the grid's `score`. `CellVecEnv`
    documents `active_channels` and `reward_radius`.
    """

    def __init__(
        self, env_id: EnvSource, *, active_channels: int | None = None, reward_radius: int = 0, **kwargs: Any
    ) -> None:
        batch = Batch[GridEpisodes].make(env_id, 1, **kwargs)
        self.cells = Cells(batch, active_channels=active_channels, reward_radius=reward_radius)
        names = ["_".join(["cell", *map(str, position)]) for position in np.ndindex(require_grid_task(batch).shape[1:])]
        # A space holds a generator, so each agent needs its own. Shallow copies share only the bounds.
        observation_spaces = {name: copy.copy(self.cells.observation_space) for name in names}
        super().__init__(batch, observation_spaces, {name: copy.copy(self.cells.action_space) for name in names})

    def _get_observations(self) -> Iterable[np.ndarray]:
        return self.cells.observe()

    def _get_infos(self) -> list[Info]:
        score = self.batch.get_infos()[0]["score"]
        return [{"alive": alive, "score": score} for alive in self.batch.episodes.alive().ravel().tolist()]

    def _apply_actions(self, actions: list[Any]) -> list[float]:
        return self.cells.step(actions).tolist()


class DuelEnv(_BatchParallelEnv):
    """A zero-sum game between the `steward` of `env_id` and the `attacker` of NCA/SubstrateAttack-v0, on one world.

    Each has the spaces of its single-agent env, so agents trained there can play here. The attacker has `wounds` damage
    actions and gets the negative of the steward's reward. Its info holds `action_mask`.
    """

    def __init__(self, env_id: EnvSource = DUEL_IDS[0], *, wounds: int = 12, **kwargs: Any) -> None:
        batch = Batch[SubstrateEpisodes].make(env_id, 1, **kwargs)
        self.steward = cast(StewardEnv, batch.env)
        shared = {name: getattr(self.steward, name) for name in ("size", "horizon", "zones", "observation")}
        self.attacker = AttackEnv(wounds=wounds, **shared)
        players = {"steward": self.steward, "attacker": self.attacker}
        observation_spaces = {name: env.observation_space for name, env in players.items()}
        super().__init__(batch, observation_spaces, {name: env.action_space for name, env in players.items()})

    def _on_reset(self) -> None:
        self.batch.episodes.wounds_remaining[:] = self.attacker.wounds

    def _get_observations(self) -> Iterable[np.ndarray]:
        return [self.batch.episodes.observe(env)[0] for env in (self.steward, self.attacker)]

    def _get_infos(self) -> list[Info]:
        info = self.batch.get_infos()[0]
        # `Discrete.sample` requires an int8 mask.
        mask = self.attacker.compute_action_masks(self.batch.episodes)[0].astype(np.int8)
        return [info, info | {"score": -info["score"], "action_mask": mask}]

    def _apply_actions(self, actions: list[Any]) -> list[float]:
        steward_action = self.steward.check_actions(actions[0], ())
        attacker_action = self.attacker.check_actions(actions[1], ())
        self.attacker.apply_action(self.batch.episodes, 0, attacker_action.item())
        reward = self.batch.episodes.step(steward_action[None]).item()
        return [reward, -reward]
