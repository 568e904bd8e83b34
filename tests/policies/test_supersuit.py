"""Saving a model that was trained on SuperSuit's vector env of cells."""

from contextlib import closing

import gymnasium as gym
import pytest
import supersuit
from stable_baselines3 import PPO

from nca_envs import parallel_env
from nca_policies import load, save

ENV_ID = "NCA/Regenerate-v0"
ENV_KWARGS = {"target_size": 4, "grid_size": 5, "channels": 4}


def make_supersuit_env(worker_count):
    cells = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env(ENV_ID, **ENV_KWARGS))
    return closing(supersuit.concat_vec_envs_v1(cells, 2, num_cpus=worker_count, base_class="stable_baselines3"))


def test_save_records_env_of_in_process_supersuit(tmp_path):
    path = tmp_path / "agent.safetensors"
    with make_supersuit_env(worker_count=0) as env:
        save(PPO("MlpPolicy", env, n_steps=2, batch_size=100, n_epochs=1, device="cpu").learn(100), path)
    rule = load(path)
    observation, _ = rule.record.make_env().reset(seed=0)
    assert rule.predict(observation)[0].shape == (4, 5, 5)


@pytest.mark.slow
def test_save_requires_env_for_supersuit_workers(tmp_path):
    path = tmp_path / "agent.safetensors"
    with make_supersuit_env(worker_count=2) as env:
        model = PPO("MlpPolicy", env, n_steps=2, batch_size=100, device="cpu")
        with pytest.raises(ValueError, match="env='NCA"):
            save(model, path)
        save(model, path, env=gym.make(ENV_ID, **ENV_KWARGS))
    assert load(path).record.make_env().action_space.shape == (4, 5, 5)
