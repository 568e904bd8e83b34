"""The initial states, targets and damage masks that the host samples in advance for the pool's updates."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from nca_envs.grid.task import Setup, Task, stack_setups
from nca_envs.interfaces import BoolArray, Grids, IndexArray

from ..runs.devices import copy_to_device

# The kinds of entry, which are the rows of `ReplacementBank.versions`.
RESET, SWITCH, DAMAGE = range(3)


class BankSettings(NamedTuple):
    """What a `ReplacementBank` holds."""

    seed: tuple[int, ...]
    mask_counts: tuple[int, ...]  # The number of masks in a damage event is sampled from these.
    has_switches: bool


class ReplacementBank:
    """For each index of a pool, the setup of its next reset, the target of its next switch, and its next damage.

    An update selects from these device tensors. The host replaces each used entry before its index is sampled again, so
    no entry is used twice. An entry is determined by its version, so a checkpoint stores only the versions.

    Attributes:
        grids, targets, inputs: the setups of the resets.
        switch_targets, switch_inputs: the targets and inputs after the switches. They have no rows without switches.
        keep_masks: (pool_size, M, 1 or C, *spatial_shape). Entry m is False under the first m + 1 damage masks.
        versions: (3, pool_size), the update in which each entry's predecessor was used.
        is_stale: (3, pool_size), whether `replenish` must sample the entry.
    """

    def __init__(self, task: Task, settings: BankSettings, targets: Grids, inputs: Grids, device: torch.device) -> None:
        """`targets` and `inputs` are the pool's. The bank keeps host copies of them, on which its entries depend."""
        self.task = task
        self.settings = settings
        self._current = targets.copy(), inputs.copy()
        self._after_reset = np.zeros_like(targets), np.zeros_like(inputs)
        switch_count = len(targets) if settings.has_switches else 0
        self._after_switch = np.zeros_like(targets[:switch_count]), np.zeros_like(inputs[:switch_count])
        self.grids = torch.zeros(len(targets), *task.shape, device=device)
        self.targets, self.inputs, self.switch_targets, self.switch_inputs = (
            torch.zeros(array.shape, device=device) for array in (*self._after_reset, *self._after_switch)
        )
        mask_shape = len(targets), max(settings.mask_counts) if task.damage else 0, 1, *task.shape[1:]
        self.keep_masks = torch.ones(mask_shape, dtype=torch.bool, device=device)
        self.versions = np.zeros((3, len(targets)), np.int64)
        self._is_enabled = np.array([True, settings.has_switches, bool(task.damage)])[:, None]
        self.is_stale = self._is_enabled.repeat(len(targets), 1)

    def get_tensors(self) -> list[Tensor]:
        return [self.grids, self.targets, self.inputs, self.switch_targets, self.switch_inputs, self.keep_masks]

    def record_use(self, update: int, indices: IndexArray, is_used: BoolArray) -> None:
        """Record which entries, (3, B), the update numbered `update` has used for the states at `indices`."""
        self.versions[:, indices] = np.where(is_used, update, self.versions[:, indices])
        self.is_stale[:, indices] |= is_used
        for kind, successors in ((RESET, self._after_reset), (SWITCH, self._after_switch)):
            for index in indices[is_used[kind]]:
                for current, successor in zip(self._current, successors, strict=True):
                    if not np.array_equal(current[index], successor[index]):
                        current[index] = successor[index]
                        self.is_stale[[SWITCH, DAMAGE], index] = True
        self.is_stale &= self._is_enabled

    def replenish(self) -> None:
        """Sample every stale entry, and copy it to the device. This does not synchronize."""
        for kind, replenish_kind in enumerate(
            (self._replenish_resets, self._replenish_switches, self._replenish_masks)
        ):
            indices = np.flatnonzero(self.is_stale[kind])
            if len(indices):
                keys = ((kind, index, self.versions[kind, index]) for index in indices.tolist())
                seeds = (np.random.SeedSequence(self.settings.seed, spawn_key=key) for key in keys)
                replenish_kind(indices, [np.random.default_rng(seed) for seed in seeds])
                self.is_stale[kind] = False

    def _replenish_resets(self, indices: IndexArray, rngs: list[Generator]) -> None:
        grids, targets, inputs = stack_setups(self.task, [self.task.draw_for_training(rng) for rng in rngs])
        self._after_reset[0][indices], self._after_reset[1][indices] = targets, inputs
        _write_rows(indices, (self.grids, grids), (self.targets, targets), (self.inputs, inputs))

    def _replenish_switches(self, indices: IndexArray, rngs: list[Generator]) -> None:
        grid = np.zeros(self.task.shape, np.float32)
        setups = [Setup(grid, *self._draw_switch(index, rng)) for index, rng in zip(indices, rngs, strict=True)]
        _, targets, inputs = stack_setups(self.task, setups)
        self._after_switch[0][indices], self._after_switch[1][indices] = targets, inputs
        _write_rows(indices, (self.switch_targets, targets), (self.switch_inputs, inputs))

    def _draw_switch(self, index: int, rng: Generator) -> tuple[Grids, Grids | None]:
        target, inputs = (batch[index].copy() for batch in self._current)
        if other_goals := [goal for goal in self.task.goals if not np.array_equal(goal.inputs, inputs)]:
            goal = other_goals[rng.integers(len(other_goals))]
            return goal.target, goal.inputs
        return self.task.draw_switch_for_training(target, inputs, rng)

    def _replenish_masks(self, indices: IndexArray, rngs: list[Generator]) -> None:
        task, counts = self.task, self.settings.mask_counts
        events = [
            [
                task.draw_wound(task.damage, self._current[0][index], rng)
                for _ in range(counts[rng.integers(len(counts))])
            ]
            for index, rng in zip(indices, rngs, strict=True)
        ]
        if self.keep_masks.shape[2] < task.shape[0] and any(m.ndim == len(task.shape) for e in events for m in e):
            self.keep_masks = self.keep_masks.repeat_interleave(task.shape[0], 2)
        keep_masks = np.ones((len(indices), *self.keep_masks.shape[1:]), bool)
        for row, masks in zip(keep_masks, events, strict=True):
            for position, mask in enumerate(masks):
                row[position:] &= ~mask
        _write_rows(indices, (self.keep_masks, keep_masks))


def _write_rows(indices: IndexArray, *pairs: tuple[Tensor, np.ndarray]) -> None:
    """For each pair, copy the array to the tensor's rows at `indices`."""
    device_indices = copy_to_device(indices, pairs[0][0].device)
    for tensor, rows in pairs:
        if rows.size:
            tensor.index_copy_(0, device_indices, copy_to_device(rows, tensor.device))
