"""The `torus` and `state_noise` options of a physics: in rollouts, in envs and in stored agents."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from nca_envs import CellVecEnv, GrowingPhysics
from nca_policies import GrowingRule, load
from nca_training import train
from tests.policies.triton_cases import CASES, compare


@pytest.mark.parametrize("case", CASES)
def test_rollout_on_cpu_matches_oracle(case):
    assert compare("cpu", **CASES[case])["difference"] < 2e-5


def test_alive_mask_wraps_only_on_torus():
    def find_alive_in_last_row(torus):
        env = gym.make("NCA/Grow-v0", seed_cell=(0, 5), fire_rate=1, torus=torus)
        env.reset(seed=0)
        grid = env.step(np.full(env.action_space.shape, 0.5, np.float32))[0]
        return np.flatnonzero(grid[3, -1]).tolist()

    assert find_alive_in_last_row(torus=True) == [4, 5, 6]
    assert find_alive_in_last_row(torus=False) == []


def test_cell_patch_wraps_on_torus():
    cells = CellVecEnv("NCA/Regenerate-v0", 1, torus=True, target_size=8, grid_size=8)
    patches = cells.reset()
    grid = cells.batch.episodes.grids[0]
    wrapped = np.pad(grid, ((0, 0), (1, 1), (1, 1)), "wrap")
    assert wrapped[:, 0].any() or wrapped[:, :, 0].any()
    expected = np.lib.stride_tricks.sliding_window_view(wrapped, (3, 3), (1, 2)).transpose(1, 2, 3, 4, 0)
    np.testing.assert_array_equal(patches, expected.reshape(patches.shape))


def test_env_state_noise_is_scaled_seeded_and_masked():
    def compute_noise(seed):
        env = gym.make("NCA/Regenerate-v0", state_noise=0.01)
        before, _ = env.reset(seed=seed)
        after = env.step(np.zeros(env.action_space.shape, np.float32))[0]
        return (after - before)[:, before[3] > 0.5], after[:, ~before.any(0)]

    living, empty = compute_noise(0)
    assert living.std() == pytest.approx(0.01, rel=0.1)
    assert not empty.any()
    np.testing.assert_array_equal(living, compute_noise(0)[0])
    assert not np.array_equal(living, compute_noise(1)[0])


def test_trained_rule_stores_torus(tmp_path):
    train("grow", torus=True, target_size=6, rollout=(2, 3), updates=2, out=tmp_path / "run", progress=False)
    rule = load(tmp_path / "run")
    assert rule.torus
    assert rule.record.make_env().unwrapped.task.physics.torus
    with pytest.raises(ValueError, match="set the rule's `torus`"):
        GrowingRule().rollout(torch.zeros(1, 16, 4, 4), 1, physics=GrowingPhysics(torus=True))
