"""The cells on which `GridPolicy` acts, and the size of its updates, under its default arguments."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO

from nca_envs import BatchVecEnv
from nca_policies import GridPolicy

ONE_STEP = {"n_steps": 4, "batch_size": 8, "n_epochs": 1, "learning_rate": 1e-3, "seed": 0}
SMALL = {"target_size": 6, "grid_size": 8}


@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("NCA/Maze-v0", {}),
        ("NCA/Texture-v0", {"grid_size": 8}),
        ("NCA/Grow-v0", SMALL | {"physics": "always-alive"}),
    ],
)
def test_grid_policy_without_alive_mask_acts_on_empty_cells(env_id, env_kwargs, tmp_path):
    env = gym.make(env_id, **env_kwargs)
    model = PPO(GridPolicy, env, **ONE_STEP | {"batch_size": 4})
    torch.nn.init.constant_(model.policy.rule.out.bias, 0.5)
    model.save(tmp_path / "model.zip")
    observation = np.zeros(env.observation_space.shape, np.float32)
    for agent in (model, PPO.load(tmp_path / "model.zip")):
        np.testing.assert_array_equal(agent.predict(observation, deterministic=True)[0], 0.5)


def test_grid_policy_with_alive_mask_acts_only_on_seed_patch():
    env = BatchVecEnv("NCA/Morph-v0", 2, **SMALL)
    actions, _ = PPO(GridPolicy, env, **ONE_STEP).predict(env.reset())
    assert actions.any(1).sum((1, 2)).tolist() == [9, 9]


@pytest.mark.parametrize("env_id", ["NCA/Morph-v0", "NCA/Regenerate-v0", "NCA/Regenerate3D-v0"])
def test_grid_policy_first_update_from_new_rule_reaches_default_max_kl(env_id):
    model = PPO(GridPolicy, BatchVecEnv(env_id, 2), **ONE_STEP)
    initial_std = model.policy.log_std.detach().double().exp()
    model.learn(1)
    observations = torch.from_numpy(model.rollout_buffer.observations).reshape(8, *model.observation_space.shape)
    noise = model.policy.get_distribution(observations)
    before = torch.distributions.Normal(0, initial_std)  # A new rule's update is zero.
    after = torch.distributions.Normal(noise.means.double(), noise.log_std.double().exp())
    assert 0.5 < torch.distributions.kl_divergence(before, after).sum().item() / 8 < 1.001
