"""BraiNCA's pattern task: starting from noise, every cell must converge to its label."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from ..checks import check_int
from ..frames import Frame, render_labels
from ..grid.objective import CrossEntropy
from ..grid.physics import Physics
from ..grid.task import MAX_CHANNELS, Setup, Task, check_shape
from ..interfaces import Grids, Metrics
from ..morphogenesis.target import MAX_GRID_SIZE
from .labels import LabelSource, load_labels

_START_VARIANCE = 0.1


class PatternObjective(CrossEntropy):
    """Cross-entropy, with accuracy as the score: 0 at `chance`, the majority-class accuracy, and 1 at 100%."""

    def __init__(self, chance: float) -> None:
        self.chance = chance

    def figures(self, grids: Grids, targets: Grids) -> Metrics:
        accuracy = super().figures(grids, targets)["accuracy"]
        return {"accuracy": accuracy, "score": (accuracy - self.chance) / (1 - self.chance)}


class PatternTask(Task):
    """Starting from noise, bring every cell to its target type. Every cell is alive and fires at every step.

    Args:
        target: "smiley" (16×16, three types), a 2-D array of types, or an image with a pixel for each cell.
        channels: the size of a cell's state, at least the number of types.

    Attributes:
        labels: each cell's type, (H, W).
        target: the same, one-hot: (types, H, W).
    """

    physics = Physics(fire_rate=1)
    episode_steps = 35

    def __init__(self, *, target: LabelSource = "smiley", channels: int = 16) -> None:
        self.labels = load_labels(target)
        for side in self.labels.shape:
            check_int("each side of the label image", side, 1, MAX_GRID_SIZE)
        self.shape = check_shape((check_int("channels", channels, 2, MAX_CHANNELS), *self.labels.shape))
        counts = np.bincount(self.labels.ravel())
        name = "the number of types (colors) in `target`, which is limited by `channels`,"
        self.types = check_int(name, len(counts), 2, channels)
        self.target = (self.labels == np.arange(self.types)[:, None, None]).astype(np.float32)
        self.objective = PatternObjective(counts.max() / self.labels.size)

    def draw(self, rng: Generator) -> Setup:
        noise = rng.standard_normal(self.shape, np.float32) * np.float32(_START_VARIANCE**0.5)
        return Setup(noise, self.target)

    def draw_seeds(self, rng: Generator) -> Sequence[int]:
        # Only the initial state is random. Drawing from `rng` here would change the id's later episodes.
        return 0, 0

    def frames(self, grids: Grids, targets: Grids) -> Frame:
        return render_labels(grids[:, : self.types].argmax(1))
