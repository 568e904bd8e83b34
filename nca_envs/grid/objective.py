"""Objectives: the errors that define the reward, the score and the default loss."""

import math
import sys

import numpy as np

from ..interfaces import Array, BoolArray, Float64Array, Grids, Metrics
from ..jit import compiled

# By default, an episode fails if its error exceeds this fraction of an empty grid's.
FAILURE_RESIDUAL = 0.05


class Objective:
    """An error function. Subclass it and define `cell_errors` or, to score a whole grid at once, `errors`.

    The reward is the decrease in a grid's error, divided by the error of an empty grid. The views that reward each cell
    require `cell_errors`.
    """

    def cell_errors(self, grids: Array, targets: Array) -> Array:
        """Return non-negative errors (B, *spatial_shape) for `grids` (B, C, *spatial_shape) and `targets` (B, T, ...).

        Envs pass NumPy arrays and trainers pass torch tensors, so use only operations that both support.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `cell_errors` or `errors`")

    def errors(self, grids: Array, targets: Array) -> Array:
        """Return each grid's non-negative error, (B,). By default, the mean of `cell_errors`."""
        return self.cell_errors(grids, targets).reshape(len(grids), -1).mean(1)

    @property
    def has_cell_errors(self) -> bool:
        """Whether the most derived class that defines `cell_errors` or `errors` defines `cell_errors`."""
        definitions = (vars(cls).keys() & {"cell_errors", "errors"} for cls in type(self).__mro__)
        return "cell_errors" in next(filter(None, definitions))

    def error_shares(self, grids: Grids, targets: Grids) -> Float64Array:
        """Return each cell's term of its grid's error, (B, *spatial_shape), in float64.

        Without `cell_errors`, each grid has one term, and the spatial axes have length 1.
        """
        if not self.has_cell_errors:
            errors = _check_errors("errors", self.errors(grids, targets), (len(grids),))
            return errors.reshape(-1, *[1] * (grids.ndim - 2))
        errors = self.cell_errors(grids.astype(np.float64), targets)
        return _check_errors("cell_errors", errors, (len(grids), *grids.shape[2:])) / math.prod(grids.shape[2:])

    def reward_units(self, empty_errors: Float64Array) -> Float64Array:
        """Return the decrease in error that gives a reward of 1, from the errors of empty grids."""
        return empty_errors

    def figures(self, grids: Grids, targets: Grids) -> Metrics:
        """Return the task's own metrics, each (B,), for `info` and all reports. `score` replaces the default score."""
        return {}

    def get_failure_mask(self, grids: Grids, targets: Grids) -> BoolArray:
        """Return the mask (B,) of the grids that count as failures: by default, above 5% of an empty grid's error."""
        errors, empty_errors = (self.error_shares(states, targets) for states in (grids, np.zeros_like(grids)))
        return (errors - FAILURE_RESIDUAL * empty_errors).reshape(len(grids), -1).sum(1) > 0


def _check_errors(method: str, errors: Array, expected_shape: tuple[int, ...]) -> Float64Array:
    errors = np.array(errors, np.float64)
    if errors.shape != expected_shape:
        raise ValueError(f"`{method}` must return an array of shape {expected_shape}, got {errors.shape}")
    return errors


class SquaredError(Objective):
    """The mean squared difference between a cell's first channels and its target: for images, the RGBA error."""

    def cell_errors(self, grids: Array, targets: Array) -> Array:
        return ((grids[:, : targets.shape[1]] - targets) ** 2).mean(1)

    def error_shares(self, grids: Grids, targets: Grids) -> Float64Array:
        if type(self) is not SquaredError:  # A subclass can override `cell_errors`, which the kernel ignores.
            return super().error_shares(grids, targets)
        terms = _compute_mse_terms(grids.reshape(*grids.shape[:2], -1), targets.reshape(*targets.shape[:2], -1))
        return terms.reshape(len(grids), *grids.shape[2:])


@compiled
def _compute_mse_terms(grids: Grids, targets: Grids) -> Float64Array:
    batch_size, channels, cells = targets.shape
    terms = np.zeros((batch_size, cells))
    for b in range(batch_size):
        total = terms[b]
        for channel in range(channels):
            states = grids[b, channel]
            target = targets[b, channel]
            for cell in range(cells):
                total[cell] += (states[cell] - target[cell]) ** 2
        for cell in range(cells):
            total[cell] *= 1 / (channels * cells)
    return terms


class CrossEntropy(Objective):
    """Cross-entropy of a cell's first channels, as logits, with a one-hot target. All-zero targets are ignored.

    The reward is in nats. `info` gains `accuracy`, over the cells that have a target.
    """

    def cell_errors(self, grids: Array, targets: Array) -> Array:
        backend = np if isinstance(grids, np.ndarray) else sys.modules["torch"]
        logits = grids[:, : targets.shape[1]]
        logits = logits - backend.amax(logits, 1)[:, None]  # Prevents overflow in exp.
        log_total = backend.log(backend.exp(logits).sum(1))
        return log_total * targets.sum(1) - (logits * targets).sum(1)

    def reward_units(self, empty_errors: Float64Array) -> Float64Array:
        return np.ones_like(empty_errors)

    def figures(self, grids: Grids, targets: Grids) -> Metrics:
        targets = targets.reshape(*targets.shape[:2], -1)
        predictions = grids[:, : targets.shape[1]].argmax(1).reshape(len(grids), 1, -1)
        correct = ((predictions == np.arange(targets.shape[1])[:, None]) * targets).sum((1, 2), np.float64)
        return {"accuracy": correct / targets.sum((1, 2))}
