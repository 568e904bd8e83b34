"""The state behind every vector env: an env's episodes, their generators, time limits and statistics."""

import time
from collections.abc import Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from ..checks import check_choice, check_int
from ..episode_env import EpisodeEnv, Info, Options, to_info_dicts
from ..frames import Frame
from ..grid.task import Task
from ..interfaces import BoolArray, Episodes, Float64Array

# The maximum number of elements in a batch of observations: 1 GiB of float32.
MAX_ELEMENTS = 2**28
MAX_ENVS = 65_536
NO_LIMIT = 2**62

# A registered id, a spec or a custom task.
EnvSource = str | EnvSpec | Task
Seeds = int | Sequence[int | None] | None


class Batch[EpisodesT: Episodes]:
    """`count` episodes of the unwrapped `env`. Each is identical to a single env's episode with the same seed.

    `time_limits` holds the current episodes' limits. A reset sets an episode's to `limit`, so a caller may lower them.
    """

    def __init__(
        self, env: EpisodeEnv[EpisodesT], count: int, max_episode_steps: int | None, spec: EnvSpec | None = None
    ) -> None:
        _reject_overrides(env)
        self.env = env
        self.spec = spec
        max_count = min(MAX_ENVS, MAX_ELEMENTS // env.footprint)
        self.count = check_int("the number of envs of this size", count, 1, max_count)
        if max_episode_steps is None:
            max_episode_steps = env.time_limit
        unlimited = max_episode_steps in (None, -1)  # The same convention as `gym.make`.
        self.limit = NO_LIMIT if unlimited else check_int("max_episode_steps", max_episode_steps, 1, NO_LIMIT)
        self.rngs = [np.random.default_rng() for _ in range(count)]
        self.time_limits = np.full(count, self.limit)
        self._returns = np.zeros(count)
        self._seeded = np.zeros(count, bool)
        self._episodes: EpisodesT | None = None

    @classmethod
    def make(cls, source: EnvSource, count: int, **kwargs: Any) -> Self:
        """Make a batch of `count` episodes from `source` and the `kwargs` of `gym.make`."""
        check_choice("render_mode", kwargs.get("render_mode"), (None, "rgb_array"))
        try:
            env = gym.make(source.spec() if isinstance(source, Task) else source, **kwargs)
        except gym.error.Error as error:
            raise ValueError(f"cannot make the env {source!r}: {error}") from error
        if not isinstance(env.unwrapped, EpisodeEnv) or env.spec is None:
            raise ValueError(f"`env_id` must be one of the NCA/ ids or a Task, got {source!r}")
        if env.spec.additional_wrappers:
            names = ", ".join(wrapper.name for wrapper in env.spec.additional_wrappers)
            raise ValueError(f"`env_id` must have no wrappers, which a batched env cannot apply, got {names}")
        return cls(env.unwrapped, count, kwargs.get("max_episode_steps") or env.spec.max_episode_steps, env.spec)

    @property
    def name(self) -> str:
        return self.spec.id if self.spec else type(self.env).__name__

    @property
    def episodes(self) -> EpisodesT:
        if self._episodes is None:
            raise gym.error.ResetNeeded("call reset() first")
        return self._episodes

    def reset(self, seed: Seeds, options: Options = None, mask: BoolArray | None = None) -> None:
        """Reset every episode, or those in `mask`.

        `seed` is a list, or an integer s that gives episode i the seed s + i. With None, a seeded generator continues.
        """
        seeds = self._expand_seeds(seed)
        if mask is not None and (np.shape(mask) != (self.count,) or np.asarray(mask).dtype != bool or options):
            raise ValueError(f"`reset_mask` must be {self.count} booleans and the only option, got {mask!r}")
        start = self.env.parse_reset_options(options, self.count)
        for env_index in range(self.count) if mask is None else np.flatnonzero(mask).tolist():
            if seeds[env_index] is not None:
                self.rngs[env_index] = np.random.default_rng(check_int("seed", seeds[env_index], 0, 2**128))
                self._seeded[env_index] = True
            elif not self._seeded[env_index]:
                # Use fresh entropy, so that copies of an unseeded env diverge.
                self.rngs[env_index] = np.random.default_rng()
        if mask is None or (self._episodes is None and all(mask)):
            self._episodes = self.env.make_episodes(self.rngs, start)
            self._returns[:], self.time_limits[:], self._start_time = 0, self.limit, time.time()
        else:
            self.restart(mask)

    def _expand_seeds(self, seed: Seeds) -> Sequence[int | None]:
        if seed is None:
            return [None] * self.count
        if isinstance(seed, int | np.integer):
            return range(seed, seed + self.count)
        if len(seed) != self.count:
            raise ValueError(f"`seed` must be an integer or a list of {self.count} seeds, got {len(seed)} seeds")
        return seed

    def restart(self, done: BoolArray) -> None:
        """Reset the episodes where `done` is True, continuing their generators."""
        env_indices = np.flatnonzero(done)
        if len(env_indices):
            self.episodes.restart(env_indices, [self.rngs[env_index] for env_index in env_indices])
            self._returns[env_indices], self.time_limits[env_indices] = 0, self.limit

    def autoreset(self, done: BoolArray) -> dict[int, Info]:
        """Reset the episodes where `done` is True, and return their statistics by env index, in Monitor's format."""
        elapsed = round(time.time() - self._start_time, 6)
        statistics = {
            index: {"episode": {"r": float(self._returns[index]), "l": int(self.episodes.steps[index]), "t": elapsed}}
            for index in np.flatnonzero(done).tolist()
        }
        self.restart(done)
        return statistics

    def step(self, actions: Any) -> Float64Array:
        return self.record_rewards(self.episodes.step(self.env.check_actions(actions, (self.count,))))

    def record_rewards(self, rewards: Float64Array) -> Float64Array:
        """Add `rewards` to the episodes' returns, and return them."""
        self._returns += rewards
        return rewards

    def get_done_masks(self) -> tuple[BoolArray, BoolArray]:
        """Return the masks `terminated` and `truncated`."""
        return self.episodes.get_done_mask(), self.episodes.steps >= self.time_limits

    def get_infos(self) -> list[Info]:
        return to_info_dicts(self.episodes.info())

    def render(self) -> Sequence[Frame | None]:
        return self.env.render_episodes(self.episodes) if self.env.render_mode else [None] * self.count


def _reject_overrides(env: EpisodeEnv) -> None:
    for method in ("step", "reset"):
        if getattr(type(env), method) is not getattr(EpisodeEnv, method):
            raise ValueError(
                f"a batched env would never call {type(env).__name__}.{method}, so it must not be overridden. Put the "
                "change in a Task, Physics or Objective, or loop over single envs with vectorization_mode='sync'"
            )
