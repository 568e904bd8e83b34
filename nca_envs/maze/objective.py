"""The error, score and metrics of a marked path."""

import numpy as np

from ..grid.objective import Objective
from ..interfaces import Array, BoolArray, Grids, Metrics


class PathObjective(Objective):
    """Compares the sign of channel 0 with a target that is 1 on the path, −1 on other open cells and 0 on walls.

    An open cell's error is the squared hinge loss, max(0, 1 − target × channel 0)². The score is the fraction of the
    path that is marked, minus the fraction of the other open cells that is marked (Youden's J).
    """

    def cell_errors(self, grids: Array, targets: Array) -> Array:
        return (abs(targets[:, 0]) - targets[:, 0] * grids[:, 0]).clip(min=0) ** 2

    def figures(self, grids: Grids, targets: Grids) -> Metrics:
        is_marked, is_on_path, is_off_path = grids[:, 0] > 0, targets[:, 0] > 0, targets[:, 0] < 0
        missed_counts = _count_cells(is_on_path & ~is_marked)
        extra_counts = _count_cells(is_off_path & is_marked)
        # A path can cover all open cells of a small maze.
        extra_fractions = extra_counts / np.maximum(_count_cells(is_off_path), 1)
        return {
            "solved": missed_counts + extra_counts == 0,
            "wrong_cells": missed_counts + extra_counts,
            "score": 1 - missed_counts / _count_cells(is_on_path) - extra_fractions,
        }

    def get_failure_mask(self, grids: Grids, targets: Grids) -> BoolArray:
        return self.figures(grids, targets)["wrong_cells"] > 0


def _count_cells(masks: BoolArray) -> np.ndarray:
    return masks.sum((1, 2))
