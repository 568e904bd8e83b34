"""The BraiNCA cell as an update rule. The cell outputs a new state, so the update is the difference from the old one.

The paper's cell is equivariant to rotations of the grid, so it cannot grow an oriented target from a seed cell or from
noise. `compass` breaks the symmetry minimally, with a learned attention bias for each neighbor position.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nca_envs.checks import check_choice, check_int
from nca_envs.grid.physics import MAX_STATE, Physics, add_update

from ..brainca.cell import HIDDEN_SIZE, Cell, Layer
from ..brainca.layout import MAX_CELLS
from ..brainca.settings import FUSIONS
from ..brainca.tissue import Tissue
from ..brainca.wiring import DEFAULT_EDGES
from ..kernels.attention import NO_EDGE
from .base import LocalRule, Rule
from .rollout import Rollout

_CENTER = 4
_NEIGHBOR_COUNT = 8


def _make_cell(
    channels: int, fusion: str | None, directions: int, message_size: int | None, *, keep_bias: float
) -> Cell:
    widths = (HIDDEN_SIZE, 32, channels)
    cell = Cell(
        channels, context=0, message=widths, long_range=fusion, directions=directions, message_size=message_size
    )
    # A GRU that initially keeps most of its state propagates gradients through a long rollout.
    nn.init.constant_(cell.gru.bias_hh[channels : 2 * channels], keep_bias)
    return cell


class BraiNCARule(LocalRule):
    """BraiNCA's cell on a 3×3 neighborhood, for the envs in which cells live, die and fire at random.

    Args:
        channels: the number of channels that a cell observes.
        compass: whether attention has a learned bias for each neighbor position.
        message_size: the number of leading channels that a cell sends to others. By default, all.
        max_update: the env's bound on updates.
    """

    dimensions = 2

    def __init__(
        self,
        channels: int = 16,
        *,
        compass: bool = True,
        message_size: int | None = None,
        max_update: float = MAX_STATE,
    ) -> None:
        super().__init__(channels, max_update=max_update)
        self.compass = compass
        self.message_size = message_size
        directions = _NEIGHBOR_COUNT if compass else 0
        self.cell = _make_cell(channels, None, directions, message_size, keep_bias=3.0)
        nn.init.zeros_(self.cell.refine.second.weight)

    def settings(self) -> dict[str, Any]:
        return {"channels": self.channels, "compass": self.compass, "message_size": self.message_size}

    def update(self, states: Tensor, patches: Tensor) -> Tensor:
        self_state = states.index_select(0, patches[:, _CENTER])[None]
        neighbors = torch.cat([patches[:, :_CENTER], patches[:, _CENTER + 1 :]], 1)
        messages = self.cell.aggregate(self_state, states[None], neighbors, None)
        return (self.cell(self_state, [self_state, *messages], self.cell.fold_layers()) - self_state)[0]


class PatternRule(Rule):
    """BraiNCA's cell on a whole grid, for `NCA/Pattern-v0`, where every cell is alive and fires.

    Args:
        channels: the size of a cell's state.
        shape: the grid's rows and columns.
        neighbourhood: 3 or 5.
        long_range: False, "scale-free" (or True), "random", "learned", or (target, source) pairs of cell indices.
        edges: the maximum number of long-range edges per cell in a named wiring.
        fusion: how the long-range and local messages are combined: "sum" or "concat".
        compass: whether attention has a learned bias for each neighbor position.
        message_size: the number of leading channels that a cell sends to others. By default, all.
    """

    def __init__(
        self,
        channels: int = 16,
        *,
        shape: tuple[int, int] = (16, 16),
        neighbourhood: int = 3,
        long_range: Any = False,
        edges: int = DEFAULT_EDGES,
        fusion: str = "sum",
        compass: bool = True,
        message_size: int | None = None,
    ) -> None:
        super().__init__(channels)
        check_int("the number of cells", shape[0] * shape[1], 1, MAX_CELLS)
        self.shape = tuple(shape)
        self.neighbourhood = neighbourhood
        self.long_range = long_range
        self.edges = edges
        self.fusion = check_choice("fusion", fusion, FUSIONS)
        self.compass = compass
        self.message_size = message_size
        wiring = "scale-free" if long_range is True else long_range
        self.tissue = Tissue(np.zeros(shape, np.int64), neighbourhood=neighbourhood, long_range=wiring, edges=edges)
        directions = self.tissue.neighbours.shape[1] if compass else 0
        self.cell = _make_cell(channels, fusion if self.tissue.wired else None, directions, message_size, keep_bias=1.0)

    @property
    def radius(self) -> int:
        """The radius of the local neighborhood, in cells."""
        return self.neighbourhood // 2

    @property
    def long_range_pairs(self) -> np.ndarray:
        """The (target, source) cell indices of the long-range edges."""
        wiring = self.tissue.edges().wiring
        sources = np.full((0, 0), NO_EDGE) if wiring is None else wiring.cpu().numpy()
        targets, slots = np.nonzero(sources != NO_EDGE)
        return np.stack([targets, sources[targets, slots]], 1)

    def default_physics(self) -> Physics:
        return Physics(fire_rate=1, max_update=self.max_update, torus=self.torus)

    def _compute_update(self, states: Tensor, layers: list[Layer]) -> Tensor:
        messages = self.cell.aggregate(states, states, *self.tissue.edges())
        return self.cell(states, [states, *messages], layers) - states

    def forward(self, grid: Tensor) -> Tensor:
        return self._compute_update(grid.flatten(2).mT.contiguous(), self.cell.fold_layers()).mT.reshape(grid.shape)

    def history(self, grid: Tensor, steps: int) -> Tensor:
        """Return the grid after each step of the pattern env, (steps, B, C, H, W), differentiably."""
        self._check_shape(grid.shape)
        layers = self.cell.fold_layers()
        # The cell takes (B, cells, C), so the states keep that layout until the end.
        states = [grid.flatten(2).mT.contiguous()]
        for _ in range(steps):
            states.append(add_update(states[-1], self._compute_update(states[-1], layers), self.max_update))
        return torch.stack(states)[1:].mT.unflatten(-1, self.shape)

    def _run_rollout(self, rollout: Rollout) -> Tensor:
        physics = rollout.physics
        is_pattern_physics = physics.matches(Physics(fire_rate=1, max_update=self.max_update))
        if is_pattern_physics and rollout.fire is None and rollout.steps and not self.input_channels:
            return self.history(rollout.grid, rollout.steps)[-1]
        return super()._run_rollout(rollout)

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        super()._check_shape(shape)
        if shape[2:] != self.shape:
            raise ValueError(f"`grid` must have the rule's spatial shape {self.shape}, got {tuple(shape[2:])}")
