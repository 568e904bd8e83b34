"""The value MLP of a BraiNCA policy."""

import torch
import torch.nn.functional as F
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn


class AppendMagnitudes(nn.Module):
    """Maps features x (B, F) to [x, |x|] (B, 2F). A return often depends on a feature's distance from zero."""

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([features, features.abs()], -1)


class RmsNormalization(nn.Module):
    """Divides each row by its root mean square. This bounds the value, which keeps bootstrapping from diverging."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=1e-5)


class Critic(nn.Sequential):
    """Layers whose output x is read as the value `scale` · x · (1 + `curvature` · |x|).

    Raw returns reach the hundreds, which takes a linear output many updates at SB3's learning rate. This output is
    linear near zero and reaches them at a small x.

    Args:
        layers: as for `nn.Sequential`.
        scale: saved with the weights. If None, the value is x and no scale is saved.
        curvature: the weight of the quadratic term.
    """

    scale: Tensor | None

    def __init__(self, *layers: nn.Module, scale: float | None = None, curvature: float = 1.0) -> None:
        super().__init__(*layers)
        self.curvature = curvature
        self.register_buffer("scale", None if scale is None else torch.tensor(scale))

    def initialize(self, first_gain: float, last_gain: float) -> None:
        """Initialize orthogonal weights, with these gains for the first and last layer and √2 for the others."""
        layers = [layer for layer in self if isinstance(layer, nn.Linear)]
        gains = {layers[0]: first_gain, layers[-1]: last_gain}
        for layer in layers:
            BasePolicy.init_weights(layer, gains.get(layer, 2**0.5))

    def forward(self, features: Tensor) -> Tensor:
        """Return values (B, 1) for `features` (B, F)."""
        x = super().forward(features)
        return x if self.scale is None else self.scale * x * (1 + self.curvature * x.abs())
