"""Small custom tasks that use each feature of `Task`, through public names."""

import numpy as np
import torch

from nca_envs import FixedMaskPhysics, InputLayer, Objective, Physics, Setup, SquaredError, Task
from nca_policies import GrowingRule

MARKER_COLOR = (0, 160, 80)


def erase_left_half(target, rng):
    mask = np.zeros(target.shape[1:], bool)
    mask[:, : mask.shape[1] // 2] = True
    return mask


def erase_hidden_channels(target, rng):
    mask = np.ones(Flood.shape, bool)
    mask[0] = False
    return mask


class FloodObjective(SquaredError):
    def figures(self, grids, targets):
        return {"covered": ((grids[:, 0] > 0.5) * targets[:, 0]).sum((1, 2)) / targets.sum((1, 2, 3))}

    def get_failure_mask(self, grids, targets):
        return self.figures(grids, targets)["covered"] < 1


class Flood(Task):
    """Every open cell must reach 1. Column 3 is a wall, and one random cell of column 0 has a marker."""

    shape = (3, 5, 7)
    input_channels = 2
    physics = FixedMaskPhysics(fire_rate=0.8)
    objective = FloodObjective()
    episode_steps = 24
    wound_step = 10
    input_layers = (InputLayer("Walls", 0), InputLayer("Marker", 1, "move", MARKER_COLOR))

    def __init__(self, damage=(), switch_step=None):
        self.damage = damage
        self.switch_step = switch_step

    def draw(self, rng):
        inputs = np.zeros((2, 5, 7), np.float32)
        inputs[0, :, np.arange(7) != 3] = 1
        inputs[1, rng.integers(5), 0] = 1
        return Setup(np.zeros(self.shape), inputs[:1], inputs)


def make_flood_rule():
    """Return a rule under which each state channel of a firing cell halves its distance to 1."""
    rule = GrowingRule(5, hidden=3)
    rule.input_channels = 2
    with torch.no_grad():
        rule.hidden.weight.copy_(-torch.eye(3, 15))
        rule.hidden.bias.fill_(1)
        rule.out.weight.copy_(0.5 * torch.eye(5, 3))
    return rule


class MeanColor(Objective):
    """The squared difference between the mean colors of the grid and the target."""

    def errors(self, grids, targets):
        return ((grids[:, :3].mean((2, 3)) - targets.mean((2, 3))) ** 2).sum(1)


class Tint(Task):
    shape = (4, 6, 6)
    physics = Physics(torus=True)
    objective = MeanColor()
    color_mode = "rgb"
    episode_steps = 8

    def draw(self, rng):
        return Setup(rng.random(self.shape), np.full((3, 6, 6), 0.9))
