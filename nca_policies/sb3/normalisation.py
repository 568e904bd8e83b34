"""VecNormalize's observation normalization, as a features extractor of the policy that was trained with it."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Statistics:
    """An observation becomes `(observation - mean) / deviation`, clipped to ±`clip`."""

    mean: np.ndarray
    deviation: np.ndarray
    clip: float

    @classmethod
    def of(cls, env: VecNormalize) -> Self:
        """Return a copy of the env's current statistics."""
        moments = env.obs_rms
        if not isinstance(moments, RunningMeanStd):
            raise ValueError("storing VecNormalize's statistics requires Box observations, got a Dict")
        return cls(moments.mean.copy(), np.sqrt(moments.var + env.epsilon), float(env.clip_obs))

    def equals(self, other: "Statistics") -> bool:
        return all(map(np.array_equal, vars(self).values(), vars(other).values()))


class NormalisingExtractor(BaseFeaturesExtractor):
    """Normalizes observations with fixed statistics, and flattens them."""

    replaces_vec_normalize = True

    def __init__(self, observation_space: spaces.Space, statistics: Statistics) -> None:
        super().__init__(observation_space, statistics.mean.size)
        if statistics.mean.shape != observation_space.shape:
            raise ValueError(
                f"VecNormalize's statistics must have the policy's observation shape {observation_space.shape}, "
                f"got {statistics.mean.shape}"
            )
        self.statistics = statistics
        # float64 matches VecNormalize. It stays on the CPU because not every device supports it.
        self._mean = torch.tensor(statistics.mean, dtype=torch.float64)
        self._deviation = torch.tensor(statistics.deviation, dtype=torch.float64)

    def forward(self, observations: Tensor) -> Tensor:
        normalized = (observations.cpu() - self._mean) / self._deviation
        return normalized.clip(-self.statistics.clip, self.statistics.clip).flatten(1).to(observations)


def get_statistics(policy: object) -> Statistics | None:
    """Return the statistics that a policy applies internally, if any."""
    if isinstance(policy, BasePolicy) and policy.features_extractor_class is NormalisingExtractor:
        return policy.features_extractor_kwargs["statistics"]
    return None


def warn_if_normalization_unknown(policy: BasePolicy) -> None:
    """Warn if `policy` may expect observations that a VecNormalize outside it has normalized.

    An SB3 policy has no reference to its model or env. One with a `record` takes raw observations: `load` and `train`
    set it, and so does `as_agent` once it has inspected a model or a vector env.
    """
    if hasattr(policy, "record") or get_statistics(policy) is not None:
        return
    if _can_be_normalized(policy.observation_space):
        warnings.warn(
            f"a {type(policy).__name__} without its model is written as it is, with no VecNormalize statistics. If it "
            "was trained with them, pass the model, or use save(policy, path, env=model.get_env())",
            stacklevel=4,
        )


def _can_be_normalized(space: spaces.Space) -> bool:
    """Return whether `space` can be VecNormalize's output, which is a Box and never an image space."""
    if isinstance(space, spaces.Dict):
        return any(map(_can_be_normalized, space.values()))
    return isinstance(space, spaces.Box) and not is_image_space(space)


def add_normalization[PolicyT: BasePolicy](policy: PolicyT, statistics: Statistics) -> PolicyT:
    """Return a policy with the weights of `policy` that applies `statistics` to raw observations."""
    existing = get_statistics(policy)
    if existing is not None:
        if not existing.equals(statistics):
            raise ValueError("this agent already normalises its observations, so `env` must have no VecNormalize")
        return policy
    if policy.features_extractor_class is not FlattenExtractor:
        raise ValueError("VecNormalize's statistics cannot be stored in a policy with its own features extractor")
    if not isinstance(policy, ActorCriticPolicy):
        return _rebuild_with_statistics(policy, statistics)
    if type(policy.features_extractor) is not FlattenExtractor:
        raise ValueError("VecNormalize's statistics require FlattenExtractor, but the features extractor was replaced")

    converted = copy.copy(policy)
    converted._modules = dict(policy._modules)
    extractor = NormalisingExtractor(policy.observation_space, statistics)
    converted.features_extractor = converted.pi_features_extractor = converted.vf_features_extractor = extractor
    # `rebuilt` and SB3's own `policy.save` reconstruct the extractor from these two attributes.
    converted.features_extractor_class = NormalisingExtractor
    converted.features_extractor_kwargs = {"statistics": statistics}
    return converted


def _rebuild_with_statistics[PolicyT: BasePolicy](policy: PolicyT, statistics: Statistics) -> PolicyT:
    """Reconstruct an off-policy algorithm's policy, which has a features extractor in each of its networks."""
    extractor: dict[str, Any] = {
        "features_extractor_class": NormalisingExtractor,
        "features_extractor_kwargs": {"statistics": statistics},
    }
    with torch.random.fork_rng(devices=[]):
        converted = type(policy)(**policy._get_constructor_parameters() | extractor).to(policy.device)
    converted.load_state_dict(policy.state_dict())
    return converted
