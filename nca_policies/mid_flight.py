"""Policies for envs wrapped in `MidFlightDamage`, including an MLP that is damaged like a tissue."""

import copy
import math

import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from nca_envs.errors import ArgumentTypeError

from .brainca.base import TissuePolicy
from .brainca.observations import ObservationReader
from .brainca.wounds import add_damage_entry, compute_alive_mask, has_damage_entry, remove_damage_entry, split_damage


class DamageableMlpPolicy(ActorCriticPolicy, ObservationReader):  # type: ignore[misc]
    """SB3's `MlpPolicy`, for comparisons under `MidFlightDamage`. It is saved as a plain `MlpPolicy`.

    The units of each of the actor's hidden layers lie on a square grid, and damage zeroes the same disc in
    every layer. The inputs, the outputs and the critic are never damaged.
    """

    def get_distribution(self, obs: PyTorchObs) -> Distribution:
        """Return the action distribution computed by the surviving units."""
        damage = split_damage(obs)[1]
        hidden = ObservationReader.extract_features(self, obs, self.pi_features_extractor)
        for layer in self.mlp_extractor.policy_net:
            hidden = layer(hidden)
            if damage is not None and not isinstance(layer, nn.Linear):
                coordinates = _make_coordinates(hidden.shape[1], hidden.device)
                hidden = hidden * compute_alive_mask(damage.to(hidden), coordinates)
        return self._get_action_dist_from_latent(hidden)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Return actions, values and the actions' log-probabilities."""
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic=deterministic)
        shaped = actions.reshape(-1, *self.action_space.shape or ())
        return shaped, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return values, the log-probabilities of `actions`, and entropies."""
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()


def _make_coordinates(unit_count: int, device: torch.device) -> Tensor:
    """Return each unit's row and column on a square grid."""
    column_count = math.ceil(math.sqrt(unit_count))
    indices = torch.arange(unit_count, device=device)
    return torch.stack([indices // column_count, indices % column_count], 1)


def supports_damage(policy: object) -> bool:
    """Return whether `to_damageable_policy` accepts `policy`."""
    return isinstance(policy, TissuePolicy | DamageableMlpPolicy) or type(policy) is ActorCriticPolicy


def to_damageable_policy[PolicyT](policy: PolicyT) -> PolicyT:
    """Return a policy that shares the weights of `policy` and accepts the observations of `MidFlightDamage`."""
    if not supports_damage(policy) or not isinstance(policy, ActorCriticPolicy | TissuePolicy):
        raise ArgumentTypeError(f"`policy` must be a BraiNCA policy or MlpPolicy, got a {type(policy).__name__}")
    converted = copy.copy(policy)
    converted.observation_space = add_damage_entry(remove_damage_entry(policy.observation_space))
    if type(converted) is ActorCriticPolicy:
        converted.__class__ = DamageableMlpPolicy
    return converted


def to_undamaged_policy[PolicyT](policy: PolicyT) -> PolicyT:
    """Invert `to_damageable_policy`. A policy whose observations have no damage entry is returned unchanged."""
    if not isinstance(policy, TissuePolicy | DamageableMlpPolicy) or not has_damage_entry(policy.observation_space):
        return policy
    converted = copy.copy(policy)
    converted.observation_space = remove_damage_entry(policy.observation_space)
    if type(converted) is DamageableMlpPolicy:
        converted.__class__ = ActorCriticPolicy  # type: ignore[assignment]
    return converted
