"""The losses that backpropagation minimizes."""

from typing import Protocol

import torch
from torch import Tensor

from nca_envs.grid.objective import CrossEntropy, Objective, SquaredError

# The divisor of the penalty under a whole-grid objective, whose errors have no known unit. An image's is similar.
_WHOLE_GRID_PENALTY_UNIT = 0.1


class Loss(Protocol):
    """A function or torch module that `train` accepts as `loss`."""

    def __call__(self, states: Tensor, targets: Tensor, /) -> Tensor:
        """Return one loss per sample, shape (B,), from a rollout's final `states` (B, C, H, W) and `targets`."""


def compute_empty_errors(objective: Objective, states: Tensor, targets: Tensor) -> Tensor:
    """Return the units of relative errors: each empty grid's error, or 1 where an empty grid is the target."""
    errors = objective.errors(torch.zeros_like(states), targets)
    return torch.where(errors == 0, 1, errors)


class DefaultLoss:
    """The objective's error, raised to a power, and a penalty on states beyond ±1. Both are relative to an empty grid.

    The penalty exempts the logits of `CrossEntropy`. If a target exceeds ±1, its largest magnitude is the bound.

    Args:
        objective: defaults to the squared RGBA error.
        power: the exponent of the error. Below 1, the worst state of a batch does not dominate the gradient.
    """

    def __init__(self, objective: Objective | None = None, power: float = 0.75) -> None:
        self.objective = objective or SquaredError()
        self.power = power

    def __call__(self, states: Tensor, targets: Tensor) -> Tensor:
        empty_errors = compute_empty_errors(self.objective, states, targets)
        fit = (self.objective.errors(states, targets) / empty_errors + 1e-3) ** self.power
        # Bounded states stay stable for much longer than a training rollout.
        bounded = states[:, targets.shape[1] :] if isinstance(self.objective, CrossEntropy) else states
        bounds = targets.flatten(1).abs().amax(1, keepdim=True).clamp(min=1)
        overflow = (bounded.flatten(1).abs() - bounds).relu().sum(1) / states[0].numel()
        return fit + overflow / (empty_errors if self.objective.has_cell_errors else _WHOLE_GRID_PENALTY_UNIT)


def compute_losses(loss: Loss, states: Tensor, targets: Tensor) -> Tensor:
    """Return the validated output of `loss`, which may be a custom function."""
    losses = loss(states, targets)
    if not isinstance(losses, Tensor) or losses.shape != (len(states),):
        actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(f"`loss` must return a tensor of shape ({len(states)},), got {actual}")
    if not losses.requires_grad:
        raise ValueError("the result of `loss` has no gradient; compute it from `states` with torch operations")
    return losses
