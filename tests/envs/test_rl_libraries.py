"""The envs under TorchRL, Minari and SuperSuit."""

import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import supersuit

from nca_envs import ENV_IDS, CellVecEnv, parallel_env
from tests.envs.small_envs import get_small_kwargs, play_idle_episode


@pytest.fixture(scope="module")
def torchrl_rollouts(tmp_path_factory):
    path = tmp_path_factory.mktemp("torchrl") / "rollouts.npz"
    command = [sys.executable, "-m", "tests.envs.torchrl_rollouts", path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "env_index"), [("single", 0), ("vector", 0), ("vector", 1)])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_torchrl_rollout_matches_gymnasium(torchrl_rollouts, env_id, form, env_index):
    arrays = [torchrl_rollouts[f"{env_id} {form} {key}"] for key in ("actions", "observations", "rewards")]
    actions, observations, rewards = arrays if form == "single" else (array[env_index] for array in arrays)
    env = gym.make(env_id, **get_small_kwargs(env_id))
    env.reset(seed=3 + env_index)
    steps = [env.step(action) for action in actions]
    np.testing.assert_array_equal(observations, [step[0] for step in steps])
    np.testing.assert_allclose(rewards, [step[1] for step in steps], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:minari")  # It warns of each optional metadata field that is unset.
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_minari_dataset_stores_every_info(env_id, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env_kwargs = get_small_kwargs(env_id)
    if env_id == "NCA/Pattern-v0":
        env_kwargs["target"] = env_kwargs["target"].tolist()  # Minari stores the spec as JSON.
    env = minari.DataCollector(gym.make(env_id, **env_kwargs), record_infos=True)
    infos = play_idle_episode(env)
    (episode,) = env.create_dataset("nca/test-v0").iterate_episodes()
    env.close()
    expected = {key: [info[key] for info in infos] for key in infos[0]}
    assert {key: values.tolist() for key, values in episode.infos.items()} == expected


def test_supersuit_vector_env_matches_cell_vec_env():
    env_id = "NCA/Regenerate-v0"
    env = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env(env_id, **get_small_kwargs(env_id)))
    reference = CellVecEnv(env_id, **get_small_kwargs(env_id))
    reference.seed(3)
    np.testing.assert_array_equal(env.reset(seed=3)[0], reference.reset())
    rng = np.random.default_rng(0)
    for _ in range(12):  # More than two episodes.
        actions = rng.normal(0, 0.1, (reference.num_envs, *reference.action_space.shape)).astype(np.float32)
        observations, rewards, terminated, truncated, _ = env.step(actions)
        expected_observations, expected_rewards, expected_dones, _ = reference.step(actions)
        np.testing.assert_array_equal(observations, expected_observations)
        np.testing.assert_allclose(rewards, expected_rewards, rtol=1e-6)
        np.testing.assert_array_equal(terminated | truncated, expected_dones)
