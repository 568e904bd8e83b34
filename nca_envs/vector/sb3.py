"""Stable-Baselines3 vector envs over a batch, with one slot (an index of the `VecEnv`) per episode or per cell."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from ..episode_env import Info
from ..grid.episodes import GridEpisodes
from ..interfaces import BoolArray, Episodes, Float64Array, Grids
from .batch import Batch, EnvSource
from .cells import Cells


class SlotVecEnv[EpisodesT: Episodes](VecEnv):
    """The `VecEnv` interface over a batch. `get_attr` reads from the one env that all slots share."""

    def __init__(
        self, batch: Batch[EpisodesT], slots: int, observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        self.batch = batch
        self.spec = batch.spec
        super().__init__(slots, observation_space, action_space)
        self.metadata = dict(batch.env.metadata)
        self._slots_per_episode = max(1, slots // batch.count)

    def _reset_batch(self) -> None:
        """Reset every episode. After `seed(s)`, episode i has the seed s + i."""
        if len(key_sets := set(map(frozenset, self._options))) > 1:
            raise ValueError(f"reset `options` must have the same keys in every env, got {list(map(sorted, key_sets))}")
        options = self._options[:: self._slots_per_episode][: self.batch.count]
        self.batch.reset(self._seeds[0], {key: np.stack([entry[key] for entry in options]) for key in options[0]})
        self._reset_seeds()
        self._reset_options()
        self._update_reset_infos(np.ones(self.batch.count, bool))

    def _update_reset_infos(self, started: BoolArray) -> None:
        infos = self.batch.get_infos()
        for env_index in np.flatnonzero(started[: self.num_envs]).tolist():
            self.reset_infos[env_index * self._slots_per_episode] = infos[env_index]

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def close(self) -> None:
        self.batch.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.batch.render()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = self.spec if attr_name == "spec" else getattr(self.batch.env, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise NotImplementedError(f"cannot set {attr_name!r}: all slots share one env, configured by its kwargs")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise NotImplementedError(f"cannot call {method_name!r}: the slots share one batch and have no separate envs")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # The infos hold episode statistics in Monitor's format, so SB3 can use them.
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


class TrainingVecEnv(SlotVecEnv[GridEpisodes]):
    """A vector env for training only: its slots are reassigned at each step, so they have no episodes."""

    def _autoreset(self, done: BoolArray) -> list[Info]:
        """Reset the episodes where `done` is True, and return their final infos with their statistics."""
        infos = self.batch.get_infos()
        return [infos[env_index] | statistics for env_index, statistics in self.batch.autoreset(done).items()]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # `evaluate_policy` makes this check first, and would then wait forever for an episode to end.
        if wrapper_class is Monitor:
            raise ValueError(
                f"the slots of {type(self).__name__} have no episodes to evaluate. Use nca_training.evaluate(model), "
                f"or evaluate on CellVecEnv({self.batch.name!r}, active_channels={self.action_space.shape[0]})"  # type: ignore[index]
            )
        return super().env_is_wrapped(wrapper_class, indices)


class EpisodicVecEnv[EpisodesT: Episodes](SlotVecEnv[EpisodesT]):
    """A vector env in which each episode has a fixed range of slots, and is reset in the step in which it ends."""

    def _observe(self) -> np.ndarray:
        raise NotImplementedError

    def _step_batch(self) -> tuple[Float64Array, list[Info]]:
        """Apply the pending actions, and return each slot's reward and info."""
        raise NotImplementedError

    def reset(self) -> np.ndarray:
        self._reset_batch()
        self._episode_counts = [0] * self.batch.count
        return self._observe()

    def step_wait(self) -> VecEnvStepReturn:
        size = self._slots_per_episode
        rewards, infos = self._step_batch()
        terminated, truncated = self.batch.get_done_masks()
        done = terminated | truncated
        observations = self._observe()
        if done.any():
            for env_index, statistics in self.batch.autoreset(done).items():
                start, stop = env_index * size, (env_index + 1) * size
                for slot in range(start, stop):
                    infos[slot]["terminal_observation"] = observations[slot]
                    infos[slot]["TimeLimit.truncated"] = not terminated[env_index]
                infos[start] |= statistics
                # To evaluate n episodes, `evaluate_policy` waits for one from each of the last n slots. Successive
                # episodes are also reported from the last slot backward, so that it gets n different ones.
                infos[stop - 1 - self._episode_counts[env_index] % size] |= statistics
                self._episode_counts[env_index] += 1
            self._update_reset_infos(done)
            observations = self._observe()
        return observations, rewards.astype(np.float32), done.repeat(size), infos


