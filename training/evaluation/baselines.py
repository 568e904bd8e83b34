"""Baseline agents, which are selected by name and constructed from the env."""

from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.interfaces import Agent, RecurrentState

from .env_families import get_env_family
from .schedules import load_best_schedule

# The last two are for the envs whose agent is not the cells' update rule.
BASELINES = ("do-nothing", "random", "open-loop", "script")


class StatelessAgent:
    """An agent without a recurrent state. A subclass implements `select_actions` for a batch of observations."""

    def predict(
        self, observation: Any, state: RecurrentState = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        return self.select_actions(observation), None

    def select_actions(self, observations: Any) -> np.ndarray:
        raise NotImplementedError


class Baseline(StatelessAgent):
    """Outputs zeros (or the first discrete action), or uniformly random actions."""

    def __init__(self, name: str, env: gym.Env, seed: int) -> None:
        self.is_random = name == "random"
        self.observation_space = env.observation_space
        self.space = env.action_space
        self.space.seed(seed)

    def select_actions(self, observations: Any) -> np.ndarray:
        batch_size = len(next(iter(observations.values())) if isinstance(observations, dict) else observations)
        shape = (batch_size, *(self.space.shape or ()))
        if not self.is_random:
            return np.full(shape, getattr(self.space, "start", 0), self.space.dtype)
        if isinstance(self.space, gym.spaces.Box) and self.space.is_bounded():
            # `Box.sample` takes longer than a grid env's step.
            fractions = self.space.np_random.random(shape, np.float32)
            return self.space.low + (self.space.high - self.space.low) * fractions
        return np.stack([self.space.sample() for _ in range(batch_size)])


def make_baseline(name: str, env: gym.Env, seed: int) -> Agent:
    """Return the baseline `name` for `env`. `seed` seeds the random one."""
    if name == "open-loop":
        return load_best_schedule(env)
    if name == "script":
        return get_env_family(env).make_script(env)
    return Baseline(name, env, seed)
