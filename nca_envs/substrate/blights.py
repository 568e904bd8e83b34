"""Blights: lethal discs that start at random positions and times, and grow until damage covers their center."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from .world import Substrate


@dataclass
class Blight:
    """A disc in which every cell is erased."""

    source: tuple[int, int]  # The (row, column) of its center.
    distances: NDArray[np.float64]  # (H, W): each cell's distance from `source`.
    radius: float = 0


class Blights:
    """The blights of `world`. One starts with probability `rate` per step, and grows by `speed` cells per step."""

    def __init__(self, world: Substrate, rate: float, speed: float, rng: Generator) -> None:
        self.world = world
        self.rate = rate
        self.speed = speed
        self.rng = rng
        self.active: list[Blight] = []  # The blights that have not been stopped.
        self.covered = np.zeros(world.shape, bool)  # The cells inside any active blight.

    def stop_in_mask(self, damage_mask: NDArray[np.bool_]) -> None:
        """Remove each blight whose source lies in `damage_mask` (H, W)."""
        self.active = [blight for blight in self.active if not damage_mask[blight.source]]

    def step(self) -> None:
        """Start a blight with probability `rate`, grow each radius by `speed`, and erase the covered cells."""
        if self.rng.random() < self.rate:
            source = divmod(int(self.rng.integers(self.world.size)), self.world.shape[1])
            self.active.append(Blight(source, self.world.distances(*source)))
        self.covered[:] = False
        for blight in self.active:
            blight.radius += self.speed
            self.covered |= blight.distances <= blight.radius
        if self.active:
            self.world.erase(self.covered)