class BatchVecEnv(EpisodicVecEnv[Episodes]):
    """Episodes that are stepped together, as a Stable-Baselines3 vector env.

    A finished episode is reset in the same step. Its info then has `terminal_observation`, `TimeLimit.truncated`
    and Monitor's `episode`.

    Args:
        env_id: an NCA id, or a `Task`.
        n_envs: the number of parallel episodes.
        **kwargs: passed to `gym.make`.
    """

    def __init__(self, env_id: EnvSource, n_envs: int = 1, **kwargs: Any) -> None:
        batch = Batch[Episodes].make(env_id, n_envs, **kwargs)
        super().__init__(batch, n_envs, batch.env.observation_space, batch.env.action_space)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Support only the attacker's `action_masks`, which MaskablePPO calls through this method."""
        if method_name != "action_masks" or not hasattr(self.batch.env, "compute_action_masks"):
            return super().env_method(method_name, *args, indices=indices, **kwargs)
        masks = self.batch.env.compute_action_masks(self.batch.episodes)
        return [masks[env_index] for env_index in self._get_indices(indices)]

    def _observe(self) -> np.ndarray:
        return self.batch.episodes.observe()

    def _step_batch(self) -> tuple[Float64Array, list[Info]]:
        rewards, infos = self.batch.step(self._actions), self.batch.get_infos()
        for info in infos:
            info["TimeLimit.truncated"] = False
        return rewards, infos


class CellVecEnv(EpisodicVecEnv[GridEpisodes]):
    """A vector env with one slot per cell of each grid, so that a policy is a local rule that all cells share.

    A cell observes its patch, (3, 3, channels), outputs its update, and gets its term of the grid's reward. All cells
    of a grid end together and are reset in the same step. The info of a grid's first cell holds the grid's info and, at
    the end, Monitor's `episode`. `evaluate_policy` reports the returns of whole grids.

    Args:
        env_id: a morphogenesis or pattern id, or a `Task`.
        n_grids: the number of grids.
        active_channels: the number of leading channels that a cell observes and updates. Other updates are 0.
        reward_radius: each cell's reward is divided equally among the cells within this many rows and columns.
        **kwargs: passed to `gym.make`.
    """

    def __init__(
        self,
        env_id: EnvSource,
        n_grids: int = 1,
        *,
        active_channels: int | None = None,
        reward_radius: int = 0,
        **kwargs: Any,
    ) -> None:
        batch = Batch[GridEpisodes].make(env_id, n_grids, **kwargs)
        self.cells = Cells(batch, active_channels=active_channels, reward_radius=reward_radius)
        super().__init__(batch, self.cells.count, self.cells.observation_space, self.cells.action_space)

    @property
    def grids(self) -> Grids:
        """The whole-grid env's observations, (n_grids, C, H, W)."""
        return self.batch.episodes.observe()

    def _observe(self) -> np.ndarray:
        return self.cells.observe()

    def _step_batch(self) -> tuple[Float64Array, list[Info]]:
        rewards = self.cells.step(self._actions)
        infos: list[Info] = [{} for _ in range(self.num_envs)]
        infos[:: self._slots_per_episode] = self.batch.get_infos()
        return rewards, infos
