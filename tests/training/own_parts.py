"""Custom components, referenced on the command line as tests.training.own_parts:NAME."""

import numpy as np
import torch

from nca_envs.morphogenesis.task import PictureTask
from nca_policies import LocalRule


class Convolution(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(16, 16, 3, padding=1)
        torch.nn.init.zeros_(self.weight)
        torch.nn.init.zeros_(self.bias)


class Patch(LocalRule):
    def __init__(self, channels):
        super().__init__(channels)
        self.weight = torch.nn.Parameter(torch.zeros(9 * channels, channels))

    def update(self, states, patches):
        return states[patches].flatten(1) @ self.weight


def top_third(target, rng):
    return np.indices(target.shape[1:])[0] < target.shape[1] // 3


class Writer:
    """Writes the default target. If `hidden`, also writes 1 to each hidden channel of the target's cells."""

    def __init__(self, hidden):
        self.target, self.hidden = PictureTask().target, hidden

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        update = np.zeros_like(observation)
        update[:, :4] = self.target - observation[:, :4]
        if self.hidden:
            update[:, 4:] = (self.target[3] > 0.1) - observation[:, 4:]
        return update, None


writer, hidden_writer = Writer(hidden=False), Writer(hidden=True)
