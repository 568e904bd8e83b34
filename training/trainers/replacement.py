"""Replacement policies, which decide what the pool stores after a rollout."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Only states below this relative error are damaged. A fragment of a poor state regrows at an offset, which no local
# rule can correct, and the loss then trains the rule to blur.
CONVERGED_ERROR = 0.1
# The number of rows of `RolloutOutcome.uniforms`.
UNIFORM_COUNT = 8
# The probability of storing a rollout's midpoint instead of its final state.
_MIDPOINT_PROBABILITY = 0.1
_GROWN_MIDPOINT_PROBABILITY = 0.5
# The probability of resetting a stalled state whose error is below `tolerance`.
_EVICTION_PROBABILITY = 0.3


class RolloutOutcome(NamedTuple):
    """The input of a replacement policy: tensors on the training device, of shape (B,) unless stated.

    An error is 0 for a perfect state and 1 for an empty grid. Under a custom loss or a whole-grid objective it is the
    loss, rescaled to 0 for the better recent states and 1 for an initial state. An unknown error is infinite.

    Attributes:
        states: the final states, (B, C, *spatial_shape).
        targets: their targets, (B, T, *spatial_shape).
        losses: the final states' losses.
        initial_errors: the errors before the rollout.
        midpoint_errors: the errors at a random step of the rollout.
        errors: the final states' errors.
        is_fresh: whether the rollout started from an initial state of the task.
        is_stalled: whether the error is high and has stopped decreasing.
        uniforms: independent samples from [0, 1), (8, B), for random decisions.
    """

    states: Tensor
    targets: Tensor
    losses: Tensor
    initial_errors: Tensor
    midpoint_errors: Tensor
    errors: Tensor
    is_fresh: Tensor
    is_stalled: Tensor
    uniforms: Tensor


class Replacement(NamedTuple):
    """A replacement policy's decisions: boolean tensors (B,), or None for all False. By default a state is kept.

    Attributes:
        reset: store a new initial state. This overrides the others. A dead or diverged state is always reset.
        rewind: store the rollout's midpoint instead of its final state.
        switch: give the stored state a new target and new inputs.
        damage: apply the task's damage to the stored state.
    """

    reset: Tensor | None = None
    rewind: Tensor | None = None
    switch: Tensor | None = None
    damage: Tensor | None = None


class ReplacementPolicy(Protocol):
    """A function or callable object that `train` accepts as `replacement`."""

    def __call__(self, outcome: RolloutOutcome, /) -> Replacement:
        """Return the decisions for a batch. Use tensor operations only, so that a GPU can replay them."""


@dataclass(frozen=True, kw_only=True)
class DefaultReplacement:
    """Resets stalled states, and damages converged states or switches their targets.

    Args:
        restart_share: the probability of resetting any state.
        tolerance: a stalled state whose error is below this is reset only with probability 0.3.
        young_wounds: the probability that an initial state whose rollout converged is rewound and damaged.
        switch_probability: the probability that a converged state gets a new target.
        damage_probability: the probability that any other converged state is damaged.
    """

    restart_share: float = 0.06
    tolerance: float = 0.0
    young_wounds: float = 0.0
    switch_probability: float = 0.0
    damage_probability: float = 0.6

    def __call__(self, outcome: RolloutOutcome) -> Replacement:
        evict_u, restart_u, young_u, rewind_u, switch_u, damage_u = outcome.uniforms[:6]
        is_evicted = outcome.is_stalled & ((outcome.errors >= self.tolerance) | (evict_u < _EVICTION_PROBABILITY))
        damage_early = outcome.is_fresh & (outcome.errors <= CONVERGED_ERROR) & (young_u < self.young_wounds)
        # An episode that starts grown is damaged early, while its hidden channels are still forming.
        starts_grown = outcome.is_fresh & (outcome.initial_errors == 0)
        rewind = rewind_u < torch.where(starts_grown, _GROWN_MIDPOINT_PROBABILITY, _MIDPOINT_PROBABILITY)
        is_converged = torch.where(rewind, outcome.midpoint_errors, outcome.errors) <= CONVERGED_ERROR
        switch = is_converged & ~damage_early & (switch_u < self.switch_probability)
        return Replacement(
            reset=is_evicted | (restart_u < self.restart_share),
            rewind=rewind | damage_early,
            switch=switch,
            damage=damage_early | (is_converged & ~switch & (damage_u < self.damage_probability)),
        )


def apply_policy(policy: ReplacementPolicy, outcome: RolloutOutcome) -> list[Tensor]:
    """Validate the decisions of `policy`, which may be custom. Return them in order, with None as an all-False mask."""
    replacement = policy(outcome)
    if not isinstance(replacement, Replacement):
        raise ValueError(f"`replacement` must return an nca_training.Replacement, got {type(replacement).__name__}")
    shape = outcome.is_fresh.shape
    masks = [torch.zeros_like(outcome.is_fresh) if mask is None else mask for mask in replacement]
    for name, mask in zip(Replacement._fields, masks, strict=True):
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != shape:
            actual = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(f"`Replacement.{name}` must be a boolean tensor of shape {tuple(shape)}, got {actual}")
    return masks
