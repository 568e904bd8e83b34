"""`save` and `load` for SB3's own policies and features extractors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecNormalize

from nca_policies import BraiNCADQNPolicy, BraiNCAPolicy, BraiNCASACPolicy, load, save
from tests.policies.test_custom_code_in_files import perturb_weights

VECTOR = gym.spaces.Box(-1, 1, (3,))
CHANNELS_LAST = gym.spaces.Box(0, 255, (36, 40, 3), np.uint8)
CHANNELS_FIRST = gym.spaces.Box(0, 255, (3, 36, 40), np.uint8)
MIXED = gym.spaces.Dict(image=CHANNELS_LAST, vector=VECTOR)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 6}}
TISSUE_CNN = SMALL_CNN | {"region_size": 2, "features_extractor_class": NatureCNN}


class SpacesEnv(gym.Env):
    """An env that has only spaces, and is never stepped."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space


class CustomExtractor(FlattenExtractor):
    pass


def sample_batch(space):
    batch_space = gym.vector.utils.batch_space(space, 20)
    batch_space.seed(0)
    return batch_space.sample()


def make_model(algorithm, policy, observation_space, policy_kwargs):
    env = SpacesEnv(observation_space, gym.spaces.Discrete(3) if algorithm is DQN else gym.spaces.Box(-9, 9, (2,)))
    buffer_kwargs = {"n_steps": 64} if algorithm is PPO else {"buffer_size": 1}
    return algorithm(policy, env, policy_kwargs={"net_arch": [5]} | policy_kwargs, seed=0, **buffer_kwargs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


@pytest.mark.parametrize(
    ("algorithm", "policy", "space", "policy_kwargs"),
    [
        *[(algorithm, "MlpPolicy", VECTOR, {"activation_fn": torch.nn.ELU}) for algorithm in (DQN, SAC, TD3)],
        *[(algorithm, "CnnPolicy", CHANNELS_LAST, SMALL_CNN) for algorithm in (DQN, SAC, TD3)],
        *[(algorithm, "MultiInputPolicy", MIXED, {}) for algorithm in (DQN, SAC, TD3)],
        (SAC, "CnnPolicy", CHANNELS_LAST, SMALL_CNN | {"share_features_extractor": True, "n_critics": 3}),
        (PPO, "MlpPolicy", CHANNELS_LAST, SMALL_CNN | {"features_extractor_class": NatureCNN}),
        (PPO, "CnnPolicy", CHANNELS_LAST, {"features_extractor_class": FlattenExtractor}),
        (PPO, BraiNCAPolicy, CHANNELS_LAST, TISSUE_CNN),
        (SAC, BraiNCASACPolicy, CHANNELS_LAST, TISSUE_CNN),
        (DQN, BraiNCADQNPolicy, CHANNELS_LAST, TISSUE_CNN),
    ],
)
def test_save_round_trips_stock_policy(algorithm, policy, space, policy_kwargs, path):
    model = make_model(algorithm, policy, space, policy_kwargs)
    save(model, path)
    save(load(path), path)
    loaded = load(path)
    assert type(loaded) is type(model.policy)
    torch.testing.assert_close(loaded.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    observations = sample_batch(space)
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(loaded.predict(observations, deterministic=True)[0], expected)


@pytest.mark.parametrize(("algorithm", "env_id"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1"), (TD3, "Pendulum-v1")])
def test_save_keeps_statistics_of_off_policy_mlp(algorithm, env_id, path):
    env = VecNormalize(make_vec_env(env_id))
    env.obs_rms.mean += 3
    model = algorithm("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [8]}, seed=0)
    perturb_weights(model.policy)
    observations = np.random.default_rng(0).normal(3, 2, (50, *env.observation_space.shape)).astype(np.float32)
    expected = model.predict(env.normalize_obs(observations), deterministic=True)[0]
    assert not np.allclose(model.predict(observations, deterministic=True)[0], expected)
    save(model, path)
    np.testing.assert_allclose(load(path).predict(observations, deterministic=True)[0], expected, atol=1e-5)


def test_save_rejects_sac_with_gsde(path):
    with pytest.raises(ValueError, match="use_sde=True"):
        save(SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, use_sde=True), path)


def test_save_rejects_custom_extractor_class(path):
    with pytest.raises(ValueError, match="got CustomExtractor"):
        save(make_model(DQN, "MlpPolicy", VECTOR, {"features_extractor_class": CustomExtractor}), path)


def test_save_rejects_replaced_extractor(path):
    model = make_model(DQN, "MlpPolicy", VECTOR, {})
    model.q_net.features_extractor = CustomExtractor(VECTOR)
    with pytest.raises(ValueError, match="replaced by a CustomExtractor"):
        save(model, path)
