import itertools

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from nca_envs import TwinVecEnv
from tests.oracles.morphogenesis import step_cell_by_cell

ID = "NCA/Regenerate-v0"
SMALL = {"target_size": 6, "grid_size": 8, "channels": 6}
INVALID_KWARGS = {"twins": 1, "horizon": 0, "discount": 2, "extend_probability": 2, "capacity": 0, "active_channels": 3}


def make_reset_env(env_id=ID, n_grids=2, seed=0, **kwargs):
    env = TwinVecEnv(env_id, n_grids, **{"twins": 3, "horizon": 4, "groups": 2} | kwargs)
    env.seed(seed)
    return env, env.reset()


def sample_actions(env, rng, size=0.1):
    return rng.normal(0, size, (env.num_envs, *env.action_space.shape)).astype(np.float32)


def get_slot_coordinates(env):
    """Return each filled slot's (twin, world, row, column)."""
    return np.transpose(np.unravel_index(env._acting, (env.twins, env.n_grids, *env.task.shape[1:])))


def test_credits_match_reference_replay():
    env, _ = make_reset_env(**SMALL, discount=0.7, max_episode_steps=-1, groups=1)
    rng = np.random.default_rng(0)
    target = env.task.target
    grids = env.batch.episodes.grids.reshape(3, 2, 6, 8, 8).astype(np.float64)

    def compute_errors():
        return ((grids[:, :, :4] - target) ** 2).sum(2) / (target**2).sum()

    slots, differences = [], []
    for _ in range(4):
        slots.append(get_slot_coordinates(env))
        actions = sample_actions(env, rng)
        updates = np.zeros_like(grids)
        fire = np.zeros((3, 2, 1, 8, 8), bool)
        for action, (twin, world, row, col) in zip(actions, slots[-1], strict=False):
            updates[twin, world, :, row, col] = action
            fire[twin, world, 0, row, col] = True
        before = compute_errors()
        for index in np.ndindex(3, 2):
            grids[index] = step_cell_by_cell(grids[index], updates[index], fire[index][0], 1)
        rewards = before - compute_errors()
        differences.append(rewards - rewards[0])
        step_rewards = env.step(actions)[1]
        assert step_rewards[: len(slots[-1])] == pytest.approx(differences[-1][tuple(slots[-1].T)], abs=1e-6)

    expected = np.zeros((4, env.num_envs))
    for step, later in itertools.combinations_with_replacement(range(4), 2):
        radius = min(1, later - step)
        for slot, (twin, world, row, col) in enumerate(slots[step]):
            patch = differences[later][
                twin, world, max(0, row - radius) : row + radius + 1, max(0, col - radius) : col + radius + 1
            ]
            expected[step, slot] += 0.7 ** (later - step) * patch.sum()
    assert np.abs(expected).max() > 1e-3
    assert env.credits() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        (ID, {"target_size": 6, "grid_size": 6, "active_channels": 7}),
        ("NCA/Grow-v0", SMALL | {"morphogen": True}),
        ("NCA/Pattern-v0", {}),
        ("NCA/Morph-v0", SMALL | {"switch_step": 2}),
        ("NCA/Regenerate3D-v0", {"target_size": 6}),
    ],
)
def test_slots_hold_cell_patches_then_zeros(env_id, kwargs):
    env, _ = make_reset_env(env_id, **kwargs)
    rng = np.random.default_rng(0)
    for _ in range(6):
        observations = env.step(np.abs(sample_actions(env, rng)))[0]
        assert env.filled
        assert np.array_equal(observations[: env.filled], env.cells.observe(env._acting))
        assert not observations[env.filled :].any()


def test_identical_actions_give_zero_reward():
    env, _ = make_reset_env(**SMALL, wound_step=3, max_episode_steps=9)
    rng = np.random.default_rng(0)
    for _ in range(8):
        env.step(sample_actions(env, rng))
    lengths = []
    for _ in range(80):
        cells = env.filled // 3
        actions = sample_actions(env, rng, 0.02)
        actions[: env.filled] = np.tile(actions[:cells], (3, 1))
        _, rewards, dones, infos = env.step(actions)
        assert not rewards.any()
        assert not dones.any()
        lengths += [info["episode"]["l"] for info in infos if info]
    assert lengths.count(9) > 8
    assert not env.credits().any()


def test_seed_determines_observations_and_capacity_limits_firing():
    first, repeated, other = (make_reset_env(**SMALL, seed=seed, capacity=5) for seed in (1, 1, 2))
    assert np.array_equal(first[1], repeated[1])
    assert not np.array_equal(first[1], other[1])
    env = first[0]
    grids = env.batch.episodes.grids
    env.step(np.full((15, 6), 0.5))
    assert 0 < np.count_nonzero(grids[:2, 5]) <= 5


def test_ppo_trains_and_evaluate_policy_raises():
    env, _ = make_reset_env(**SMALL)
    model = PPO("MlpPolicy", env, n_steps=4, batch_size=env.num_envs, n_epochs=1, gamma=0).learn(1)
    with pytest.raises(ValueError, match=r"CellVecEnv\('NCA/Regenerate-v0', active_channels=6\)"):
        evaluate_policy(model, env)


