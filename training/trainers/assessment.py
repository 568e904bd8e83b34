"""The errors by which a replacement policy judges states: 0 is as good as a state gets, and 1 is no progress."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nca_envs.grid.objective import Objective

from .losses import Loss, compute_empty_errors, compute_losses
from .pool import Sample
from .replacement import CONVERGED_ERROR

# A state above this multiple of an initial state's error has diverged, and its gradient is of little use.
_MAX_ERROR = 4.0
# An unconverged state is stalled unless its rollout multiplied its error by at most this.
_MAX_ERROR_RATIO = 0.7
# `LossAssessor` compares a loss with those of this many recent states, or of 4 batches if that is more.
_MIN_HISTORY_SIZE = 128
# The quantile of the recent losses that has error 0, and the one that a stalled state must exceed.
_BEST_QUANTILE = 0.25
_STALLED_QUANTILE = 0.75


class Assessment(NamedTuple):
    """Tensors (B,) that describe a batch of rollouts. `RolloutOutcome` documents the first four."""

    initial_errors: Tensor
    midpoint_errors: Tensor
    errors: Tensor
    is_stalled: Tensor
    is_diverged: Tensor


class ObjectiveAssessor(nn.Module):
    """Judges states by an objective with per-cell errors, which are 0 at the target, relative to an empty grid's.

    `grids` and `targets` are some of the task's initial states.
    """

    max_error: Tensor

    def __init__(self, objective: Objective, grids: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.objective = objective
        # Noise can be much further from the target than an empty grid is.
        errors = objective.errors(grids, targets).detach() / compute_empty_errors(objective, grids, targets).detach()
        self.register_buffer("max_error", _MAX_ERROR * errors.max().clamp(min=1), persistent=False)

    def forward(self, sample: Sample, midpoint: Tensor, final: Tensor, losses: Tensor) -> Assessment:
        empty_errors = compute_empty_errors(self.objective, final, sample.targets)
        initial_errors, midpoint_errors, errors = (
            self.objective.errors(grids, sample.targets) / empty_errors for grids in (sample.grids, midpoint, final)
        )
        is_stalled = errors > (_MAX_ERROR_RATIO * initial_errors).clamp(min=CONVERGED_ERROR)
        return Assessment(initial_errors, midpoint_errors, errors, is_stalled, ~(errors < self.max_error))


class LossAssessor(nn.Module):
    """Judges states by a loss whose scale and minimum are unknown, without evaluating it again.

    The error is 1 at the highest loss of an initial state or an empty grid, and 0 at the lower quartile of the recent
    losses. So at least a quarter of the states are converged, unless they are worse than an initial state. Only a state
    above the upper quartile can be stalled, which bounds the fraction that is reset.

    `grids` and `targets` are some of the task's initial states, a multiple of `batch_size`. With `is_target_ideal`, the
    error is 0 only at the loss of the targets themselves, so that poor states do not count as converged.
    """

    initial_loss: Tensor
    target_loss: Tensor
    recent_losses: Tensor
    previous_losses: Tensor
    quantiles: Tensor

    def __init__(
        self, loss: Loss, grids: Tensor, targets: Tensor, batch_size: int, pool_size: int, is_target_ideal: bool = False
    ) -> None:
        super().__init__()

        def find_highest_loss(*all_states: Tensor) -> Tensor:
            """A loss may be undefined for a constant grid. With no finite value, the result is infinite."""
            batch_losses = [
                compute_losses(loss, states[batch].clone().requires_grad_(), targets[batch])
                for batch in (slice(start, start + batch_size) for start in range(0, len(grids), batch_size))
                for states in all_states
            ]
            highest = torch.cat(batch_losses).detach().float().nan_to_num(-math.inf, -math.inf, -math.inf).max()
            return torch.where(highest.isfinite(), highest, math.inf)

        initial_loss = find_highest_loss(grids, torch.zeros_like(grids))
        self.register_buffer("initial_loss", initial_loss)
        target_loss = torch.full_like(initial_loss, math.inf)
        if is_target_ideal:
            target_loss = find_highest_loss(torch.cat([targets, torch.zeros_like(grids[:, targets.shape[1] :])], 1))
        self.register_buffer("target_loss", target_loss, persistent=False)
        history_size = max(_MIN_HISTORY_SIZE, 4 * batch_size)
        self.register_buffer("recent_losses", initial_loss.new_full([history_size], math.inf))
        self.register_buffer("previous_losses", initial_loss.new_full([pool_size], math.inf))
        quantiles = initial_loss.new_tensor([_BEST_QUANTILE, _STALLED_QUANTILE])
        self.register_buffer("quantiles", quantiles, persistent=False)

    def forward(self, sample: Sample, midpoint: Tensor, final: Tensor, losses: Tensor) -> Assessment:
        losses = losses.float().nan_to_num(math.inf, math.inf, math.inf)
        self.recent_losses.copy_(torch.cat([self.recent_losses[len(losses) :], losses]))
        ranks = (self.quantiles * self.recent_losses.isfinite().sum()).long()
        best_loss, stalled_loss = self.recent_losses.sort().values.index_select(0, ranks)
        best_loss = torch.minimum(best_loss, torch.minimum(self.initial_loss, self.target_loss))
        loss_range = self.initial_loss - best_loss

        previous_losses = torch.where(sample.is_unchanged, self.previous_losses[sample.indices], math.inf)
        self.previous_losses.index_copy_(0, sample.indices, losses)
        excess = (torch.stack([previous_losses, losses]) - best_loss).clamp(min=0)
        initial_errors, errors = torch.where(excess == 0, 0, excess / loss_range).nan_to_num(math.inf, math.inf)
        is_stalled = (errors > CONVERGED_ERROR) & (excess[1] > _MAX_ERROR_RATIO * excess[0]) & (losses > stalled_loss)
        # The range alone is near 0 until the rule has learned, and the magnitude alone is 0 for some losses.
        margin = (_MAX_ERROR - 1) * torch.maximum(self.initial_loss.abs(), loss_range)
        is_diverged = losses.isinf() | (losses > self.initial_loss + margin)
        return Assessment(initial_errors, torch.full_like(errors, math.inf), errors, is_stalled, is_diverged)
