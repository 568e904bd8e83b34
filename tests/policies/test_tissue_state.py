"""What loading, saving and inspecting a BraiNCA policy may change, and DQN's values under lesions."""

import copy
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from nca_policies import BraiNCADQNPolicy, BraiNCAPolicy, BraiNCASACPolicy, BraiNCATD3Policy, lesions
from nca_policies.brainca.wounds import DAMAGE_KEY, OBSERVATION_KEY
from nca_policies.mid_flight import to_damageable_policy
from tests.policies.toys import Leaky, Learned, make_lander_policy

BOX = spaces.Box(-1, 1, (2,))
OBSERVATIONS = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


class BatchNormExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.norm = torch.nn.BatchNorm1d(8)

    def forward(self, observations):
        return self.norm(observations)


class BatchNormCell(Leaky):
    def __init__(self, inputs, channels):
        super().__init__(inputs, channels)
        self.norm = torch.nn.BatchNorm1d(inputs)

    def forward(self, inputs, state):
        return super().forward(self.norm(inputs), state)


class ConstantCostEnv(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), -1.0, False, False, {}


@pytest.mark.slow
def test_dqn_with_dead_region_learns_discounted_return():
    policy_kwargs = {"region_size": 1, "inner_steps": 1, "lesion": [0]}
    kwargs = {"learning_starts": 8, "batch_size": 8, "buffer_size": 500, "train_freq": 1, "target_update_interval": 10}
    model = DQN(BraiNCADQNPolicy, ConstantCostEnv(), 3e-3, gamma=0.8, policy_kwargs=policy_kwargs, seed=0, **kwargs)
    value = model.learn(300).policy.cpu().q_net(torch.ones(1, 1))[0, 1].item()
    assert value == pytest.approx(-1 / (1 - 0.8), abs=0.5)


def test_dqn_max_value_under_mid_flight_damage_excludes_dead_region():
    policy = make_lander_policy(BraiNCADQNPolicy)
    with torch.no_grad():
        policy.controller.act.second.bias -= 5000
    # No damage, the four cells of region 0, and all cells.
    damage = torch.tensor([[0, 0, 0], [0.25, 0.25, 0.25], [0, 0, 1]])
    values = policy.q_net({OBSERVATION_KEY: torch.tensor(OBSERVATIONS), DAMAGE_KEY: damage})
    assert (values[:2] < -1e4).all()
    assert values[1, 0] < values[1, 1:].min()
    assert not values[2].any()


@pytest.mark.parametrize("method", ["attention", "cell_logits"])
@pytest.mark.parametrize("policy_class", [BraiNCAPolicy, BraiNCASACPolicy])
def test_inspection_keeps_batch_norm_statistics_and_modes(policy_class, method):
    policy = make_lander_policy(policy_class, BOX, features_extractor_class=BatchNormExtractor, cell=BatchNormCell)
    state_dict = copy.deepcopy(policy.state_dict())
    modes = [module.training for module in policy.modules()]
    getattr(policy, method)(OBSERVATIONS)
    torch.testing.assert_close(policy.state_dict(), state_dict, rtol=0, atol=0)
    assert [module.training for module in policy.modules()] == modes


def test_predict_of_shallow_copy_keeps_batch_norm_statistics():
    policy = make_lander_policy(features_extractor_class=BatchNormExtractor).eval()
    shallow_copy = to_damageable_policy(policy)
    policy.set_training_mode(True)
    shallow_copy.predict({OBSERVATION_KEY: OBSERVATIONS, DAMAGE_KEY: np.zeros((3, 3), np.float32)})
    assert not policy.features_extractor.norm.running_mean.any()


def test_rebuilt_keeps_buffers_of_custom_cell():
    policy = make_lander_policy(cell=BatchNormCell)
    policy(torch.tensor(OBSERVATIONS))
    assert torch.equal(policy.rebuilt().cell_logits(OBSERVATIONS), policy.cell_logits(OBSERVATIONS))


@pytest.mark.parametrize("policy_class", [BraiNCASACPolicy, BraiNCATD3Policy, BraiNCADQNPolicy])
def test_actor_save_round_trips(policy_class, tmp_path):
    action_space = spaces.Discrete(4) if policy_class is BraiNCADQNPolicy else spaces.Box(-3, 3, (2,))
    policy = make_lander_policy(policy_class, action_space, long_range="random", features_extractor_class=Learned)
    policy = lesions.edges(policy.rebuilt(lesion=[1]), 0.3, np.random.default_rng(0))
    policy.acting_network.save(tmp_path / "actor.pt")
    actor = type(policy.acting_network).load(tmp_path / "actor.pt", "cpu")
    observations = torch.tensor(OBSERVATIONS)
    assert torch.equal(actor.compute_votes(observations)[0], policy.acting_network.compute_votes(observations)[0])
    np.testing.assert_array_equal(
        actor.predict(OBSERVATIONS, deterministic=True)[0], policy.predict(OBSERVATIONS, deterministic=True)[0]
    )


@pytest.mark.parametrize("transform", [lambda state_dict: state_dict, copy.deepcopy, dict])
def test_load_state_dict_from_memory_copies_in_place(transform):
    source = make_lander_policy().rebuilt(region_size=3, lesion=[1])
    policy = BraiNCAPolicy(source.observation_space, source.action_space, lambda _: 1e-3, region_size=2)
    weight, optimizer = policy.controller.observe.weight, policy.optimizer
    policy.load_state_dict(transform(source.state_dict()))
    assert torch.equal(weight, source.controller.observe.weight)
    assert policy.optimizer is optimizer
    assert policy.tissue.cells == 16


def test_load_state_dict_from_memory_with_other_defaults_raises():
    with pytest.raises(RuntimeError, match=r"critic\.scale"):
        make_lander_policy().load_state_dict(make_lander_policy(defaults="sb3").state_dict())


def test_zip_of_replaced_policy_restores_its_defaults(tmp_path):
    model = PPO(BraiNCAPolicy, "CartPole-v1", policy_kwargs={"region_size": 1}, device="cpu")
    model.policy = BraiNCAPolicy(model.observation_space, model.action_space, region_size=1, defaults="sb3")
    model.save(tmp_path / "model.zip")
    loaded = PPO.load(tmp_path / "model.zip", device="cpu")
    torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict())


def test_version_2_state_dict_restores_rebuilt_settings():
    source = make_lander_policy(region_size=3, lesion=[1])
    state_dict = source.state_dict()
    state_dict._metadata[""] = {"version": 2}
    settings = {name: value for name, value in source.settings.items() if name != "cell"}
    state_dict["rebuilt_settings"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    policy = make_lander_policy()
    policy.load_state_dict(state_dict)
    assert torch.equal(policy.cell_logits(OBSERVATIONS), source.cell_logits(OBSERVATIONS))
