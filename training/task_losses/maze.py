"""The default loss of the maze recipe."""

from torch import Tensor

# Under equal weights, a rule learns that a corridor that stays undecided for long is probably a dead end. That holds
# in a small maze, and erases the path of a large one.
PATH_WEIGHT = 4.0


def compute_path_loss(states: Tensor, targets: Tensor) -> Tensor:
    """Return each maze's loss (B,): the weighted squared error of channel 0, plus the states' excess over ±1."""
    labels = targets[:, 0]
    weights = labels.abs() + (PATH_WEIGHT - 1) * (labels > 0)
    overflow = (states.abs() - 1).relu().mean(1)
    return (weights * (states[:, 0] - labels).square() + overflow).sum((1, 2)) / labels.abs().sum((1, 2))
