import numpy as np
import pytest

from nca_envs import BlueprintVecEnv
from nca_envs.vector.blueprint import compute_nested_periods, encode_positions

ID = "NCA/Regenerate-v0"


def make_solid_env(size, **kwargs):
    """Return an env of one grid that starts at its blueprint, in which every cell fires."""
    env_kwargs = {"target": np.ones((size, size, 4)), "target_size": size, "grid_size": size, "fire_rate": 1}
    env = BlueprintVecEnv(ID, 1, tries=2, periods=(), damage=None, max_episode_steps=1000, **env_kwargs | kwargs)
    env.seed(0)
    env.reset()
    return env


@pytest.mark.parametrize(("size", "expected"), [(5, (16, 8, 4)), (24, (32, 8, 4)), (40, (48, 12, 4))])
def test_nested_periods_match_hand_computed_values(size, expected):
    assert compute_nested_periods(size) == expected


@pytest.mark.parametrize("size", range(4, 54, 7))
def test_nested_codes_of_different_positions_are_distant(size):
    codes = encode_positions([size + size // 6], compute_nested_periods(size)).T
    distances = np.linalg.norm(codes[:, None] - codes, axis=2)
    assert distances[~np.eye(len(codes), dtype=bool)].min() > 0.55


@pytest.mark.parametrize(
    ("kwargs", "expected_channels"), [({}, 16), ({"channels": 12}, 12), ({"morphogen": True}, 4), ({"periods": [8]}, 8)]
)
def test_blueprint_env_uses_nested_periods_only_as_a_default_that_fits(kwargs, expected_channels):
    env = BlueprintVecEnv(ID, 1, tries=None, nested_periods=True, **kwargs)
    assert env.action_space.shape == (expected_channels,)
    assert env.num_envs == 512 * (expected_channels + 1)


@pytest.mark.parametrize(
    ("update", "expected"), [([0.3, 0, -0.4, 0], [1.06, 1, 0.92, 1]), ([0.05, 0, 0, 0], [1.05, 1, 1, 1])]
)
def test_max_distance_limits_the_new_state(update, expected):
    env = make_solid_env(3, slots=18)
    env.max_distance = 0.1
    env.step(np.tile(np.float32(update), (18, 1)))
    np.testing.assert_allclose(env.batch.episodes.grids[0, :4, 1, 1], expected, atol=1e-6)


def test_update_noise_changes_states_but_not_rewards():
    env = make_solid_env(16, slots=512)
    env.update_noise = 0.05
    rewards = env.step(np.zeros((512, 4), np.float32))[1]
    assert env.batch.episodes.grids[0, :4].std() == pytest.approx(0.05, rel=0.1)
    assert not rewards.any()


def test_stray_probability_raises_only_alpha():
    env = make_solid_env(16, slots=512, stray_probability=0.25)
    env.step(np.zeros((512, 4), np.float32))
    grid = env.batch.episodes.grids[0]
    np.testing.assert_array_equal(grid[:3], 1)
    np.testing.assert_allclose(np.unique(grid[3]), [1, 1.2])
    assert (grid[3] > 1).mean() == pytest.approx(0.25, abs=0.08)


def test_acting_fraction_selects_the_patches_with_an_error():
    env = make_solid_env(6, slots=18, acting_fraction=0.25)
    grid = env.batch.episodes.grids[0]
    grid[0, 2, 3] = 30
    env.step(np.zeros((18, 4), np.float32))
    env.step(np.tile(np.float32([0, 0.5, 0, 0]), (18, 1)))
    expected = np.ones((6, 6))
    expected[1:4, 2:5] = 1.5
    np.testing.assert_array_equal(grid[1], expected)


def test_final_info_is_reported_in_one_step_only():
    env = make_solid_env(3, slots=18)
    env.batch.time_limits[:] = 1
    actions = np.zeros((18, 4), np.float32)
    assert env.step(actions)[3][0]["episode"]["l"] == 1
    assert not any(env.step(actions)[3])


@pytest.mark.parametrize("kwargs", [{"acting_fraction": 0}, {"stray_probability": 1.5}, {"nested_periods": "yes"}])
def test_blueprint_env_rejects_invalid_setting(kwargs):
    with pytest.raises((ValueError, TypeError), match=next(iter(kwargs))):
        BlueprintVecEnv(ID, 1, **kwargs)
