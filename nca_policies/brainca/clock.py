"""Asynchronous cell updates."""

import torch
from torch import Tensor, nn

# A prime whose square fits in 64 bits.
_PRIME = 2**31 - 1
# Observations that differ by less than 1 / _RESOLUTION may have the same hash.
_RESOLUTION = 2**16


def hash_observation(observation: Tensor | dict[str, Tensor]) -> Tensor:
    """Return an integer per observation. Integer arithmetic makes it independent of the batch and the device."""
    parts = [observation[key] for key in sorted(observation)] if isinstance(observation, dict) else [observation]
    values = torch.cat([part.float().reshape(part.shape[0], -1) for part in parts], 1)
    digits = (values.clip(-(2**30), 2**30) * _RESOLUTION).long() % _PRIME
    positions = torch.arange(1, values.shape[1] + 1, device=values.device)
    factors = (positions * 48_271 % _PRIME) ** 2 % _PRIME
    return (digits * factors % _PRIME).sum(1) % _PRIME


class AsyncUpdateMask(nn.Module):
    """Update masks from one quadratic congruential generator per cell, seeded by the observation.

    PPO re-evaluates each observation and must get the distribution that acted on it. The masks are therefore a
    deterministic function of the observation instead of new random samples.

    Args:
        cells: N.
        rate: the probability that a cell updates in an inner step.
    """

    factors: Tensor
    offsets: Tensor

    def __init__(self, cells: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("factors", torch.randint(2, _PRIME, (cells, 1)))
        self.register_buffer("offsets", torch.randint(_PRIME, (cells, 1)))

    def forward(self, seed: Tensor, steps: int) -> list[Tensor]:
        """Return an update mask (B, N, 1) for each of `steps` inner steps. `seed` (B,) is from `hash_observation`."""
        state = seed[:, None, None]
        masks = []
        for _ in range(steps):
            state = (state * state + self.offsets) % _PRIME * self.factors % _PRIME
            masks.append(state < round(self.rate * _PRIME))
        return masks
