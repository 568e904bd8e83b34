"""The rollout of a local rule on the Numba backend, under an alive mask that ignores the states.

`run` calls any rule's `update` once per step. `run_fused` runs a `FilterNetwork` in one kernel call.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nca_envs.grid.lattice import NO_CELL, build_neighbor_table, get_lattice
from nca_envs.interfaces import BoolArray

from ..kernels.blocks import Int32Array
from ..kernels.firing import sample_fire_masks, select_firing_cells
from ..kernels.fused_rollout import run_steps
from ..kernels.merge import Merge
from ..kernels.tables import gather_cells, scatter_rows, to_channels_last
from .rollout import Rollout
from .sparse_rollout import TableUpdate, compute_updates, has_supported_tensors, perturb_table, sample_step_keys

# The size of the fire masks and noise that are in memory at once. It also limits a kernel call to a few seconds.
_MAX_SAMPLE_BYTES = 2**26
# Small grids are joined up to this many cells, so that their firing cells fill the tiles of the matrix products.
_MAX_JOINED_CELLS = 512


class FilterNetwork(NamedTuple):
    """The weights of R rules that apply depthwise filters, and then two dense layers with a ReLU between them.

    Each rule runs an equal number of consecutive grids. A gradient requires R = 1.
    """

    filters: Tensor  # (R, F, 3 ** dimensions, channels)
    hidden_weight: Tensor  # (R, H, F × channels)
    hidden_bias: Tensor  # (R, H)
    out_weight: Tensor  # (R, channels, H)
    out_bias: Tensor  # (R, channels)


def can_run(rollout: Rollout) -> bool:
    """Return whether `run` equals `rollout.run_reference` for this rollout."""
    return rollout.physics.has_fixed_mask and rollout.steps > 0 and has_supported_tensors(rollout)


def can_run_fused(rollout: Rollout) -> bool:
    """Return whether `run_fused` equals `rollout.run_reference` for this rollout."""
    return (rollout.noise is None or not rollout.noise.requires_grad) and can_run(rollout)


def run(update: TableUpdate, rollout: Rollout) -> Tensor:
    """Return the rollout's final grid. The table holds the living cells and their neighbors, in fixed rows."""
    grid = rollout.grid
    channels = grid.shape[1]
    physics = rollout.physics
    alive = _get_alive_mask(rollout)
    cells, states, all_patches = gather_cells(torch.cat([grid, rollout.inputs], 1), alive, torus=physics.torus)
    rows = all_patches[:, all_patches.shape[1] // 2].long()
    # The first step perceives the initial states of dead cells, and clears them. Their inputs remain.
    is_retained = torch.ones_like(states, dtype=torch.bool)
    is_retained[:, :channels] = False
    is_retained[rows] = True

    fire_masks = (mask for _, masks in _generate_fire_masks(rollout, alive) for mask in masks)
    for step, fire_mask in enumerate(fire_masks):
        patches, moves = select_firing_cells(fire_mask.take(cells.numpy()), all_patches.numpy(), len(states))
        updates = compute_updates(update, states, patches, channels)
        states = Merge.apply(states, updates, moves, len(states), np.float32(physics.max_update))
        if step == 0:
            states = states * is_retained
        if physics.state_noise:
            if rollout.noise is None:
                normals = torch.randn((len(states), channels), generator=rollout.generator)
            else:
                given = to_channels_last(rollout.noise[step].to(states)).flatten(0, -2)[cells]
                normals = given.new_zeros(len(states), channels).index_copy(0, rows, given)
            states = perturb_table(physics, states, normals)
    return scatter_rows(states[rows, :channels], cells, grid.new_zeros(1, channels), grid.shape).contiguous()


def run_fused(network: FilterNetwork, rollout: Rollout) -> Tensor:
    """Return the rollout's final grid, with one autograd node for all steps."""
    grid = rollout.grid
    batch, channels, *spatial_shape = grid.shape
    joined_count = _choose_joined_count(batch // len(network.filters), math.prod(spatial_shape))
    patches = torch.from_numpy(_build_joined_patches(joined_count, tuple(spatial_shape), rollout.physics.torus))
    shape = batch // joined_count, len(patches)
    alive = _get_alive_mask(rollout)
    states = to_channels_last(grid).reshape(*shape, channels)
    inputs = to_channels_last(rollout.inputs.detach().float()).reshape(*shape, rollout.inputs.shape[1])
    weights = *network[:3], network.out_weight[:, :channels], network.out_bias[:, :channels]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (grid, *network))
    options = rollout.physics.max_update, needs_gradient, network.filters.requires_grad
    for steps, masks in _generate_fire_masks(rollout, alive):
        fire = torch.from_numpy(masks).view(-1, *shape)
        noise = states.new_empty(0, *states.shape)
        if rollout.physics.state_noise:
            normals = rollout.get_noise(steps).movedim(2, -1).reshape(-1, *states.shape)
            noise = rollout.physics.state_noise * normals
        states = run_steps(states, *weights, inputs, alive.view(shape), fire, noise, patches, *options)
    return states.view(batch, *spatial_shape, channels).movedim(-1, 1).contiguous()


def _get_alive_mask(rollout: Rollout) -> Tensor:
    """Return the alive mask as a new contiguous tensor (B, 1, *spatial)."""
    grid = rollout.grid.detach()
    alive = torch.as_tensor(rollout.physics.alive(grid, rollout.inputs))
    shape = grid[:, :1].shape
    try:
        return alive.bool().expand(shape).clone(memory_format=torch.contiguous_format)
    except RuntimeError as error:
        raise ValueError(f"`get_alive_mask` must return shape {tuple(shape)}, got {tuple(alive.shape)}") from error


def _generate_fire_masks(rollout: Rollout, alive: Tensor) -> Iterator[tuple[slice, BoolArray]]:
    """Yield consecutive ranges of steps, each with its masks (steps, all cells) of the `alive` cells that fire."""
    physics = rollout.physics
    is_alive = alive.flatten().numpy()
    bytes_per_step = is_alive.nbytes + (rollout.grid.nbytes if physics.state_noise else 0)
    step_count = max(1, _MAX_SAMPLE_BYTES // bytes_per_step)
    flat_indices = get_lattice(len(alive), tuple(alive.shape[2:]), physics.torus).cell_indices
    for start in range(0, rollout.steps, step_count):
        steps = slice(start, min(start + step_count, rollout.steps))
        if rollout.fire is None:
            keys = sample_step_keys(steps.stop - start, rollout.generator).numpy()
            yield steps, sample_fire_masks(keys, is_alive, flat_indices, float(physics.fire_rate))
        else:
            masks = rollout.get_fire_masks(steps, rollout.grid).flatten(1).numpy()
            yield steps, np.logical_and(masks, is_alive, order="C")


def _choose_joined_count(grid_count: int, cell_count: int) -> int:
    """Return the number of grids of `cell_count` cells that the kernel treats as one, a divisor of `grid_count`."""
    return next(count for count in range(max(1, _MAX_JOINED_CELLS // cell_count), 0, -1) if grid_count % count == 0)


@functools.lru_cache(8)
def _build_joined_patches(grid_count: int, spatial_shape: tuple[int, ...], torus: bool) -> Int32Array:
    """Return the `patches` of `run_steps` for `grid_count` grids as one. The cached result must not be modified."""
    neighbors = build_neighbor_table(spatial_shape, torus)
    first_cells = len(neighbors) * np.arange(grid_count, dtype=np.int32)[:, None, None]
    patches = np.where(neighbors == NO_CELL, grid_count * len(neighbors), first_cells + neighbors)
    return patches.reshape(-1, neighbors.shape[1])
