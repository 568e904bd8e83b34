"""A tissue's structure as tensors. Its only weights are those of learned wiring."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nca_envs.checks import check_int

from ..kernels.attention import NO_EDGE
from .clock import AsyncUpdateMask
from .layout import EMPTY, SENSE, Layout
from .learned_wiring import LearnedWiring
from .senses import is_tagged, make_sensor_mask
from .wiring import DEFAULT_EDGES, make_local_table, make_long_range_table


class Edges(NamedTuple):
    """The current edge tables, in the order that `MessageAggregator` takes them."""

    neighbors: Tensor
    wiring: Tensor | None
    learned: LearnedWiring | None


def _group_by_region(regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a padded row of cell indices per region, and the mask of the entries that are not padding."""
    cells = np.flatnonzero(regions >= 0)
    sizes = np.bincount(regions[cells])
    is_member = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(is_member.shape, np.int64)
    members[is_member] = cells[np.argsort(regions[cells], kind="stable")]
    return members, is_member


class Tissue(nn.Module):
    """N cells, indexed in row-major order, of which some or all vote in R regions.

    Random, learned and severed structure is saved with the weights. The rest is derived from the settings.

    Args:
        layout: the map of regions.
        feature_count: the length of the observation.
        roles, neighbourhood, long_range, edges, sensors, lesion, update_rate: as in `TissueSettings`.

    Attributes:
        cells: N.
        cell_coordinates: (N, 2), each cell's row and column in `layout`. `coordinates` is the same as a tensor.
        regions: (N,), each cell's region, or RELAY or SENSE.
        roles: (N, R), 1 for the region in which a cell votes. None unless `roles` is True.
        lesioned: whether any cell is removed.
        positions: (N, 2), row and column of each cell's center, with the layout spanning −1 to 1.
        neighbours: (N, 8 or 24), see `wiring.make_local_table`.
        wiring: (N, K) fixed long-range edges, or None.
        learned: the long-range edges if they are learned, or None.
        severed: which entries of `speakers()` are severed, or None.
        sensors: 1 where a cell receives the observation, (N, 1), or a feature, (N, feature_count). None if all do.
        tagged: whether cells receive tags that identify their features.
        senses_locally: whether the sensors are tagged, or the layout has separate sensor cells.
        clock: the update mask generator, or None if all cells update at every step.
        intact: (N,), False for a lesioned cell, which neither sends messages nor votes.
        voters: (R, largest region size), padded; `voting` is False on the padding and on lesioned cells.
    """

    coordinates: Tensor
    positions: Tensor
    roles: Tensor | None
    neighbours: Tensor
    wiring: Tensor | None
    severed: Tensor | None
    sensors: Tensor | None
    intact: Tensor
    voters: Tensor
    voting: Tensor

    def __init__(
        self,
        layout: Layout,
        *,
        feature_count: int = 0,
        roles: bool = False,
        neighbourhood: int = 3,
        long_range: bool | str | ArrayLike | None = False,
        edges: int = DEFAULT_EDGES,
        sensors: float | str | ArrayLike | None = None,
        lesion: Sequence[int] = (),
        update_rate: float = 1.0,
    ) -> None:
        super().__init__()
        self.layout = layout
        self.cell_coordinates = np.argwhere(layout != EMPTY)
        self.regions = layout[layout != EMPTY]
        self.cells = len(self.regions)
        # Seeded from torch's generator, so that the seed passed to SB3 or torch also fixes the structure.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))

        # The last entry is the padding index of a missing neighbor.
        intact = np.ones(self.cells + 1, bool)
        intact[[check_int("a cell index in lesion", cell, 0, self.cells - 1) for cell in lesion]] = False
        neighbors = make_local_table(layout, neighbourhood)
        voters, is_member = _group_by_region(self.regions)
        derived = {
            "coordinates": np.ascontiguousarray(self.cell_coordinates),
            "positions": ((self.cell_coordinates + 0.5) / layout.shape * 2 - 1).astype(np.float32),
            "neighbours": np.where(intact[neighbors], neighbors, self.cells).astype(np.int32),
            "intact": intact[:-1],
            "voters": voters,
            "voting": is_member & intact[voters],
        }
        for name, array in derived.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)
        self.lesioned = not intact.all()
        role_matrix = torch.from_numpy(self.regions[:, None] == np.arange(len(voters))).float() if roles else None
        self.register_buffer("roles", role_matrix, persistent=False)

        if isinstance(long_range, bool | np.bool_):
            long_range = "patch" if long_range else None
        is_learned = isinstance(long_range, str) and long_range == "learned"
        self.learned = LearnedWiring(self.cells, edges) if is_learned else None
        table = None if long_range is None or is_learned else make_long_range_table(long_range, layout, edges, rng)
        self.register_buffer("wiring", None if table is None else torch.from_numpy(table))
        self.register_buffer("severed", None)

        mask = make_sensor_mask(sensors, layout, feature_count, rng)
        self.register_buffer("sensors", None if mask is None else torch.from_numpy(mask).float())
        self.tagged = is_tagged(sensors)
        self.senses_locally = self.tagged or SENSE in self.regions
        self.clock = AsyncUpdateMask(self.cells, update_rate) if update_rate < 1 else None

    @property
    def wired(self) -> bool:
        """Whether the tissue has long-range edges, fixed or learned."""
        return self.wiring is not None or self.learned is not None

    def edges(self) -> Edges:
        """Return the active edges, which exclude severed edges and those from lesioned cells."""
        neighbors = self.neighbours
        learned = self.learned
        wiring = self.wiring if learned is None else learned.select_sources()
        if wiring is not None and self.lesioned:
            wiring = wiring.masked_fill(~self.intact[wiring], NO_EDGE)
        if self.severed is not None:
            local = neighbors.shape[1]
            neighbors = neighbors.masked_fill(self.severed[:, :local], self.cells)
            wiring = None if wiring is None else wiring.masked_fill(self.severed[:, local:], NO_EDGE)
        return Edges(neighbors, wiring, learned)

    def speakers(self) -> Tensor:
        """Return each cell's source cells, (N, K): local, then long-range, with NO_EDGE for no edge."""
        neighbors, wiring, _ = self.edges()
        local = neighbors.masked_fill(neighbors == self.cells, NO_EDGE)
        return local if wiring is None else torch.cat([local, wiring], 1)

    def sever(self, mask: Tensor) -> None:
        """Sever the entries of `speakers()` that `mask` selects. Each then acts as an edge from a lesioned cell."""
        self.severed = mask if self.severed is None else self.severed | mask
        if self.wiring is not None:
            self.wiring = self.wiring.masked_fill(mask[:, self.neighbours.shape[1] :], NO_EDGE)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Allocate `severed` if `state_dict` has it, since no setting records severed edges."""
        has_severed = prefix + "severed" in state_dict
        self.severed = torch.zeros_like(self.speakers(), dtype=torch.bool) if has_severed else None
        super()._load_from_state_dict(state_dict, prefix, *args)


def find_tissues(model: nn.Module) -> list[Tissue]:
    """Return the tissues in `model`, including those of target networks."""
    return [module for module in model.modules() if isinstance(module, Tissue)]
