"""The goal-conditioned morphogenesis task: several target images, and a goal switch during the episode."""

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from ..checks import check_int, check_kwargs
from ..errors import ArgumentTypeError
from ..grid.task import Goal, Setup
from ..interfaces import Grids
from . import seeding
from .target import center_in_grid, load_target
from .task import PictureTask

MAX_GOALS = 32
# Each goal stores its own target and inputs, so their total size is quadratic in the number of goals.
MAX_GOAL_VALUES = 2**29


class MorphTask(PictureTask):
    """Grow one of several images, change to another when the goal switches, and repair it.

    A cell's inputs are a one-hot encoding of the current goal, followed by any coordinates.

    Args:
        target: 2 to 32 sources for `load_target`, as a list or as a dict by name.
        switch_step: the step at whose end another goal is sampled, or None to keep the first.
        start: as for `PictureTask`. "target" is the first goal's image.
        wound_step: the step at whose end the damage is applied.
        settings: the other arguments of `PictureTask`.

    Attributes:
        pictures: each goal's image, by name.
    """

    def __init__(
        self,
        *,
        target: Any = ("gecko", "clownfish", "starfish"),
        switch_step: int | None = 64,
        start: Any = "seed",
        wound_step: int = 128,
        **settings: Any,
    ) -> None:
        check_kwargs("a keyword of this env, unless it is switch_step,", settings, PictureTask)
        sources = _name_targets(target)
        super().__init__(target=next(iter(sources.values())), start=start, wound_step=wound_step, **settings)
        self._check_goal_size(len(sources))
        self.pictures = self.load(sources)
        self.switch_step = None if switch_step is None else check_int("switch_step", switch_step, 1, 10**9)
        if self.angle != 0:
            raise ValueError(f"`angle` must be 0 with several targets, got {self.angle!r}")

        spatial_shape = self.shape[1:]
        goals = []
        for index, (name, image) in enumerate(self.pictures.items()):
            one_hot = np.zeros((len(sources), *spatial_shape), np.float32)
            one_hot[index] = 1
            inputs = one_hot if self.inputs is None else np.concatenate([one_hot, self.inputs])
            goals.append(Goal(name, center_in_grid(image, spatial_shape), inputs))
        self.goals = tuple(goals)
        self.input_channels += len(goals)

        intersection = functools.reduce(np.minimum, (goal.target for goal in goals))
        if settings.get("seed_cell") is None and seeding.has_life(intersection):
            self.seed_cell = seeding.find_seed_cell(intersection)

    def _check_goal_size(self, goal_count: int) -> None:
        channel_count = len(self.target) + goal_count + self.input_channels
        value_count = goal_count * channel_count * math.prod(self.shape[1:])
        if value_count > MAX_GOAL_VALUES:
            raise ValueError(
                f"`target` has {goal_count} goals, whose {channel_count} target and input channels hold "
                f"{value_count:,} values at grid_size={self.shape[1:]}; the limit is {MAX_GOAL_VALUES:,}"
            )

    def load(self, source: Any, size: int | None = None, *, background: str | None = None) -> dict[str, Grids]:
        size = self.target_size if size is None else size
        return {name: load_target(item, size, background=background) for name, item in _name_targets(source).items()}

    @property
    def portable_target(self) -> dict[str, Grids]:
        return self.pictures

    def draw(self, rng: Generator) -> Setup:
        return self.draw_with_goal(self.goals[int(rng.integers(len(self.goals)))], rng)

    def draw_with_goal(self, goal: Goal, rng: Generator) -> Setup:
        return Setup(self.draw_start(goal.target, rng), goal.target, goal.inputs)


def _name_targets(target: Any) -> dict[str, Any]:
    """Return the sources by name: a built-in name, an emoji, a file's stem, or otherwise "goal INDEX"."""
    is_stack = isinstance(target, np.ndarray) and target.ndim == 4
    if not is_stack and not isinstance(target, list | tuple | Mapping):
        raise ArgumentTypeError(f"`target` must be a list or dict of images, got {type(target).__name__}")
    check_int("the number of targets", len(target), 2, MAX_GOALS)
    if isinstance(target, Mapping):
        return {str(name): source for name, source in target.items()}
    sources = {}
    for index, source in enumerate(target):
        name = Path(source).stem if isinstance(source, str | os.PathLike) else f"goal {index}"
        while name in sources:
            name += f" ({index})"
        sources[name] = source
    return sources
