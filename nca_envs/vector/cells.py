"""Per-cell observations, actions and rewards for a batch of grids. Cells are indexed row-major, grid by grid."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from ..checks import check_array, check_int
from ..grid.env import get_task
from ..grid.episodes import GridEpisodes
from ..grid.lattice import NO_CELL, FlatIndices, build_neighbor_table
from ..grid.physics import MAX_STATE
from ..grid.task import Task
from ..interfaces import Float64Array, Grids, IndexArray
from ..jit import compiled
from .batch import MAX_ELEMENTS, Batch


@compiled
def _gather_patches(
    grids: Grids, inputs: Grids, cells: IndexArray, channel_count: int, neighbor_table: FlatIndices
) -> Grids:
    """Return the patches (N, K, channel_count + I) of `cells`: channels of `grids` (B, C, cells), then of `inputs`.

    `neighbor_table` (cells, K) holds the flat indices of each patch within one grid.
    """
    patches = np.zeros((len(cells), neighbor_table.shape[1], channel_count + inputs.shape[1]), np.float32)
    for slot, cell in enumerate(cells):
        grid, flat_index = divmod(cell, len(neighbor_table))
        # Unsigned indices avoid Numba's check for negative indices.
        b = np.uintp(grid)
        for k in range(neighbor_table.shape[1]):
            neighbor = neighbor_table[np.uintp(flat_index), k]
            if neighbor != NO_CELL:
                for channel in range(channel_count):
                    patches[slot, k, channel] = grids[b, channel, np.uintp(neighbor)]
                for channel in range(inputs.shape[1]):
                    patches[slot, k, np.uintp(channel_count + channel)] = inputs[b, channel, np.uintp(neighbor)]
    return patches


def require_grid_task(batch: Batch) -> Task:
    """Return the batch's task. Raise a ValueError unless its env is a grid env with per-cell errors."""
    task = get_task(batch.env)
    if task is None:
        raise ValueError(
            f"`env_id` must be a grid id or a Task, got {batch.name!r}. The substrate's "
            "two-player game is parallel_env('NCA/Substrate-v0')"
        )
    if not task.objective.has_cell_errors:
        raise ValueError(
            f"a view of cells requires an objective with `cell_errors`, but {type(task.objective).__name__} of "
            f"{batch.name} scores whole grids. Use BatchVecEnv or gym.make_vec, in which a grid is one agent"
        )
    return task


class Cells:
    """Cells as agents: each observes its patch, (3, 3, channels) or (3, 3, 3, channels), and outputs its update.

    `CellVecEnv` documents `active_channels` and `reward_radius`.
    """

    def __init__(
        self, batch: Batch[GridEpisodes], *, active_channels: int | None = None, reward_radius: int = 0
    ) -> None:
        task = require_grid_task(batch)
        channels, *spatial_shape = task.shape
        visible_channels = len(task.draw(np.random.default_rng(0))[1])
        if active_channels is None:
            active_channels = channels
        self.batch = batch
        self.torus = task.physics.torus
        self.active_channels = check_int("active_channels", active_channels, visible_channels, channels)
        self.radius = check_int("reward_radius", reward_radius, 0, max(spatial_shape))
        self.cells_per_grid = math.prod(spatial_shape)
        self.patch_shape = (3,) * len(spatial_shape)
        max_cells = MAX_ELEMENTS // (math.prod(self.patch_shape) * self.active_channels)
        self.count = check_int("the number of cells", batch.count * self.cells_per_grid, 1, max_cells)
        self._neighbor_table = build_neighbor_table(tuple(spatial_shape), self.torus)
        bound = task.physics.max_update
        self.observation_space = spaces.Box(
            -MAX_STATE, MAX_STATE, (*self.patch_shape, self.active_channels + task.input_channels)
        )
        self.action_space = spaces.Box(-bound, bound, (self.active_channels,))

    def observe(self, cells: IndexArray | None = None) -> Grids:
        """Return the patches of `cells`, by default of all cells."""
        episodes = self.batch.episodes
        cell_indices = np.arange(self.count) if cells is None else cells
        grids, inputs = (x.reshape(*x.shape[:2], self.cells_per_grid) for x in (episodes.grids, episodes.inputs))
        patches = _gather_patches(grids, inputs, cell_indices, self.active_channels, self._neighbor_table)
        return patches.reshape(len(cell_indices), *self.patch_shape, patches.shape[2])

    def compute_patch_maxima(self, values: Grids, cells: IndexArray) -> Grids:
        """Return the maximum of the non-negative `values` (B, cells per grid) over the patch of each of `cells`."""
        patches = _gather_patches(values[:, None], values[:, None][:, :0].copy(), cells, 1, self._neighbor_table)
        return np.maximum.reduce(patches[:, :, 0].T.copy())

    def to_updates(self, actions: Any) -> Grids:
        """Convert `actions` (cells, active channels) to updates (B, C, *spatial_shape)."""
        actions = check_array("the actions", actions, (self.count, self.active_channels))
        updates = np.zeros_like(self.batch.episodes.grids)
        updates[:, : self.active_channels] = np.moveaxis(actions.reshape(len(updates), *updates.shape[2:], -1), -1, 1)
        return updates

    def step(self, actions: Any) -> Float64Array:
        """Step the grids and return each cell's reward. For any radius, these sum to the grid's reward."""
        self.batch.record_rewards(self.batch.episodes.step(self.to_updates(actions)))
        rewards = self.batch.episodes.cell_rewards
        if self.radius:
            for axis, side in enumerate(rewards.shape[1:], 1):
                rewards = (rewards.swapaxes(axis, -1) @ self._build_sharing_matrix(side).T).swapaxes(axis, -1)
        return rewards.ravel()

    def _build_sharing_matrix(self, side: int) -> Float64Array:
        """Return the matrix whose entry [i, j] is the fraction of j's reward that goes to i along one axis."""
        distances = np.abs(np.arange(side)[:, None] - np.arange(side))
        if self.torus:
            distances = np.minimum(distances, side - distances)
        inside = distances <= self.radius
        return inside / inside.sum(0)
