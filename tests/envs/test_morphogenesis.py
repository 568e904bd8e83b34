import gymnasium as gym
import numpy as np
import pytest
import torch

import nca_envs  # noqa: F401
from nca_envs.morphogenesis import dynamics
from nca_envs.morphogenesis.damage import FAMILIES
from nca_envs.morphogenesis.target import BUILT_IN
from tests.oracles.morphogenesis import step_cell_by_cell

IDS = ["NCA/Regenerate-v0", "NCA/Grow-v0", "NCA/Persist-v0", "NCA/Regrow-v0"]


def play_episode(env, agent, seed=0):
    observation, info = env.reset(seed=seed)
    steps = [(observation, 0.0, False, False, info)]
    while not (steps[-1][2] or steps[-1][3]):
        steps.append(env.step(agent(steps[-1][0], env.unwrapped.task.target)))
    return steps


def get_zero_action(observation, target):
    return np.zeros_like(observation)


def write_target(observation, target):
    return np.concatenate([target, observation[4:]]) - observation


def clear_grid(observation, target):
    return -observation


def sum_rewards(steps):
    return sum(step[1] for step in steps)


@pytest.mark.parametrize("seed", range(4))
def test_step_matches_oracle_on_arrays_and_tensors(seed):
    rng = np.random.default_rng(seed)
    grids = (rng.uniform(-32, 32, (2, 5, 9, 11))).astype(np.float32)
    grids[:, 3] = rng.choice([0, 0.1, 0.3], (2, 9, 11), p=[0.8, 0.1, 0.1])
    updates, fire = rng.normal(-0.3, 2, grids.shape).astype(np.float32), rng.random((2, 1, 9, 11)) < 0.5
    expected = np.stack([step_cell_by_cell(*one, f[0], 1.5) for *one, f in zip(grids, updates, fire, strict=True)])
    np.testing.assert_array_equal(dynamics.step(grids, updates, fire, max_update=1.5), expected)
    np.testing.assert_array_equal(
        dynamics.step(*map(torch.from_numpy, (grids, updates, fire)), max_update=1.5), expected
    )


@pytest.mark.parametrize("env_id", IDS)
def test_score_orders_clearing_zero_action_and_oracle(env_id):
    env = gym.make(env_id)
    idle, perfect, dead = (play_episode(env, agent) for agent in (get_zero_action, write_target, clear_grid))
    assert idle[-1][4]["score"] == 0
    assert perfect[-1][4]["score"] > 0.98
    assert dead[-1][2]
    assert dead[-1][4]["alive"] == 0
    assert -1 <= dead[-1][4]["score"] <= 0
    assert sum_rewards(dead) < sum_rewards(idle) < sum_rewards(perfect)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", BUILT_IN)
def test_recovery_is_constant_when_idle_and_oracle_repairs_all_damage(family, target):
    env = gym.make("NCA/Regenerate-v0", damage=family, target=target)
    infos = [step[4] for step in play_episode(env, get_zero_action)]
    assert [info["damaged"] for info in infos] == [False] * 16 + [True] * 49
    # The first step after the damage clears faint cells that have lost their mature neighbors.
    assert infos[16]["recovery"] == 0
    assert {info["recovery"] for info in infos[17:]} == {infos[17]["recovery"]}
    assert abs(infos[17]["recovery"]) < 2e-3
    assert infos[-1]["score"] == 0
    assert play_episode(env, write_target)[-1][4]["score"] > 0.98


def test_rewards_and_info_match_hand_computed_values():
    # A white 4×4 square: 64 ones on a grid of 4 × 36. The damage erases its top row, and one cell is restored.
    mask = np.zeros((6, 6), bool)
    mask[1] = True
    square = {"target": np.ones((4, 4, 4), np.float32), "target_size": 4, "grid_size": 6}
    env = gym.make("NCA/Regenerate-v0", **square, fire_rate=1, wound_step=1, damage=lambda target, rng: mask)
    assert env.reset(seed=0)[1] == {"error": 0, "alive": 16, "score": 0, "recovery": 0, "damaged": False}
    action = np.zeros((16, 6, 6), np.float32)
    expected_info = {"error": 16 / 144, "alive": 12, "score": 0, "recovery": 0, "damaged": True}
    assert env.step(action)[1:] == (0, False, False, expected_info)
    action[:4, 1, 1] = 5
    _, reward, _, _, info = env.step(action)
    assert reward == pytest.approx(4 / 64)
    assert info == pytest.approx({"error": 12 / 144, "alive": 13, "score": 0.25, "recovery": 0.25, "damaged": True})


