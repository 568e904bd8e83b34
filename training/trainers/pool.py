"""The sample pool: the storage of the states from which training rollouts start."""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nca_envs.frames import Frame, enlarge_frame
from nca_envs.grid.task import Task, stack_setups
from nca_envs.interfaces import IndexArray
from nca_envs.morphogenesis.dynamics import VISIBLE

from ..reports.frames import add_caption, tile_frames
from ..runs.devices import copy_to_device
from .replacement_bank import BankSettings, ReplacementBank

_RENDER_COUNT = 32
_NEVER_SAMPLED = -2


class _Stage(enum.IntEnum):
    """What last happened to a state. The order matters: a rollout keeps the first two apart from the rest."""

    FRESH = 0
    PARTLY_GROWN = 1
    MATURE = 2
    RECOVERING = 3
    WOUNDED = 4
    CHANGING = 5


_STAGE_LABELS = [stage.name.lower().replace("_", " ") for stage in _Stage]


class Sample(NamedTuple):
    """A batch of the pool's states."""

    indices: Tensor
    grids: Tensor
    targets: Tensor
    inputs: Tensor
    stage_codes: Tensor

    @property
    def is_fresh(self) -> Tensor:
        """Whether each state is an initial state."""
        return self.stage_codes == _Stage.FRESH

    @property
    def is_unchanged(self) -> Tensor:
        """Whether each state continues its last rollout, with no reset, damage or switch in between."""
        return ~self.is_fresh & (self.stage_codes < _Stage.WOUNDED)


