"""The rollout of a local rule on the Numba backend, at a cost proportional to the number of living cells."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nca_envs.grid.lattice import Lattice, Plane, get_lattice
from nca_envs.grid.physics import MAX_STATE, Physics

from ..kernels import living
from ..kernels.backend import Backend, as_array, select_backend
from ..kernels.blocks import Int32Array
from ..kernels.merge import Merge
from ..kernels.tables import to_channels_last
from .rollout import Rollout

# Maps states (M, C) and the row indices (N, 9 or 27) of N cells' patches to those cells' updates (N, C).
TableUpdate = Callable[[Tensor, Tensor], Tensor]

# Passed as `fire_mask` to make the kernels sample it.
_NO_FIRE_MASK = np.empty(0, np.uint8)


def can_run(rollout: Rollout) -> bool:
    """Return whether `run` equals `rollout.run_reference` for this rollout."""
    return rollout.physics.has_kernels and has_supported_tensors(rollout)


def has_supported_tensors(rollout: Rollout) -> bool:
    """Return whether the rollout's grid and inputs are ones that the Numba rollouts support."""
    tensors = [rollout.grid, rollout.inputs] if rollout.inputs.shape[1] else [rollout.grid]
    return (
        select_backend(*tensors) is Backend.NUMBA
        and rollout.grid.numel() > 0
        and not any(inputs.requires_grad or not inputs.is_floating_point() for inputs in tensors[1:])
        and all(bool(values.detach().abs().max() <= MAX_STATE) for values in tensors)
    )


def run(update: Callable[..., Tensor], rollout: Rollout, *, per_grid: bool = False) -> Tensor:
    """Return the rollout's final grid. `update` is a `TableUpdate`.

    With `per_grid`, it also receives an array `row_starts`: grid b has `patches[row_starts[b] : row_starts[b + 1]]`.
    """
    cells = _LivingCells(rollout, per_grid)
    for step, key in enumerate(sample_step_keys(rollout.steps, rollout.generator).tolist()):
        fire_mask = _NO_FIRE_MASK if rollout.fire is None else _as_plane(rollout.fire[step], cells.lattice)
        cells.advance(update, fire_mask, key)
        if rollout.physics.state_noise:
            cells.add_noise(step)
    return cells.as_grids()


def sample_step_keys(steps: int, generator: torch.Generator | None) -> Tensor:
    """Return the key from which the kernels sample each step's fire mask."""
    return torch.randint(2**62, (steps,), generator=generator, device="cpu")


def compute_updates(update: TableUpdate, states: Tensor, patches: Int32Array, channels: int) -> Tensor:
    """Return the rule's updates, with zeros after `channels`. Their shape is checked, as the kernels check none."""
    updates = update(states, torch.from_numpy(patches))
    width = states.shape[1]
    has_valid_shape = updates.shape in ((len(patches), width), (len(patches), channels))
    if not has_valid_shape or updates.dtype != states.dtype:
        raise ValueError(
            f"`update` must return float32 of shape {(len(patches), width)}, "
            f"got {updates.dtype} of shape {tuple(updates.shape)}"
        )
    return updates if width == channels else F.pad(updates[:, :channels], (0, width - channels))


def perturb_table(physics: Physics, table: Tensor, normals: Tensor) -> Tensor:
    """Return `table` with state noise from `normals` in its leading columns. Any other columns are inputs."""
    if table.shape == normals.shape:
        return physics.perturb(table, normals)
    states, inputs = table.tensor_split([normals.shape[1]], 1)
    return torch.cat([physics.perturb(states, normals), inputs], 1)


