"""Policies for the grid envs under stock PPO, and the rules that `save` makes of them."""

import copy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from nca_envs import BatchVecEnv, BlueprintVecEnv, CellVecEnv
from nca_envs.vector.blueprint import encode_positions
from nca_policies import GridPolicy, GrowingRule, load, save
from nca_policies.soap import Soap

ID = "NCA/Regenerate-v0"
SMALL = {"target_size": 6, "grid_size": 8}
TINY = {"target": np.ones((2, 2, 4)), "target_size": 3, "grid_size": 3, "channels": 4, "max_episode_steps": 8}
ONE_ROLLOUT = {"n_steps": 8, "batch_size": 32, "n_epochs": 1, "seed": 0}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


@pytest.mark.parametrize(
    ("env_id", "kwargs", "active"),
    [(ID, SMALL, None), (ID, SMALL | {"morphogen": True}, 4), ("NCA/Pattern-v0", {}, 5)],
)
def test_cell_policy_saves_as_equivalent_rule(env_id, kwargs, active, path):
    cells = CellVecEnv(env_id, active_channels=active, **kwargs)
    activation = torch.nn.ReLU if active else torch.nn.Tanh
    model = PPO("MlpPolicy", cells, policy_kwargs={"activation_fn": activation}, **ONE_ROLLOUT).learn(1)
    torch.nn.init.normal_(model.policy.action_net.weight)
    save(model, path)
    rule, patches = load(path), cells.reset()
    by_cell, update = model.predict(patches, deterministic=True)[0], rule.predict(cells.grids[0])[0]
    np.testing.assert_allclose(update[:active].reshape(-1, len(by_cell)).T, by_cell, atol=1e-5)
    assert update.shape == rule.record.make_env().action_space.shape
    assert not update[active or 16 :].any()
    assert np.isfinite(evaluate_policy(rule, gym.make(env_id, **kwargs), 1, warn=False)[0])
    assert rule.record.trained_on == (["disc"] if env_id == ID else None)
    with pytest.raises(ValueError, match="env='NCA"):
        save(model.policy, path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_documented_cell_example_uses_under_two_gigabytes():
    code = """
from stable_baselines3 import PPO
from nca_envs import CellVecEnv
model = PPO("MlpPolicy", CellVecEnv("NCA/Regenerate-v0", n_grids=1), n_steps=64, batch_size=1024, gamma=0.5)
assert all(weights.isfinite().all() for weights in model.learn(1).policy.parameters())
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 2e6


def test_cell_policy_learns_to_grow_on_tiny_grid(path):
    model = PPO("MlpPolicy", CellVecEnv("NCA/Grow-v0", 16, **TINY), n_steps=64, batch_size=1024, gamma=0.5, seed=0)
    save(model.learn(50_000), path)
    assert evaluate_policy(load(path), BatchVecEnv("NCA/Grow-v0", 16, **TINY), 16)[0] > 0.7


def test_encode_positions_matches_hand_computed_values():
    actual = encode_positions((4, 4), [4])
    np.testing.assert_allclose(actual[:, 3, 0], [0, 0.5, -0.5, 0], atol=1e-7)


def test_blueprint_env_uses_mean_baseline_and_applies_mean_action():
    ones = {"target": np.ones((3, 3, 4)), "target_size": 3, "grid_size": 3, "fire_rate": 1}
    env = BlueprintVecEnv(ID, 1, slots=18, tries=2, periods=(), **ones)
    patches = env.reset()
    assert np.array_equal(patches[:9], patches[9:])
    assert len(np.unique(patches, axis=0)) == 9
    tries = np.float32([[-0.3, 0.4, 0, 0], [0.1, 0, 0, 0]]).repeat(9, 0)
    np.testing.assert_allclose(env.step(tries)[1], np.repeat([-0.2, 0.2], 9), atol=1e-6)
    np.testing.assert_allclose(env.batch.episodes.grids[0, :4].mean((1, 2)), [0.9, 1.2, 1, 1], atol=1e-6)
    env.coaching = 1
    env.step(tries)
    np.testing.assert_allclose(env.batch.episodes.grids[0, :4], 1, atol=1e-6)


@pytest.mark.parametrize("rule", ["growing", "brainca"])
@pytest.mark.parametrize(("env_id", "kwargs"), [(ID, SMALL | {"morphogen": True}), ("NCA/Pattern-v0", {})])
def test_grid_policy_replays_log_probs_and_round_trips(rule, env_id, kwargs, path):
    model = PPO(GridPolicy, BatchVecEnv(env_id, 4, **kwargs), policy_kwargs={"rule": rule}, **ONE_ROLLOUT).learn(1)
    grids = torch.from_numpy(model.env.reset())
    actions, values, stored = model.policy(grids)
    replayed = model.policy.evaluate_actions(grids, actions.flatten(1))
    assert torch.equal(replayed[0], values)
    assert torch.equal(replayed[1], stored)
    assert model.policy.log_std.shape == (16,)
    noise = model.policy.get_distribution(grids)
    reference = torch.distributions.Normal(noise.mode(), model.policy.log_std.exp()[:, None, None])
    torch.testing.assert_close(stored, (reference.log_prob(actions) * noise.where).sum((1, 2, 3)), rtol=1e-4, atol=0.01)
    torch.testing.assert_close(replayed[2], (reference.entropy() * noise.where).sum((1, 2, 3)))
    model.save(path.with_suffix(".zip")), save(model, path)
    expected = model.predict(grids.numpy(), deterministic=True)[0]
    for agent in (PPO.load(path.with_suffix(".zip")), load(path)):
        np.testing.assert_allclose(
            agent.predict(grids.numpy(), deterministic=True)[0] * noise.where.numpy(), expected, atol=1e-6
        )


def test_grid_policy_copies_initial_rule_and_fits_any_grid(path):
    rule = load("regenerate-bptt")
    before = rule.out.weight.clone()
    model = PPO(
        GridPolicy, gym.make(ID, damage="edge"), policy_kwargs={"rule": rule}, **ONE_ROLLOUT | {"batch_size": 8}
    )
    assert evaluate_policy(model, gym.make(ID), 4, warn=False)[0] > 0.05
    save(model.learn(1), path)
    assert torch.equal(rule.out.weight, before)
    assert load(path).record.trained_on == ["disc", "edge"]
    PPO(GridPolicy, gym.make(ID, **SMALL)).set_parameters(model.get_parameters())


def measure_update_kl(model):
    """Run one update and return its KL from torch's formula, over the whole rollout."""
    before = copy.deepcopy(model.policy.state_dict())
    model.learn(1, reset_num_timesteps=False)
    after = copy.deepcopy(model.policy.state_dict())
    grids = torch.from_numpy(model.rollout_buffer.observations).reshape(-1, *model.observation_space.shape)
    normals = []
    for weights in (before, after):
        model.policy.load_state_dict(weights)
        noise = model.policy.get_distribution(grids)
        normals.append(
            torch.distributions.Normal(noise.mode().double(), weights["log_std"].double().exp()[:, None, None])
        )
    return (torch.distributions.kl_divergence(*normals) * noise.where).sum().item() / len(grids)


@pytest.mark.parametrize(
    ("algorithm", "settings", "kwargs", "min_kl", "max_kl"),
    [
        (PPO, {"n_steps": 64, "batch_size": 32, "n_epochs": 3}, {}, 0.01, 0.03),
        (PPO, {"n_steps": 32, "batch_size": 32, "n_epochs": 2}, {"max_kl": 1, "optimizer_class": Soap}, 0.5, 1.01),
        (A2C, {}, {}, 0.01, 0.0201),
        (PPO, {"n_steps": 32, "batch_size": 32, "n_epochs": 1}, {"max_kl": np.inf}, 10, np.inf),
    ],
)
def test_warm_start_update_reaches_trust_region_bound(algorithm, settings, kwargs, min_kl, max_kl):
    model = algorithm(GridPolicy, ID, policy_kwargs={"rule": load("regenerate-bptt"), **kwargs}, seed=0, **settings)
    for _ in range(2):
        assert min_kl < measure_update_kl(model) < max_kl


def test_unreached_trust_region_is_noop():
    def train_weights(max_kl):
        env = BatchVecEnv("NCA/Grow-v0", 4, **TINY)
        settings = ONE_ROLLOUT | {"n_epochs": 4}
        return PPO(GridPolicy, env, policy_kwargs={"max_kl": max_kl}, **settings).learn(64).policy.state_dict()

    torch.testing.assert_close(train_weights(1e9), train_weights(np.inf), atol=1e-5, rtol=0)


def test_grid_policy_stays_finite_when_ppo_ratio_overflows():
    model = PPO(GridPolicy, BatchVecEnv(ID, 4), **ONE_ROLLOUT).learn(1)
    model.rollout_buffer.log_probs[::2] -= 1e7
    model.train()
    assert not np.isfinite(model.logger.name_to_value["train/approx_kl"])
    assert all(weights.isfinite().all() for weights in model.policy.parameters())


def test_grid_policy_learns_to_grow_on_a_tiny_grid():
    settings = {"n_steps": 32, "batch_size": 128, "n_epochs": 2, "gamma": 0.5, "learning_rate": 1e-3, "seed": 0}
    env = BatchVecEnv("NCA/Grow-v0", 16, **TINY)
    model = PPO(GridPolicy, env, policy_kwargs={"log_std_init": -2, "optimizer_class": Soap}, **settings)
    assert evaluate_policy(model, env, 16)[0] == 0
    assert evaluate_policy(model.learn(16_000), env, 16)[0] > 0.3


@pytest.mark.parametrize(
    ("env_id", "kwargs", "cause"),
    [
        ("NCA/Substrate-v0", {}, "BraiNCAPolicy or MlpPolicy"),
        (ID, {"rule": GrowingRule(8)}, "8 channels"),
        (ID, {"rule": "x"}, "growing"),
        (ID, {"max_kl": 0}, "max_kl"),
    ],
)
def test_grid_policy_invalid_argument_is_named_in_error(env_id, kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        PPO(GridPolicy, env_id, policy_kwargs=kwargs)


def test_grid_policy_rejects_extractor_except_from_stored_zip():
    kwargs = {"features_extractor_class": BaseFeaturesExtractor, "features_extractor_kwargs": {"features_dim": 1}}
    with pytest.raises(ValueError, match="takes no features extractor"):
        PPO(GridPolicy, gym.make("NCA/Grow-v0", **TINY), policy_kwargs=kwargs).learn(1)
    old = PPO.load(Path(__file__).parents[1] / "fixtures/grid-policy-0.1-extractor.zip")
    update = old.predict(np.ones((4, 3, 3), np.float32), deterministic=True)[0]
    assert update[:, 1, 1].tolist() == [0.25, 0.5, -0.25, -0.5]
