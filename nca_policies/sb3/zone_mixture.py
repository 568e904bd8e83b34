"""The action distribution of `StewardPolicy`."""

from typing import Any, Self

import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor
from torch.distributions import Categorical, Normal


class ZoneMixture(Distribution):
    """A mixture of diagonal Gaussians, with one component per zone.

    With two blights, a single Gaussian would put its mean between them. A mixture selects one.
    """

    def proba_distribution(self, logits: Tensor, means: Tensor, std: Tensor) -> Self:
        """Set the components' `logits` (B, zones), their `means` (B, zones, actions) and their shared `std`."""
        self.zones = Categorical(logits=logits, validate_args=False)
        self.components = Normal(means, std, validate_args=False)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return (self.zones.logits + self.components.log_prob(actions[:, None]).sum(2)).logsumexp(1)

    def entropy(self) -> Tensor:
        """Return the joint entropy of the zone and the action, which is an upper bound on the action's."""
        return self.zones.entropy() + self.components.entropy()[:, 0].sum(1)

    def sample(self) -> Tensor:
        return _select_zones(self.components.sample(), self.zones.sample())

    def mode(self) -> Tensor:
        """Return the mean of the most probable component."""
        return _select_zones(self.components.loc, self.zones.logits.argmax(1))

    def actions_from_params(self, *parameters: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(*parameters).get_actions(deterministic)

    def log_prob_from_params(self, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(*parameters)
        return actions, self.log_prob(actions)

    def proba_distribution_net(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("ZoneMixture has no output layer; its parameters come from a ZoneNetwork")


def _select_zones(actions: Tensor, zone_indices: Tensor) -> Tensor:
    return torch.gather(actions, 1, zone_indices[:, None, None].expand(-1, 1, actions.shape[2]))[:, 0]
