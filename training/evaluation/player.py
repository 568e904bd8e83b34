"""The agent-env loop, shared by evaluation, films, the leaderboards and the interactive window."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.checks import check_array
from nca_envs.episode_env import Info
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.interfaces import Agent, BoolArray, Float64Array, Playable, RecurrentState


class GymEpisodes:
    """A batch with one episode per Gymnasium env. A finished episode ignores its actions.

    Attributes:
        infos: each episode's latest info.
    """

    def __init__(self, envs: Sequence[gym.Env], seeds: Sequence[int]) -> None:
        starts = [env.reset(seed=seed) for env, seed in zip(envs, seeds, strict=True)]
        self.envs = envs
        self._observations = [observation for observation, _ in starts]
        self.infos: list[Info] = [info for _, info in starts]
        self.steps = np.zeros(len(envs), np.int64)
        self._done = np.zeros(len(envs), bool)

    def observe(self) -> Any:
        """Return each episode's latest observation, in one array or, for a Dict space, in a dict of arrays."""
        if isinstance(self._observations[0], dict):
            return {key: np.stack([entry[key] for entry in self._observations]) for key in self._observations[0]}
        return np.stack(self._observations)

    def action_masks(self) -> np.ndarray:
        """Return each env's current action mask, in MaskablePPO's format."""
        return np.stack([env.get_wrapper_attr("action_masks")() for env in self.envs])

    def step(self, actions: np.ndarray) -> Float64Array:
        rewards = np.zeros(len(self.envs))
        for i in np.flatnonzero(~self._done).tolist():
            self._observations[i], reward, terminated, truncated, self.infos[i] = self.envs[i].step(actions[i])
            rewards[i] = float(reward)
            self.steps[i] += 1
            self._done[i] = terminated or truncated
        return rewards

    def get_done_mask(self) -> BoolArray:
        return self._done.copy()


class Player[PlayableT: Playable]:
    """An agent that plays a batch of episodes, with deterministic actions.

    If the envs have an `action_masks` method and the agent's `predict` takes such masks, it is given them.

    Args:
        agent: anything with SB3's `predict`.
        episodes: the batch of episodes. `Player.on_envs` creates one from Gymnasium envs.
        check: a function that validates and returns the actions, for episodes that do no validation.

    Attributes:
        memory: the recurrent state that `agent.predict` last returned.
        returns: the sum of each episode's rewards so far.
    """

    def __init__(self, agent: Agent, episodes: PlayableT, check: Callable[[Any], np.ndarray] = np.asarray) -> None:
        self.agent = agent
        self.episodes = episodes
        self.memory: RecurrentState = None
        self.returns = np.zeros(len(episodes.steps))
        self._check_actions = check
        self._action_masks = episodes.action_masks if _uses_masks(agent, episodes) else None  # type: ignore[attr-defined]

    @staticmethod
    def on_envs(agent: Agent, envs: Sequence[gym.Env], seeds: Sequence[int]) -> "Player[GymEpisodes]":
        """Reset each env with its seed, and return a player of those episodes."""
        return Player(agent, GymEpisodes(envs, seeds))

    @staticmethod
    def on_grids(agent: Agent, episodes: GridEpisodes) -> "Player[GridEpisodes]":
        """Return a player of a task's episodes, which have no time limit."""
        shape = episodes.grids.shape
        return Player(agent, episodes, lambda updates: check_array("the agent's action", updates, shape))

    def step(self, playing: BoolArray | None = None) -> None:
        """Take one step. If the mask `playing` is given, actions are required only where it is True."""
        observations = self.episodes.observe()
        starts = self.episodes.steps == 0
        masks = {} if self._action_masks is None else {"action_masks": self._action_masks()}
        # A recurrent agent gets the whole batch, because its state is opaque and cannot be sliced.
        if playing is None or playing.all() or self.memory is not None:
            actions, self.memory = self.agent.predict(observations, self.memory, starts, deterministic=True, **masks)
        else:
            observations, masks = _select_rows(observations, playing), _select_rows(masks, playing)
            outputs, self.memory = self.agent.predict(observations, None, starts[playing], deterministic=True, **masks)
            actions = np.zeros_like(outputs, shape=(len(playing), *np.shape(outputs)[1:]))
            actions[playing] = outputs
        self.returns += self.episodes.step(self._check_actions(actions))

    def play(self, steps: int | None = None, observers: Sequence[Callable[["Player[PlayableT]"], None]] = ()) -> None:
        """Take `steps` steps, or play until every episode has ended.

        Each observer is called with this player before the first step, and after every step.
        """
        step_count = 0
        while True:
            for observer in observers:
                observer(self)
            playing = ~self.episodes.get_done_mask() if steps is None else None
            if step_count == steps or (playing is not None and not playing.any()):
                return
            self.step(playing)
            step_count += 1


def _uses_masks(agent: Agent, episodes: Playable) -> bool:
    has_masks = isinstance(episodes, GymEpisodes) and episodes.envs[0].has_wrapper_attr("action_masks")
    return has_masks and "action_masks" in inspect.signature(agent.predict).parameters


def _select_rows(batch: Any, mask: BoolArray) -> Any:
    """Return the rows at `mask` of an array, or of each array in a dict."""
    return {key: array[mask] for key, array in batch.items()} if isinstance(batch, dict) else batch[mask]
