"""A bound on the KL divergence of one PPO or A2C update.

PPO's clipping removes a sample's gradient only after its ratio has left the clip range, and Adam's step size is about
the learning rate for any gradient. When one ratio covers thousands of action values with little noise, the first step
already lands far outside the range, so the steps themselves must be scaled.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# The KL is roughly quadratic in the step, so one or two iterations usually suffice.
_MAX_ITERATIONS = 20
# Aim slightly inside the bound, so that the next step rarely needs a second iteration.
_MARGIN = 0.95


class TrustRegion:
    """Keeps the weights at their initial values plus a fraction of the sum of the optimizer's steps.

    The fraction starts at 1 and decreases whenever the KL would exceed `max_kl`, so all minibatches count equally.

    Args:
        weights: the actor's parameters, with the values that collected the rollout.
        compute_kl: returns the KL from that policy to the one with the current weights.
        max_kl: the bound.
    """

    def __init__(self, weights: Iterable[Tensor], compute_kl: Callable[[], float], max_kl: float) -> None:
        self._weights = list(weights)
        self._compute_kl = compute_kl
        self._max_kl = max_kl
        self._origins = [weight.detach().clone() for weight in self._weights]
        self._step_sums = [torch.zeros_like(origin) for origin in self._origins]
        self._fraction = 1.0

    @torch.no_grad()
    def project(self) -> None:
        """Accumulate the optimizer's last step, and scale the weights back to within the bound."""
        for weight, origin, step_sum in zip(self._weights, self._origins, self._step_sums, strict=True):
            step_sum += weight - origin.add(step_sum, alpha=self._fraction)
        for _ in range(_MAX_ITERATIONS):
            self._set_weights()
            kl = self._compute_kl()
            if kl <= self._max_kl:
                return
            self._fraction *= _MARGIN * math.sqrt(self._max_kl / kl) if math.isfinite(kl) else 0.1
        self._fraction = 0.0
        self._set_weights()

    def _set_weights(self) -> None:
        for weight, origin, step_sum in zip(self._weights, self._origins, self._step_sums, strict=True):
            weight.copy_(origin.add(step_sum, alpha=self._fraction))
