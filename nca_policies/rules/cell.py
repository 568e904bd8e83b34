"""`CellRule`: the rule to which a policy trained on a cell view is converted."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nca_envs.checks import check_choice, check_int
from nca_envs.grid.physics import MAX_STATE

from ..kernels import apply_mlp
from .base import LocalRule
from .perception import count_features, raw_patch

if TYPE_CHECKING:
    from stable_baselines3.common.policies import ActorCriticPolicy

ACTIVATIONS = {cls.__name__: cls for cls in (nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU)}


class CellRule(LocalRule):
    """An MLP on a cell's raw patch.

    Args:
        channels: the number of channels that a cell observes, including inputs.
        active_channels: the number of leading channels that it reads and updates. The other updates are 0.
        widths: the widths of the hidden layers.
        activation: the name of their activation's class in `torch.nn`.
        input_channels: the number of trailing channels that are inputs, which it also reads.
        dimensions: the number of spatial dimensions.
        max_update: the env's bound on updates.
    """

    def __init__(
        self,
        channels: int = 16,
        *,
        active_channels: int = 4,
        widths: Sequence[int] = (64, 64),
        activation: str = "Tanh",
        input_channels: int = 0,
        dimensions: int = 2,
        max_update: float = MAX_STATE,
    ) -> None:
        super().__init__(channels, max_update=max_update)
        self.input_channels = check_int("input_channels", input_channels, 0, channels - 1)
        self.active = check_int("active_channels", active_channels, 1, self.state_channels)
        self.widths = [check_int("each of `widths`", width, 1, 4096) for width in widths]
        self.activation = check_choice("activation", activation, ACTIVATIONS)
        self.dimensions = check_int("dimensions", dimensions, 1, 3)
        feature_count = count_features(raw_patch, self.active + self.input_channels, self.dimensions)
        sizes = [feature_count, *self.widths, self.active]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self._activate = ACTIVATIONS[activation]()

    @classmethod
    def from_policy(cls, policy: "ActorCriticPolicy", channels: int) -> Self:
        """Return the rule that computes the mean action of a cell view's MlpPolicy, for `channels` state channels."""
        actor = (*policy.mlp_extractor.policy_net, policy.action_net)
        layers = [layer for layer in actor if isinstance(layer, nn.Linear)]
        active = layers[-1].out_features
        *patch_shape, observed_channels = policy.observation_space.shape or ()
        inputs = observed_channels - active
        with torch.random.fork_rng(devices=[]):
            rule = cls(
                channels + inputs,
                active_channels=active,
                widths=[layer.out_features for layer in layers[:-1]],
                activation=policy.activation_fn.__name__,
                input_channels=inputs,
                dimensions=len(patch_shape),
                max_update=float(policy.action_space.high.max()),  # type: ignore[attr-defined]
            )
        rule.layers.load_state_dict(nn.ModuleList(layers).state_dict())
        return rule

    def settings(self) -> dict[str, Any]:
        return {
            "channels": self.channels,
            "active_channels": self.active,
            "widths": list(self.widths),
            "activation": self.activation,
            "input_channels": self.input_channels,
            "dimensions": self.dimensions,
        }

    def update(self, states: Tensor, patches: Tensor) -> Tensor:
        observed = torch.cat([states[:, : self.active], states[:, self.state_channels :]], 1)
        x = raw_patch(observed, patches)
        first, *remaining = self.layers
        if remaining and self.activation == "ReLU":
            second = remaining.pop(0)
            x = apply_mlp(x, first.weight, first.bias, second.weight, second.bias, "relu")
        else:
            x = first(x)
        for layer in remaining:
            x = layer(self._activate(x))
        return F.pad(x, (0, self.channels - self.active))