class Pool:
    """The sample pool, stored on `device`. `gather` and `commit` have static shapes and do not synchronize.

    The pool carries out a replacement policy's decisions, with the setups and masks in its `bank`.
    """

    grids: Tensor
    targets: Tensor
    inputs: Tensor
    bank: ReplacementBank

    def __init__(
        self, task: Task, size: int, bank_settings: BankSettings, rng: np.random.Generator, device: torch.device
    ) -> None:
        self.task = task
        self.size = size
        self.rng = rng
        self.device = device
        self._bank_settings = bank_settings
        self._sampled_windows = np.full(size, _NEVER_SAMPLED)
        self.refill()

    @property
    def stages(self) -> list[str]:
        """Each state's label: fresh, partly grown, mature, recovering, wounded or changing."""
        return [_STAGE_LABELS[code] for code in self._stage_codes.tolist()]

    def get_tensors(self) -> list[Tensor]:
        """Return every tensor that `gather` and `commit` read or modify."""
        return [self.grids, self.targets, self.inputs, self._stage_codes, *self.bank.get_tensors()]

    def state_dict(self) -> dict[str, Any]:
        state = {"grids": self.grids, "targets": self.targets, "inputs": self.inputs, "stages": self.stages}
        return state | {"bank_versions": self.bank.versions, "sampled_windows": self._sampled_windows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load `state`. If it is from a later training stage, `set_task` must follow."""
        self.grids = state["grids"].to(self.grids, copy=True)
        codes = np.array([_STAGE_LABELS.index(label) for label in state["stages"]])
        self._stage_codes = copy_to_device(codes, self.device)
        # A version 1 checkpoint has neither targets nor inputs, since they were equal for all states.
        self.targets = state.get("targets", self.targets).to(self.targets, copy=True)
        self.inputs = state.get("inputs", self.inputs).to(self.inputs, copy=True)
        self._make_bank(self.targets.cpu().numpy(), self.inputs.cpu().numpy())
        self.bank.versions[:] = state.get("bank_versions", 0)
        self._sampled_windows[:] = state.get("sampled_windows", _NEVER_SAMPLED)

    def set_task(self, task: Task) -> None:
        """Switch to `task`. A different grid shape refills the pool."""
        self.task = task
        if self.grids.shape[1:] != tuple(task.shape):
            self.refill()
        else:
            self._make_bank(self.targets.cpu().numpy(), self.inputs.cpu().numpy())

    def refill(self) -> None:
        """Replace every state with a fresh initial state."""
        batches = stack_setups(self.task, [self.task.draw_for_training(self.rng) for _ in range(self.size)])
        self.grids, self.targets, self.inputs = (copy_to_device(batch, self.device) for batch in batches)
        self._stage_codes = torch.full([self.size], _Stage.FRESH, device=self.device)
        self._make_bank(*batches[1:])

    def _make_bank(self, targets: np.ndarray, inputs: np.ndarray) -> None:
        previous = vars(self).get("bank")
        self.bank = ReplacementBank(self.task, self._bank_settings, targets, inputs, self.device)
        if previous is not None:
            self.bank.versions = previous.versions

    def sample_indices(self, count: int, window: int) -> IndexArray:
        """Return `count` distinct indices whose bank entries are ready.

        If the pool is large enough, none was returned in the window of updates numbered `window` or in the one before.
        The host can thus replenish the bank for one window while the device runs the next.
        """
        candidates = np.flatnonzero(self._sampled_windows < window - 1)
        indices = self.rng.choice(candidates if len(candidates) >= count else self.size, count, replace=False)
        self._sampled_windows[indices] = window
        if self.bank.is_stale[:, indices].any():
            self.bank.replenish()
        return indices

    def gather(self, indices: Tensor) -> Sample:
        """Return copies of the states at `indices`."""
        tensors = self.grids, self.targets, self.inputs, self._stage_codes
        return Sample(indices, *(tensor.index_select(0, indices) for tensor in tensors))

    def has_alive_cells(self, grids: Tensor, inputs: Tensor) -> Tensor:
        """Return the mask (B,) of the grids that have a living cell."""
        return self.task.physics.alive(grids, inputs).flatten(1).any(1)

    @torch.no_grad()
    def commit(
        self, sample: Sample, midpoint: Tensor, final: Tensor, decisions: list[Tensor], is_converged: Tensor
    ) -> Tensor:
        """Store the rollouts of `sample` according to `decisions`, the masks of a `Replacement`.

        Returns the mask (3, B) of the bank entries that were used, which the host must pass to `bank.record_use`.
        """
        bank, indices = self.bank, sample.indices
        reset, rewind, switch, damage = decisions
        switch = switch & ~reset & bool(len(bank.switch_targets))
        damage = damage & ~reset & bool(self.task.damage)
        grids, targets, inputs = _select_rows(rewind, midpoint, final), sample.targets, sample.inputs
        if self.task.damage:
            grids = grids * self._select_keep_masks(sample, grids, damage)
        if len(bank.switch_targets):
            targets = _select_rows(switch, bank.switch_targets.index_select(0, indices), targets)
            inputs = _select_rows(switch, bank.switch_inputs.index_select(0, indices), inputs)
        for stored, fresh, kept in (
            (self.grids, bank.grids, grids),
            (self.targets, bank.targets, targets),
            (self.inputs, bank.inputs, inputs),
        ):
            if stored.numel():
                stored.index_copy_(0, indices, _select_rows(reset, fresh.index_select(0, indices), kept))

        codes = torch.where(sample.stage_codes <= _Stage.PARTLY_GROWN, _Stage.PARTLY_GROWN, _Stage.RECOVERING)
        for mask, stage in (
            (is_converged & ~rewind, _Stage.MATURE),
            (switch, _Stage.CHANGING),
            (damage, _Stage.WOUNDED),
            (reset, _Stage.FRESH),
        ):
            codes.masked_fill_(mask, stage)
        self._stage_codes.index_copy_(0, indices, codes)
        return torch.stack([reset, switch, damage])

    def _select_keep_masks(self, sample: Sample, grids: Tensor, damage: Tensor) -> Tensor:
        """Return the factors that apply each grid's damage masks, up to the first that would leave no cell alive."""
        keep_masks = self.bank.keep_masks.index_select(0, sample.indices)
        physics = self.task.physics
        if physics.has_fixed_mask:
            return _select_rows(damage, keep_masks[:, -1], True).to(grids.dtype)
        channels = slice(VISIBLE if physics.has_kernels else None)  # `GrowingPhysics` reads only alpha.
        damaged = (grids[:, None, channels] * keep_masks[:, :, channels].to(grids.dtype)).flatten(0, 1)
        inputs = sample.inputs[:, None].expand(-1, keep_masks.shape[1], *sample.inputs.shape[1:]).flatten(0, 1)
        is_applied = self.has_alive_cells(damaged, inputs).view(keep_masks.shape[:2]) & damage[:, None]
        return _select_rows(is_applied, keep_masks, True).all(1).to(grids.dtype)

    def render(self) -> Frame:
        """Render the first `_RENDER_COUNT` states, each captioned with its stage."""
        batches = (tensor[:_RENDER_COUNT].cpu().numpy() for tensor in (self.grids, self.targets, self.inputs))
        pairs = zip(self.task.render(*batches), self.stages, strict=False)
        return tile_frames([add_caption(enlarge_frame(frame, 96), stage) for frame, stage in pairs], 8)


def _select_rows(mask: Tensor, selected: Tensor, default: Tensor | bool) -> Tensor:
    """Return `selected` where `mask`, which covers its leading axes, is True, and `default` elsewhere."""
    return torch.where(mask.view(*mask.shape, *[1] * (selected.ndim - mask.ndim)), selected, default)
