"""Actor-critic policies for the steward and the surgeon, in which all zones share one network.

An MLP learns each position separately, and so it fails on the rare states that end a long episode. With shared weights,
what is learned in one zone applies in all of them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import CategoricalDistribution, Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn
from torch.nn import functional

from nca_envs.substrate.episodes import METRIC_NAMES

from .zone_mixture import ZoneMixture

# The outer radii of the rings around a zone's center, in zone widths.
_RING_RADII = (0.3, 0.5, 0.68, 0.82, 1.0, 1.3)
_IMAGE_PLANE_COUNT = 5
_EMBEDDING_SIZE = 8
# This makes the choice of a zone learn faster than the other outputs.
_LOGIT_SCALE = 4


class ZoneNetwork(nn.Module):
    """Maps features (B, zones, F) to (B, zones, `output_size`). Permuting the zones permutes the outputs.

    Each layer after the first also reads the maximum of its inputs over the zones.
    """

    def __init__(self, sizes: Sequence[int], output_size: int, activation: type[nn.Module], output_gain: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes)))
        self.contexts = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(sizes[1:])))
        self.output = nn.Linear(sizes[-1], output_size)
        self.activation = activation()
        for layers, gain in ((self.layers, math.sqrt(2)), (self.contexts, 0.3), ([self.output], output_gain)):
            for layer in layers:
                ActorCriticPolicy.init_weights(layer, gain)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.activation(self.layers[0](features))
        for layer, context in zip(self.layers[1:], self.contexts, strict=True):
            hidden = self.activation(layer(hidden) + context(hidden.max(1, keepdim=True).values))
        return self.output(hidden)


class ZonePolicy(ActorCriticPolicy):
    """The base of both policies. `net_arch` gives the hidden sizes of the actor's and the critic's `ZoneNetwork`."""

    def _build_zones(self) -> tuple[int, int]:
        """Validate the spaces, register the buffers, and return a zone's feature count and output count."""
        raise NotImplementedError

    def _compute_features(self, observations: Tensor) -> Tensor:
        """Return (B, zones, features) for preprocessed, flattened `observations`."""
        raise NotImplementedError

    def _make_distribution(self, outputs: Tensor) -> Distribution:
        """Return the action distribution for the actor's `outputs` (B, zones, outputs)."""
        raise NotImplementedError

    def _build(self, lr_schedule: Schedule) -> None:
        if self.features_dim != math.prod(self.observation_space.shape or ()):
            extractor = self.features_extractor_class.__name__
            raise ValueError(f"`features_extractor_class` must keep the observation's layout, got {extractor}")
        net_arch = self.net_arch if isinstance(self.net_arch, dict) else {"pi": self.net_arch, "vf": self.net_arch}
        if not (net_arch.get("pi") and net_arch.get("vf")):
            raise ValueError(f"`net_arch` must give the actor and the critic a hidden layer, got {self.net_arch}")
        if self.use_sde:
            raise ValueError(f"`use_sde` must be False for {type(self).__name__}, got True")
        feature_count, output_count = self._build_zones()
        self.actor = ZoneNetwork([feature_count, *net_arch["pi"]], output_count, self.activation_fn, 0.01)
        self.critic = ZoneNetwork([feature_count, *net_arch["vf"]], 1, self.activation_fn, 1)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _extract_zone_features(self, obs: Any) -> Tensor:
        return self._compute_features(super(ActorCriticPolicy, self).extract_features(obs, self.features_extractor))

    def get_distribution(self, obs: Any) -> Distribution:
        return self._make_distribution(self.actor(self._extract_zone_features(obs)))

    def predict_values(self, obs: Any) -> Tensor:
        return self.critic(self._extract_zone_features(obs)).mean(1)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        features = self._extract_zone_features(obs)
        distribution = self._make_distribution(self.actor(features))
        actions = distribution.get_actions(deterministic=deterministic)
        return actions, self.critic(features).mean(1), distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        features = self._extract_zone_features(obs)
        distribution = self._make_distribution(self.actor(features))
        return self.critic(features).mean(1), distribution.log_prob(actions), distribution.entropy()

    def _make_spaces_error(self, expected: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__} requires the spaces of {expected}, got `observation_space` "
            f"{self.observation_space} and `action_space` {self.action_space}"
        )