class _LivingCells:
    """The table that `kernels.living` describes.

    `states` has the rows of the empty cells and then of the stored cells, each with its inputs after its state.
    `stored` has the stored cells' flat indices in the lattice.
    """

    def __init__(self, rollout: Rollout, per_grid: bool) -> None:
        grid = rollout.grid
        self.rollout = rollout
        self.per_grid = per_grid
        self.channels = grid.shape[1]
        self.max_update = np.float32(rollout.physics.max_update)
        self.lattice = get_lattice(len(grid), tuple(grid.shape[2:]), rollout.physics.torus)

        input_rows, self.empty_row_at = _deduplicate_inputs(rollout.inputs, self.lattice)
        self.empty_rows = len(input_rows)
        observation = torch.cat([grid, rollout.inputs], 1) if rollout.inputs.shape[1] else grid
        if grid.requires_grad:  # Empty cells need separate rows only if their gradients are required.
            rows = to_channels_last(observation).flatten(0, -2)
            self.stored = self.lattice.cell_indices
        else:
            occupied = grid.abs().amax(1) != 0
            rows = to_channels_last(observation)[occupied]
            self.stored = self.lattice.cell_indices[occupied.flatten().numpy()]
        self.states = torch.cat([F.pad(input_rows, (self.channels, 0)), rows])
        self.row_at = self.empty_row_at.copy()
        self.row_at[self.stored] = np.arange(self.empty_rows, len(self.states))

    def advance(self, update: Callable[..., Tensor], fire_mask: Plane, key: int) -> None:
        """Apply `Physics.step` with `fire_mask` or, if it is empty, with a mask sampled from `key`."""
        layout = self.row_at, self.lattice
        fire_args = fire_mask, key, self.rollout.physics.fire_rate
        values = as_array(self.states)
        alive, indices, slots, patches = living.select_living_cells(values, self.stored, *layout, *fire_args)
        updates = self._compute_updates(update, patches, indices, slots)
        mature = np.zeros_like(alive)
        living.mark_mature(mature, indices, slots, values, self.row_at, as_array(updates), self.max_update)

        dead, dead_slots, patches = living.find_border_cells(mature, alive, *layout, *fire_args)
        if len(patches):
            with torch.no_grad():
                discarded = self._compute_updates(update, patches, dead, dead_slots)
            living.mark_mature(mature, dead, dead_slots, values, self.row_at, as_array(discarded), self.max_update)

        empty_cells = self.empty_row_at, self.empty_rows
        self.stored, moves = living.compact_survivors(mature, indices, slots, self.stored, *layout, *empty_cells)
        self.states = Merge.apply(self.states, updates, moves, self.empty_rows + len(self.stored), self.max_update)

    def _compute_updates(
        self, update: Callable[..., Tensor], patches: Int32Array, indices: Int32Array, slots: Int32Array
    ) -> Tensor:
        """Return the updates of the firing cells among those at the flat `indices`."""
        if not self.per_grid:
            return compute_updates(update, self.states, patches, self.channels)
        first_indices = self.lattice.cell_indices[:: self.rollout.grid[0, 0].numel()]
        row_starts = np.append(np.searchsorted(indices.compress(slots >= 0), first_indices), len(patches))
        return compute_updates(lambda *table: update(*table, row_starts), self.states, patches, self.channels)

    def add_noise(self, step: int) -> None:
        """Add this step's noise."""
        rollout = self.rollout
        if rollout.noise is None:
            normals = torch.randn((len(self.states), self.channels), generator=rollout.generator)
        else:
            channels_last = to_channels_last(rollout.noise[step].to(self.states)).flatten(0, -2)
            normals = F.pad(channels_last[self._get_stored_cells()], (0, 0, self.empty_rows, 0))
        self.states = perturb_table(rollout.physics, self.states, normals)

    def _get_stored_cells(self) -> Tensor:
        """Return the stored cells' indices in the flattened (B, *spatial)."""
        return torch.from_numpy(np.searchsorted(self.lattice.cell_indices, self.stored))

    def as_grids(self) -> Tensor:
        """Return the states as (B, C, *spatial)."""
        grids = self.rollout.grid.new_zeros(self.rollout.grid.shape)
        channels_last = grids.flatten(2).mT
        cells = self._get_stored_cells()
        size = channels_last.shape[1]
        channels_last[cells // size, cells % size] = self.states[self.empty_rows :, : self.channels]
        return grids


def _deduplicate_inputs(inputs: Tensor, lattice: Lattice) -> tuple[Tensor, Int32Array]:
    """Return the rows of `inputs`, after a row of zeros, and the row for each flat index of `lattice`.

    Consecutive cells with equal inputs share a row, so a goal code takes one row per grid.
    """
    row_at = np.zeros(len(lattice.inside), np.int32)
    if not inputs.shape[1]:
        return torch.zeros((1, 0), dtype=torch.float32, device="cpu"), row_at
    channels_last = np.pad(as_array(to_channels_last(inputs)).reshape(-1, inputs.shape[1]), ((1, 0), (0, 0)))
    is_new = (channels_last[1:] != channels_last[:-1]).any(1)
    row_at[lattice.cell_indices] = is_new.cumsum()
    return torch.from_numpy(channels_last[np.r_[True, is_new]]), row_at


def _as_plane(mask: Tensor, lattice: Lattice) -> Plane:
    """Return a mask (B, 1, *spatial) as a flag for each flat index of `lattice`."""
    plane = np.zeros_like(lattice.inside)
    padded_shape = len(mask), *(side + 2 for side in mask.shape[2:])
    padded = plane[: math.prod(padded_shape)].reshape(padded_shape)
    padded[:, *[slice(1, -1)] * (mask.ndim - 2)] = mask.bool().numpy()[:, 0]
    return plane
