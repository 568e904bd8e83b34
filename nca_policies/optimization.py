"""The learning-rate schedule and the normalized gradient step that the trainers and `TwinGradient` share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def compute_lr_factors(
    update_number: float, progress_remaining: float, *, warmup_updates: int, hold_fraction: float
) -> tuple[float, float]:
    """Return the learning rate's linear warmup factor and its linear decay factor.

    The first reaches 1 when `update_number`, which counts from 1, reaches `warmup_updates`. The second is 1 for the
    first `hold_fraction` of the run, and then falls to 0 with `progress_remaining`.
    """
    return min(1, update_number / warmup_updates), min(1, progress_remaining / (1 - hold_fraction))


def normalize_gradients(gradients: Sequence[Tensor | None]) -> tuple[list[Tensor | None], Tensor]:
    """Scale each gradient to unit norm, so that no batch outweighs the others. If one is not finite, all become 0.

    Also returns whether all were finite, as a tensor, so that the caller chooses when to synchronize.
    """
    norms = torch.stack([gradient.norm() for gradient in gradients if gradient is not None])
    is_finite = norms.isfinite().all()
    divisors = iter(norms + 1e-12)
    return [
        None if gradient is None else torch.where(is_finite, gradient.contiguous() / next(divisors), 0)
        for gradient in gradients
    ], is_finite


def compute_normalized_gradients(module: nn.Module, loss: Tensor) -> Tensor:
    """Backpropagate `loss`, and apply `normalize_gradients` to each `grad`. Return whether all were finite."""
    module.zero_grad()
    loss.backward()
    gradients, is_finite = normalize_gradients([parameter.grad for parameter in module.parameters()])
    for parameter, gradient in zip(module.parameters(), gradients, strict=True):
        parameter.grad = gradient
    return is_finite


def step_optimizer(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Take one step of `optimizer` at `learning_rate`."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
