"""The part of a backpropagation update that runs on the device: sampling, rollout, loss, gradient and replacement."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nca_envs.grid.physics import Physics
from nca_policies.optimization import normalize_gradients
from nca_policies.rules.base import Rule

from ..runs.run import has_finite_weights
from .assessment import Assessment, LossAssessor, ObjectiveAssessor
from .losses import Loss, compute_empty_errors, compute_losses
from .pool import Pool, Sample
from .replacement import CONVERGED_ERROR, ReplacementPolicy, RolloutOutcome, apply_policy


class RolloutPlan(NamedTuple):
    """The constants of one update. On CUDA, each distinct plan has its own graph."""

    steps: int
    midpoint_step: int
    state_noise: float


class UpdateSummary(NamedTuple):
    """The entries of `UpdateResult.summary`."""

    loss: float
    residual: float  # NaN if the objective is not evaluated in training.
    has_finite_gradients: float
    has_finite_weights: float
    usable_count: float


class UpdateResult(NamedTuple):
    """The outputs of a `PoolUpdate`, on the device."""

    gradients: list[Tensor | None]  # One for each trainable parameter.
    summary: Tensor
    is_used: Tensor  # The result of `Pool.commit`.
    final: Tensor
    targets: Tensor


@dataclass(eq=False, kw_only=True)
class PoolUpdate:
    """Rolls out a batch from `pool`, commits the states to it, and returns the normalized gradients.

    A call has static shapes, modifies only `get_tensors()`, and reads no value on the host, so it can be replayed.
    """

    rule: Rule
    pool: Pool
    loss: Loss
    loss_count: int
    assessor: ObjectiveAssessor | LossAssessor
    policy: ReplacementPolicy
    generator: torch.Generator | None
    has_residual: bool

    def get_tensors(self) -> list[Tensor]:
        """Return every tensor that a call reads or modifies, other than its arguments."""
        components = self.rule, self.loss, self.assessor, self.policy
        modules = [component for component in components if isinstance(component, torch.nn.Module)]
        tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        return [*self.pool.get_tensors(), *tensors]

    def __call__(self, plan: RolloutPlan, indices: Tensor, uniforms: Tensor) -> UpdateResult:
        sample = self.pool.gather(indices)
        physics = self.pool.task.physics.with_settings(state_noise=plan.state_noise)
        loss_steps = [plan.steps * number // self.loss_count for number in range(1, self.loss_count + 1)]
        states = self._roll_out(sample, physics, sorted({plan.midpoint_step, *loss_steps} - {0}))
        losses = [compute_losses(self.loss, states[step], sample.targets) for step in loss_steps]
        mean_loss = torch.stack(losses).mean()
        parameters = [parameter for parameter in self.rule.parameters() if parameter.requires_grad]
        gradients, is_finite = normalize_gradients(torch.autograd.grad(mean_loss, parameters, allow_unused=True))

        with torch.no_grad():
            midpoint, final = states[plan.midpoint_step].detach(), states[plan.steps].detach()
            final_losses = losses[-1].detach()
            assessment: Assessment = self.assessor(sample, midpoint, final, final_losses)
            is_usable = ~assessment.is_diverged & final.flatten(1).sum(1).isfinite()
            is_usable &= self.pool.has_alive_cells(final, sample.inputs)
            outcome = RolloutOutcome(
                final, sample.targets, final_losses, *assessment[:3], sample.is_fresh, assessment.is_stalled, uniforms
            )
            reset, *others = apply_policy(self.policy, outcome)
            decisions = [reset | ~is_usable, *others]
            is_used = self.pool.commit(sample, midpoint, final, decisions, outcome.errors <= CONVERGED_ERROR)
            residual = self._compute_residual(outcome)
            summary = mean_loss, residual, is_finite, has_finite_weights(self.rule), is_usable.sum()
            return UpdateResult(gradients, torch.stack([x.float() for x in summary]), is_used, final, sample.targets)

    def _roll_out(self, sample: Sample, physics: Physics, steps: list[int]) -> dict[int, Tensor]:
        """Return the states after 0 steps, and after each of the increasing `steps`."""
        states = {0: sample.grids}
        for start, end in zip([0, *steps], steps, strict=False):
            states[end] = self.rule.rollout(
                states[start], end - start, physics=physics, inputs=sample.inputs, generator=self.generator
            )
        return states

    def _compute_residual(self, outcome: RolloutOutcome) -> Tensor:
        """Return the batch's mean error under the objective, relative to an empty grid's."""
        if isinstance(self.assessor, ObjectiveAssessor):
            return outcome.errors.mean()
        if not self.has_residual:
            return outcome.errors.new_full((), torch.nan)
        objective, batch = self.pool.task.objective, (outcome.states, outcome.targets)
        return (objective.errors(*batch) / compute_empty_errors(objective, *batch)).mean()
