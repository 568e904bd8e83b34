"""Array type aliases, and the protocols of agents and of batches of episodes."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

# A NumPy array in envs, and a torch tensor under backpropagation. It is `Any` because envs do not import torch.
type Array = Any
# The opaque state that an agent carries between steps.
type RecurrentState = Any

Grids = NDArray[np.float32]
BoolArray = NDArray[np.bool_]
IndexArray = NDArray[np.intp]
Float64Array = NDArray[np.float64]
# Metrics by name. Each array has one entry per episode.
Metrics = dict[str, np.ndarray]


class Agent(Protocol):
    """Any object with Stable-Baselines3's `predict` method."""

    def predict(
        self, observation: Any, state: RecurrentState = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, RecurrentState]:
        """Return the actions for a batch of observations, and the recurrent state for the next call."""


class Playable(Protocol):
    """A batch of episodes that an agent can play."""

    steps: NDArray[np.int64]
    """Each episode's step count."""

    def observe(self) -> np.ndarray:
        """Return each episode's observation, in a new array."""

    def step(self, actions: np.ndarray, /) -> Float64Array:
        """Apply an action to each episode, and return their rewards."""

    def get_done_mask(self) -> BoolArray:
        """Return the mask of the terminated episodes."""


class Episodes(Playable, Protocol):
    """The batch of episodes behind an `EpisodeEnv` or a vector env."""

    def info(self) -> Metrics:
        """Return each episode's current metrics. Keys and dtypes are the same at reset and at every step."""

    def restart(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        """Reset the episodes at `env_indices`, using `rngs[i]` for `env_indices[i]`."""
