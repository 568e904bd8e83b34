"""The wrapper that an `EnvConfig` can reconstruct."""

import gymnasium as gym
import numpy as np


class HideObservations(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Zeroes some entries of a flat observation, such as the velocities, so that the task requires memory."""

    def __init__(self, env: gym.Env, entries: list[int]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, entries=entries)
        super().__init__(env)
        shape = env.observation_space.shape or ()
        if len(shape) != 1 or not all(0 <= entry < shape[0] for entry in entries):
            raise ValueError(f"cannot hide `entries` {entries}: they must index a 1-D observation, got shape {shape}")
        self.entries = entries

    def observation(self, observation: np.ndarray) -> np.ndarray:
        masked = observation.copy()
        masked[self.entries] = 0
        return masked