def test_damage_zeroes_all_channels_only_inside_mask():
    mask = np.random.default_rng(0).random((32, 32)) < 0.3
    env = gym.make("NCA/Regenerate-v0", damage=lambda target, rng: mask)
    grid = np.random.default_rng(1).uniform(0.2, 1, (16, 32, 32)).astype(np.float32)
    env.reset(seed=0, options={"grid": grid})
    steps = [env.step(np.zeros_like(grid)) for _ in range(16)]
    np.testing.assert_array_equal(steps[14][0], grid)
    np.testing.assert_array_equal(steps[15][0], grid * ~mask)
    assert steps[15][1] == 0


def test_fire_mask_has_fire_rate_and_covers_all_channels():
    env = gym.make("NCA/Grow-v0", fire_rate=0.25, grid_size=100)
    env.reset(seed=0, options={"grid": np.ones((16, 100, 100))})
    fired = env.step(np.ones((16, 100, 100), np.float32))[0] == 2
    assert (fired == fired[0]).all()
    assert fired.mean() == pytest.approx(0.25, abs=0.015)


def test_reset_places_seed_and_constant_morphogen():
    env = gym.make("NCA/Grow-v0", morphogen=True, channels=6, grid_size=25)
    observation, _ = env.reset(seed=0)
    assert env.action_space.shape == (6, 25, 25)
    assert np.argwhere(observation[:6]).tolist() == [[3, 12, 12], [4, 12, 12], [5, 12, 12]]
    later = env.step(env.action_space.sample())[0]
    assert later[6:, 0, 24].tolist() == [-1, 1]
    assert (later[6:] == observation[6:]).all()


def get_final_score(env, agent):
    return play_episode(env, agent)[-1][4]["score"]


@pytest.mark.parametrize("target", ["gecko", np.ones((4, 24, 24), np.float32)])
def test_score_baseline_is_empty_grid_when_idle_error_is_zero(target):
    env = gym.make("NCA/Regenerate-v0", damage=None, target=target, fire_rate=1)

    def write_dimmed_target(observation, target):
        return write_target(observation, 0.9 * target)

    scores = [get_final_score(env, agent) for agent in (get_zero_action, write_dimmed_target, clear_grid)]
    assert scores == pytest.approx([1, 0.99, 0], abs=1e-3)


def test_score_has_no_repair_credit_if_truncated_before_damage():
    env = gym.make("NCA/Regenerate-v0", max_episode_steps=10)
    assert get_final_score(env, get_zero_action) == 0
    assert 0 <= get_final_score(env, write_target) < 1e-3
    growing = gym.make("NCA/Regrow-v0", max_episode_steps=100)
    assert get_final_score(growing, get_zero_action) == 0
    assert 0.98 < get_final_score(growing, write_target) <= 1


def test_clearing_seed_scores_zero_on_faint_target():
    env = gym.make("NCA/Grow-v0", target=np.full((4, 4, 4), 0.11, np.float32), target_size=4)
    assert [get_final_score(env, agent) for agent in (get_zero_action, clear_grid)] == [0, 0]
    assert get_final_score(env, write_target) > 0.99


@pytest.mark.parametrize(
    "kwargs",
    [
        {"damage": "disk"},
        {"damage": ["disc", 3]},
        {"start": "egg"},
        {"fire_rate": 0},
        {"fire_rate": float("nan")},
        {"channels": 3},
        {"target_size": 33},
        {"grid_size": 10**6},
        {"max_update": "big"},
        {"morphogen": "no"},
        {"firerate": 1},
    ],
)
def test_invalid_kwarg_error_names_kwarg(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        gym.make("NCA/Regenerate-v0", **kwargs)
