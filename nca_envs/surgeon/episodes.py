"""A batch of surgeon episodes: the organisms, their stray growths and the cuts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ..checks import check_array
from ..grid.episodes import GridEpisodes
from ..grid.physics import dilate_mask
from ..interfaces import Agent, BoolArray, Float64Array, Grids, IndexArray, Metrics, RecurrentState
from ..morphogenesis.dynamics import ALPHA
from ..morphogenesis.task import PictureTask
from .rule import FrozenRule


@dataclass(frozen=True)
class SurgeonConfig:
    """The env's parameters, which `SurgeonEnv` validates and documents."""

    task: PictureTask
    rule: Agent
    cuts: BoolArray  # (actions, 1, H, W): the mask of the cells that each action erases.
    stray_positions: IndexArray  # (N, 2): the rows and columns at which a stray can start.
    stray_rate: float
    cut_cost: float
    rule_steps: int
    horizon: int


class SurgeonEpisodes:
    """A batch with one episode per generator in `rngs`. `organisms` holds the grids as episodes of the rule's task."""

    def __init__(self, operation: SurgeonConfig, rngs: Sequence[Generator]) -> None:
        count = len(rngs)
        self.operation = operation
        self.organisms = GridEpisodes(operation.task, rngs)
        self.steps = np.zeros(count, np.int64)  # Surgeon steps; `organisms.steps` counts rule steps.
        self._returns = np.zeros(count)
        self._cuts = np.zeros(count, np.int64)
        self._strays = np.zeros(count, np.int64)
        self._stray_rngs: dict[int, Generator] = {}
        self._rule_state: RecurrentState = None
        self._initialize(np.arange(count), rngs)

    def restart(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        """Reset the episodes at `env_indices`, using `rngs[i]` for `env_indices[i]`."""
        self.organisms.restart(env_indices, rngs)
        self._initialize(env_indices, rngs)

    def _initialize(self, env_indices: IndexArray, rngs: Sequence[Generator]) -> None:
        for env_index, rng in zip(env_indices.tolist(), rngs, strict=True):
            self._stray_rngs[env_index] = np.random.default_rng(rng.integers(2**63))
        for counter in (self.steps, self._returns, self._cuts, self._strays):
            counter[env_indices] = 0

    def step(self, actions: NDArray[np.int64]) -> Float64Array:
        """Apply the cuts, sample new strays, run the rule for `rule_steps`, and return the rewards."""
        operation = self.operation
        is_cut = actions != 0
        if is_cut.any():
            self.organisms.wound(operation.cuts[actions[is_cut]], np.flatnonzero(is_cut))
        self._add_strays()
        for _ in range(operation.rule_steps):
            fire = self.organisms.draw_fire()
            self.organisms.step(self._compute_updates(fire), fire)
        rewards = self.compute_health() * (1 - operation.cut_cost * is_cut)
        self.steps += 1
        self._cuts += is_cut
        self._returns += rewards
        return rewards

    def _add_strays(self) -> None:
        positions = self.operation.stray_positions
        for episode, rng in self._stray_rngs.items():
            if rng.random() < self.operation.stray_rate:
                row, col = positions[rng.integers(len(positions))]
                self.organisms.grids[episode, ALPHA:, row, col] = 1
                self._strays[episode] += 1

    def _compute_updates(self, fire: BoolArray) -> Grids:
        rule = self.operation.rule
        organisms = self.organisms
        if type(rule) is FrozenRule and self.operation.task.physics.has_kernels:
            # A dead cell's update is discarded, but its alpha affects whether a living neighbor survives.
            return rule.compute_updates(organisms.observe(), fire & dilate_mask(organisms.alive()))
        is_start = organisms.steps == 0
        updates, self._rule_state = rule.predict(organisms.observe(), self._rule_state, is_start, deterministic=True)
        return check_array("the rule's update", updates, organisms.grids.shape)

    def compute_health(self) -> Float64Array:
        """Return 1 for a grid that equals its target, and 0 for one that is no nearer to it than an empty grid."""
        return np.maximum(1 - self.organisms.errors / self.organisms.empty_errors, 0)

    def observe(self) -> NDArray[np.uint8]:
        """Return grayscale images (B, 1, H, W): the average of mean RGB and alpha, so that dark cells are visible."""
        visible = self.organisms.grids[:, : ALPHA + 1].clip(0, 1)
        gray = (visible[:, :ALPHA].mean(1, keepdims=True) + visible[:, ALPHA:]) / 2
        return (255 * gray + 0.5).astype(np.uint8)

    def get_done_mask(self) -> BoolArray:
        """Return the mask of episodes whose health is 0 after a step."""
        return (self.compute_health() == 0) & (self.steps > 0)

    def info(self) -> Metrics:
        """Return `health`, the cumulative `cuts` and `strays`, and `score`, the return divided by the horizon."""
        return {
            "health": self.compute_health(),
            "cuts": self._cuts.copy(),
            "strays": self._strays.copy(),
            "score": self._returns / self.operation.horizon,
        }