def test_invalid_input_raises_and_preserves_round():
    env, _ = make_reset_env(**SMALL)
    actions = sample_actions(env, np.random.default_rng(0))
    env.step(actions)
    with pytest.raises(ValueError, match="whole round of 4 steps, got 1"):
        env.credits()
    with pytest.raises(ValueError, match="NaN"):
        env.step(actions * np.nan)
    with pytest.raises(ValueError, match="shape"):
        env.step(actions[1:])
    for _ in range(3):
        env.step(actions)
    assert env.credits().any()
    for keyword, value in INVALID_KWARGS.items():
        with pytest.raises(ValueError, match=keyword):
            TwinVecEnv(ID, **{keyword: value})
    with pytest.raises(ValueError, match="Substrate"):
        TwinVecEnv("NCA/Substrate-v0")


def test_torus_patches_and_credits_wrap():
    def sample_full_grid(target, rng):
        return rng.uniform(0.3, 0.6, (6, 8, 8)).astype(np.float32)

    env, observations = make_reset_env(
        **SMALL, start=sample_full_grid, torus=True, horizon=2, groups=1, max_episode_steps=-1
    )
    slots = get_slot_coordinates(env)
    grids = env.batch.episodes.grids.reshape(3, 2, 6, 8, 8).copy()
    rng = np.random.default_rng(0)
    step_rewards = env.step(sample_actions(env, rng))[1]
    env.step(sample_actions(env, rng))
    rewards = env.batch.episodes.cell_rewards.reshape(3, 2, 8, 8)
    assert (slots[:, 2:] == 0).any()
    assert (slots[:, 2:] == 7).any()
    for slot, (twin, world, row, col) in enumerate(slots):
        patch_index = np.ix_(np.arange(row - 1, row + 2) % 8, np.arange(col - 1, col + 2) % 8)
        assert np.array_equal(observations[slot], grids[twin, world].transpose(1, 2, 0)[patch_index])
        later = (rewards[twin, world] - rewards[0, world])[patch_index].sum()
        assert env.credits()[0, slot] == pytest.approx(step_rewards[slot] + later, abs=1e-6)


def test_step_filled_matches_step_without_padding():
    (padded, _), (unpadded, _) = (make_reset_env(**SMALL) for _ in range(2))
    rng = np.random.default_rng(0)
    for _ in range(6):
        actions, action_count = sample_actions(padded, rng), padded.filled
        expected_observations, expected_rewards, *_ = padded.step(actions)
        observations, rewards, _ = unpadded.step_filled(actions[:action_count])
        assert np.array_equal(observations, expected_observations[: padded.filled])
        assert np.array_equal(rewards, expected_rewards[:action_count])


def erase_one_cell(target, rng):
    mask = np.zeros(target.shape[1:], bool)
    mask.flat[rng.choice(np.flatnonzero(target[3] > 0.1))] = True
    return mask


def erase_most_cells(target, rng):
    mask = np.ones(target.shape[1:], bool)
    mask.flat[target[3].argmax()] = False
    return mask


def play_zero_actions(step_count, **kwargs):
    """Return the lengths of the episodes after the staggered first ones, and the states (steps, twins, worlds, ...)."""
    env, _ = make_reset_env(**SMALL, groups=1, wound_step=3, max_episode_steps=9, **kwargs)
    lengths, states = [], []
    for step in range(step_count):
        infos = env.step_filled(np.zeros((env.filled, 6)))[2]
        lengths += [info["episode"]["l"] for info in infos if step >= 9]
        states.append(env.batch.episodes.grids.reshape(3, 2, 6, 8, 8).copy())
    return lengths, np.stack(states)


def test_extension_continues_episode_with_low_error():
    lengths, _ = play_zero_actions(150, damage=erase_one_cell, extend_probability=1)
    assert min(lengths) > 9


def test_extension_skips_episode_with_high_error():
    lengths, _ = play_zero_actions(40, damage=erase_most_cells, extend_probability=1)
    assert set(lengths) == {9}


def test_extension_probability_sets_fraction_of_extended_episodes():
    lengths, _ = play_zero_actions(600, damage=erase_one_cell, extend_probability=0.3)
    assert np.mean(np.array(lengths) > 9) == pytest.approx(0.3, abs=0.12)


def test_extension_damages_all_twins_equally():
    _, states = play_zero_actions(150, damage=erase_one_cell, extend_probability=1)
    cell_counts = (states[:, 0, :, 3] > 0.1).sum((2, 3))
    assert ((cell_counts > 1) & (cell_counts < cell_counts.max() - 2)).any()
    assert (states == states[:, :1]).all()


@pytest.mark.parametrize(("probability", "has_seed"), [(0, False), (1, True)])
def test_extension_starts_some_worlds_from_seed(probability, has_seed):
    _, states = play_zero_actions(300, damage=erase_one_cell, extend_probability=probability)
    assert states[:, :, :, 4:].any() == has_seed  # Under zero actions, only a seed has nonzero hidden channels.
