"""The Gymnasium base env, which steps a batch of one episode. The vector envs step larger batches."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from .checks import check_array, check_choice, check_int
from .frames import Frame
from .interfaces import Episodes, Metrics

Info = dict[str, Any]
Options = dict[str, Any] | None


def to_info_dicts(metrics: Metrics) -> list[Info]:
    """Convert a batch's metrics to one dict of Python scalars per episode."""
    rows = zip(*(values.tolist() for values in metrics.values()), strict=True)
    return [dict(zip(metrics, row, strict=True)) for row in rows]


def get_time_limit(env: gym.Env) -> int | None:
    """Return the step at which `env` truncates its episodes, or None if there is none."""
    own_limit = env.unwrapped.time_limit if isinstance(env.unwrapped, EpisodeEnv) else None
    wrapper_limit = env.spec.max_episode_steps if env.spec else None
    return min(filter(None, [own_limit, wrapper_limit]), default=None)


def _check_discrete_actions(actions: Any, batch_shape: tuple[int, ...], action_count: int) -> np.ndarray:
    if batch_shape and np.shape(actions) != batch_shape:
        raise ValueError(f"the actions must have shape {batch_shape}, got {np.shape(actions)}")
    action_list = np.asarray(actions, object) if batch_shape else [actions]
    return np.reshape([check_int("the action", action, 0, action_count - 1) for action in action_list], batch_shape)


class EpisodeEnv[EpisodesT: Episodes](gym.Env[np.ndarray, Any]):
    """Adapts a batch of episodes to Gymnasium's API. The `TimeLimit` wrapper truncates episodes."""

    # With "rgb_array", `gym.make` also provides "human" and "rgb_array_list".
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012
    footprint: int
    """The approximate number of array elements in one episode's state."""
    time_limit: int | None = None
    """The step at which the env itself truncates. It is for an id whose episode length depends on its kwargs."""

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = check_choice("render_mode", render_mode, (None, "rgb_array"))
        self._episodes: EpisodesT | None = None

    @property
    def portable_kwargs(self) -> dict[str, object]:
        """The kwargs that recreate this env without its source files."""
        return {}

    @property
    def episodes(self) -> EpisodesT:
        if self._episodes is None:
            raise gym.error.ResetNeeded("call reset() first")
        return self._episodes

    def reset(self, *, seed: int | None = None, options: Options = None) -> tuple[np.ndarray, Info]:
        start = self.parse_reset_options(options, 1)
        super().reset(seed=seed)
        self._episodes = self.make_episodes([self.np_random], start)
        return self._episodes.observe()[0], to_info_dicts(self._episodes.info())[0]

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        episodes = self.episodes
        reward = episodes.step(self.check_actions(action, ())[None]).item()
        terminated = episodes.get_done_mask().item()
        truncated = self.time_limit is not None and episodes.steps.item() >= self.time_limit
        return episodes.observe()[0], reward, terminated, truncated, to_info_dicts(episodes.info())[0]

    def render(self) -> Any:
        return self.render_episodes(self.episodes)[0] if self.render_mode else None

    def check_actions(self, actions: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        """Validate `actions`, whose leading axes are `batch_shape`, and convert them for `Episodes.step`."""
        if isinstance(self.action_space, gym.spaces.Discrete):
            return _check_discrete_actions(actions, batch_shape, int(self.action_space.n))
        return check_array("the action", actions, (*batch_shape, *(self.action_space.shape or ())))

    def parse_reset_options(self, options: Options, episode_count: int) -> Any:
        """Validate the reset `options`, and return the `start` argument of `make_episodes`."""
        if options:
            raise ValueError(f"`options` must be empty, because this env takes no reset options, got {list(options)}")

    def make_episodes(self, rngs: Sequence[Generator], start: Any) -> EpisodesT:
        """Return a batch with one episode per generator in `rngs`."""
        raise NotImplementedError

    def render_episodes(self, episodes: EpisodesT) -> list[Frame]:
        """Return one frame per episode."""
        raise NotImplementedError
