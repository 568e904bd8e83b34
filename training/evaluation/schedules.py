"""Open-loop action schedules. The best known schedule of an env is its "open-loop" baseline."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike

from nca_envs.interfaces import RecurrentState
from nca_envs.storage import read_document

FORMAT = "nca-open-loop-schedules"
VERSION = 1
# `python -m benchmarks.experiments.outside_agents schedules` writes it.
BEST_FILE = Path(__file__).with_name("schedules.safetensors")


class Schedule:
    """An agent that ignores its observations.

    Args:
        actions: one action per step. The sequence repeats after its last action.
    """

    def __init__(self, actions: ArrayLike) -> None:
        self.actions = np.array(actions)
        if self.actions.ndim == 0 or len(self.actions) == 0:
            raise ValueError(f"`actions` must have an action for at least one step, got {actions!r}")

    def predict(
        self, observation: Any, state: RecurrentState = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the actions for a batch of episodes. The recurrent state is each episode's step count."""
        steps = np.zeros(len(observation), np.int64) if state is None else state
        if episode_start is not None:
            steps = np.where(episode_start, 0, steps)
        return self.actions[steps % len(self.actions)], steps + 1


def load_best_schedule(env: gym.Env) -> Schedule:
    """Return the stored best schedule for the id of `env`. Raise a ValueError if there is none."""
    schedules = read_document(BEST_FILE, FORMAT, VERSION)
    env_id = env.spec and env.spec.id
    if env_id not in schedules:
        raise ValueError(f"'open-loop' requires one of {', '.join(schedules)}, got {env_id}; use search_schedule")
    return Schedule(schedules[env_id])
