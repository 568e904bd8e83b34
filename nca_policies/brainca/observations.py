"""Conversion of SB3 observations to a tissue's inputs."""

from typing import Any, NamedTuple

from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from .clock import hash_observation
from .tissue import Tissue
from .wounds import compute_alive_mask, remove_damage_entry, split_damage


class Percept(NamedTuple):
    """A tissue's inputs for one env step."""

    features: Tensor  # (B, O)
    alive: Tensor | None = None  # (B, N), under `MidFlightDamage`.
    seed: Tensor | None = None  # (B,), for an `AsyncUpdateMask`.


def get_default_extractor(space: spaces.Space) -> type[BaseFeaturesExtractor]:
    """Return SB3's default features extractor class for `space`."""
    return CombinedExtractor if isinstance(remove_damage_entry(space), spaces.Dict) else FlattenExtractor


class ObservationReader(BaseModel):
    """An SB3 model whose features omit the damage entry, and index a Discrete observation from its `start`."""

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        space = remove_damage_entry(self.observation_space)
        return self.features_extractor_class(space, **self.features_extractor_kwargs)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        space = remove_damage_entry(self.observation_space)
        env_obs = _subtract_discrete_start(split_damage(obs)[0], space)
        return features_extractor(preprocess_obs(env_obs, space, self.normalize_images))

    def read(self, obs: PyTorchObs, extractor: BaseFeaturesExtractor, tissue: Tissue) -> Percept:
        """Return the features of `obs`, with the alive mask and the update seed for `tissue`."""
        features = ObservationReader.extract_features(self, obs, extractor)
        env_obs, damage = split_damage(obs)
        alive = None if damage is None else compute_alive_mask(damage.to(features), tissue.coordinates)
        if tissue.clock is None:
            return Percept(features, alive)
        # Hash the observation as the policy received it in training. Features change as their extractor learns.
        training_obs = features if getattr(extractor, "replaces_vec_normalize", False) else env_obs
        return Percept(features, alive, hash_observation(training_obs))


def _subtract_discrete_start(obs: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _subtract_discrete_start(part, space[key]) for key, part in obs.items()}
    if isinstance(space, spaces.Discrete):
        # RecurrentPPO pads with zeros, which can lie outside a space with a nonzero `start`.
        return (obs.long() - int(space.start)).clamp(0, int(space.n) - 1)
    return obs
