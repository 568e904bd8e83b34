"""The critic, optimizer and input scaling defaults of a BraiNCA policy.

An SB3 zip stores only the `policy_kwargs` that were passed, so these are part of its format. To change the meaning of
saved weights, add an entry and keep the existing ones.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from ..soap import Soap
from .critic import AppendMagnitudes, Critic, RmsNormalization

# What A2C adds to `policy_kwargs` at its default arguments, if the user selected no optimizer.
_A2C_OPTIMIZER = {
    "optimizer_class": torch.optim.RMSprop,
    "optimizer_kwargs": {"alpha": 0.99, "eps": 1e-5, "weight_decay": 0},
}


@dataclass(frozen=True)
class Defaults:
    """A critic, an optimizer and an input scaling.

    Attributes:
        net_arch, activation_fn, optimizer_class, optimizer_kwargs: as in `policy_kwargs`.
        value_scale, value_curvature: see `Critic`.
        critic_gains: the orthogonal initialization gains of the critic's first and last layers.
        input_scaling: see `TissueSettings`.
        has_normalized_critic: whether the critic has `AppendMagnitudes` and `RmsNormalization`.
        critic_lr_factor: the critic's learning rate relative to the algorithm's, if the optimizer has `settle`.
        replaces_a2c_optimizer: whether the optimizer also replaces A2C's default one.
    """

    net_arch: tuple[int, ...]
    activation_fn: type[nn.Module]
    value_scale: float | None
    critic_gains: tuple[float, float]
    optimizer_class: type[torch.optim.Optimizer]
    optimizer_kwargs: dict[str, Any]
    value_curvature: float = 1.0
    input_scaling: str = "linear"
    has_normalized_critic: bool = False
    critic_lr_factor: float = 1.0
    replaces_a2c_optimizer: bool = False

    def make_critic(self, input_size: int, widths: list[int], activation_fn: type[nn.Module]) -> Critic:
        """Return a critic with hidden layers of `widths`, and torch's default initial weights."""
        if self.has_normalized_critic:
            layers = [AppendMagnitudes(), *create_mlp(2 * input_size, 1, widths, activation_fn)]
            if widths:
                layers.insert(-2, RmsNormalization())  # Before the last activation.
        else:
            layers = create_mlp(input_size, 1, widths, activation_fn)
        return Critic(*layers, scale=self.value_scale, curvature=self.value_curvature)

    def fill(self, overrides: dict[str, Any]) -> dict[str, Any]:
        """Return the `ActorCriticPolicy` kwargs that have a default here, with the values in `overrides` applied."""
        if self.replaces_a2c_optimizer and all(overrides.get(name) == value for name, value in _A2C_OPTIMIZER.items()):
            overrides = {name: value for name, value in overrides.items() if name not in _A2C_OPTIMIZER}
        kwargs = {
            "net_arch": {"pi": list(self.net_arch), "vf": list(self.net_arch)},
            "activation_fn": self.activation_fn,
            "optimizer_class": self.optimizer_class,
        }
        kwargs |= {name: overrides[name] for name in kwargs if overrides.get(name) is not None}
        if overrides.get("optimizer_kwargs") is not None:
            return kwargs | {"optimizer_kwargs": overrides["optimizer_kwargs"]}
        if kwargs["optimizer_class"] is self.optimizer_class:
            return kwargs | {"optimizer_kwargs": dict(self.optimizer_kwargs)}
        return kwargs | {"optimizer_kwargs": {"eps": 1e-5} if kwargs["optimizer_class"] is torch.optim.Adam else {}}


_TISSUE = Defaults(
    net_arch=(128, 128),
    activation_fn=nn.ReLU,
    value_scale=10.0,
    critic_gains=(5.0, 0.1),
    optimizer_class=Soap,
    # SB3 clips the tissue's and the critic's gradients together, which leaves the tissue's far below a usual eps.
    # `settle` decays the actor's learning rate by `(1 + step / settle) ** -0.5` to keep late updates stable.
    optimizer_kwargs={"eps": 1e-12, "refresh": 40, "settle": 1000, "fused": True},
)

DEFAULTS = {
    "tissue-v2": replace(
        _TISSUE,
        value_curvature=0.2,
        input_scaling="sqrt",
        has_normalized_critic=True,
        critic_lr_factor=2.0,
        replaces_a2c_optimizer=True,
    ),
    "tissue": _TISSUE,
    "sb3": Defaults(
        net_arch=(64, 64),
        activation_fn=nn.Tanh,
        value_scale=None,
        critic_gains=(2**0.5, 1.0),
        optimizer_class=torch.optim.Adam,
        optimizer_kwargs={"eps": 1e-5},
    ),
}
