"""A custom task: each marked cell must output the negated input of the bar that contains it."""

import numpy as np

from nca_envs import Objective, Physics, Setup, Task


class OnlyMarked(Physics):
    def alive(self, grids, inputs):
        return inputs != 0


class Distance(Objective):
    def cell_errors(self, grids, targets):
        return abs(grids[:, 0] - targets[:, 0])


class Signs(Task):
    shape = (3, 4, 5)
    input_channels = 1
    physics = OnlyMarked(max_update=1)
    objective = Distance()
    episode_steps = 12

    def draw(self, rng):
        bar = np.zeros((1, 4, 5), np.float32)
        bar[0, rng.integers(4)] = rng.choice([-0.5, 0.5])
        return Setup(np.zeros(self.shape, np.float32), -bar, bar)