class StewardPolicy(ZonePolicy):
    """A policy for NCA/Substrate-v0 and -v1 that is equivariant to shifts of the torus by whole zones.

    A zone reads the diversity metrics, and the maps shifted so that it is at their origin. It does not read the time,
    so the policy is independent of `horizon`. It outputs its logit and a mean action, for a `ZoneMixture`.
    """

    shift_indices: Tensor
    action_origins: Tensor
    action_scales: Tensor

    def _build_zones(self) -> tuple[int, int]:
        shape = self.observation_space.shape or ()
        entry_count = shape[0] - len(METRIC_NAMES) - 1 if len(shape) == 1 else 0
        # 2a² = 3b² has no solution in positive integers, so at most one layout matches.
        layouts = [(maps, zones) for maps in (2, 3) for zones in range(1, 33) if maps * zones**2 == entry_count]
        if not layouts or self.action_space.shape != (5,):
            raise self._make_spaces_error("a steward env with observation='figures'")
        map_count, zones = layouts[0]
        indices = torch.arange(shape[0] - entry_count, shape[0]).view(map_count, zones, zones)
        positions = list(itertools.product(range(zones), repeat=2))
        shifted = torch.stack([indices.roll((-row, -col), (1, 2)).flatten() for row, col in positions])
        metrics = torch.arange(len(METRIC_NAMES)).expand(zones**2, -1)
        self.register_buffer("shift_indices", torch.cat([metrics, shifted], 1), persistent=False)
        # The initial radius is in the middle of the range that does damage.
        origins = [[0, 0, (2 * row + 1) / zones - 1, (2 * col + 1) / zones - 1, 0.5] for row, col in positions]
        self.register_buffer("action_origins", torch.tensor(origins), persistent=False)
        self.register_buffer("action_scales", torch.tensor([1, 1, 1 / zones, 1 / zones, 1]), persistent=False)
        self.log_std = nn.Parameter(torch.full((5,), float(self.log_std_init)))
        return self.shift_indices.shape[1], 6

    def _compute_features(self, observations: Tensor) -> Tensor:
        return 2 * observations[:, self.shift_indices]

    def _make_distribution(self, outputs: Tensor) -> Distribution:
        means = self.action_origins + self.action_scales * outputs[..., 1:]
        std = self.action_scales * self.log_std.exp()
        return ZoneMixture().proba_distribution(_LOGIT_SCALE * outputs[..., 0], means, std)


class SurgeonPolicy(ZonePolicy):
    """A policy for NCA/Surgeon-v0 that compares the image with a reference, in rings around each zone's center.

    The reference is the mean of the first batch of observations that `forward` receives. In training, these are
    initial states, which show the intact organism. It is saved with the weights.
    """

    rings: Tensor
    reference: Tensor
    has_reference: Tensor

    def _build_zones(self) -> tuple[int, int]:
        shape = self.observation_space.shape or ()
        zone_count = int(self.action_space.n) - 1 if isinstance(self.action_space, spaces.Discrete) else 0
        zones = math.isqrt(zone_count)
        if not zones or zones**2 != zone_count or len(shape) != 3 or shape != (1, shape[2], shape[2]):
            raise self._make_spaces_error("a surgeon env")
        self.register_buffer("rings", _build_ring_masks(shape[2], zones), persistent=False)
        self.register_buffer("reference", torch.zeros(shape))
        self.register_buffer("has_reference", torch.tensor(False))
        self.zone_embeddings = nn.Parameter(0.3 * torch.randn(zone_count, _EMBEDDING_SIZE))
        return _IMAGE_PLANE_COUNT * len(_RING_RADII) + _EMBEDDING_SIZE, 2

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        if not self.has_reference:
            images = super(ActorCriticPolicy, self).extract_features(obs, self.features_extractor)
            self.reference.copy_(images.mean(0).view_as(self.reference))
            self.has_reference.fill_(True)
        return super().forward(obs, deterministic)

    def _compute_features(self, observations: Tensor) -> Tensor:
        is_background = (functional.max_pool2d(self.reference, 3, 1, 1) < 0.1).flatten()
        difference = observations - self.reference.flatten()
        outside = observations * is_background
        # The saturating plane makes a faint, new stray visible.
        planes = [outside, (8 * outside).clamp(max=1), (difference * ~is_background).relu(), (-difference).relu()]
        planes.append(self.reference.flatten().expand_as(outside))
        sums = (torch.stack(planes, 1) @ self.rings).unflatten(2, (len(self.zone_embeddings), -1))
        features = sums.transpose(1, 2).flatten(2).log1p() / 2
        return torch.cat([features, self.zone_embeddings.expand(features.shape[0], -1, -1)], 2)

    def _make_distribution(self, outputs: Tensor) -> Distribution:
        logits = _LOGIT_SCALE * torch.cat([outputs[..., 1].mean(1, keepdim=True), outputs[..., 0]], 1)
        return CategoricalDistribution(logits.shape[1]).proba_distribution(logits)


def _build_ring_masks(side: int, zones: int) -> Tensor:
    """Return (side², zones² × rings): 1 where a pixel lies in a ring around a zone's center."""
    offsets = (torch.arange(side)[:, None] + 0.5) * zones / side - (torch.arange(zones) + 0.5)
    distances = torch.hypot(offsets[:, None, :, None], offsets[None, :, None, :])
    ring_indices = torch.bucketize(distances, torch.tensor(_RING_RADII))
    return functional.one_hot(ring_indices, len(_RING_RADII) + 1)[..., :-1].reshape(side**2, -1).float()
