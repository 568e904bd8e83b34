"""Goal-conditioned envs, rotated seeds and targets, and grids of other shapes and sizes."""

import gymnasium as gym
import numpy as np
import pytest
from scipy import ndimage

from nca_envs import AnyRotation, BatchVecEnv, PictureTask, SquaredError, keywords_for_size, load_target, parallel_env
from nca_envs.morphogenesis.rotation import rotate_image

MORPH = "NCA/Morph-v0"


def compute_target_action(target, observation):
    """Return the action that sets the visible channels to `target`."""
    action = np.zeros((16, *target.shape[1:]), np.float32)
    action[:4] = target - observation[:4]
    return action


def play_episode(env, choose_goal, **reset_kwargs):
    """Return the rewards and infos of an agent that writes the target of `choose_goal(observation)`."""
    goals = env.unwrapped.task.goals
    observation, info = env.reset(**reset_kwargs)
    rewards, infos = [], [info]
    done = False
    while not done:
        observation, reward, *done_flags, info = env.step(
            compute_target_action(goals[choose_goal(observation)].target, observation)
        )
        rewards.append(reward)
        infos.append(info)
        done = any(done_flags)
    return rewards, infos


def test_morph_score_after_goal_switch_requires_reading_inputs():
    env = gym.make(MORPH)
    options = {"goal": "gecko", "next_goal": 2}
    rewards, infos = play_episode(env, lambda observation: observation[16:, 0, 0].argmax(), seed=0, options=options)
    assert [info["goal"] for info in infos] == [0] * 64 + [2] * 129
    assert infos[63]["score"] > 0.99 > 0.5 > infos[64]["score"]
    assert infos[-1]["score"] > 0.99
    assert min(rewards) > -1e-9  # Neither the goal switch nor the damage is penalized.
    gecko, _, starfish = (goal.target for goal in env.unwrapped.task.goals)
    assert sum(rewards[64:128]) == pytest.approx(
        np.square(gecko - starfish).sum() / np.square(starfish).sum(), rel=0.02
    )
    assert {info["recovery"] for info in infos[:129]} == {0}
    assert infos[129]["recovery"] > 0
    assert play_episode(env, lambda observation: 0, seed=0, options=options)[1][-1]["score"] < 0.3


@pytest.mark.parametrize("start", ["seed", "target"])
def test_morph_zero_actions_score_zero_for_all_goal_pairs(start):
    env = gym.make(MORPH, start=start, switch_step=2, wound_step=4)
    pairs = set()
    for seed in range(30):
        _, first = env.reset(seed=seed)
        infos = [env.step(np.zeros((16, 32, 32)))[4] for _ in range(6)]
        assert infos[-1]["score"] == 0
        pairs.add((first["goal"], infos[-1]["goal"]))
    assert pairs == {(a, b) for a in range(3) for b in range(3) if a != b}


def test_goal_can_be_set_mid_episode_and_in_vector_envs():
    env = gym.make(MORPH, target={"fish": "clownfish", "worm": "planarian"}, switch_step=None, start="target")
    observation, info = env.reset(seed=0, options={"goal": "worm"})
    assert info["error"] == 0
    assert observation[16:].mean((1, 2)).tolist() == [0, 1]
    assert env.unwrapped.set_goal("fish")[16:].mean((1, 2)).tolist() == [1, 0]
    _, reward, _, _, info = env.step(np.zeros((16, 32, 32)))
    assert (info["goal"], reward) == (0, pytest.approx(0, abs=1e-3))
    assert info["error"] > 0.01

    assert gym.make_vec(MORPH, 3).reset(options={"goal": [2, "gecko", 1]})[1]["goal"].tolist() == [2, 0, 1]
    batch = BatchVecEnv(MORPH, 2)
    batch.set_options([{"goal": "starfish"}, {"goal": "clownfish"}])
    assert batch.reset()[:, 16:, 0, 0].argmax(1).tolist() == [2, 1]
    agents = parallel_env(MORPH)
    for goal in range(3):
        agents.reset(seed=0, options={"goal": goal})
        assert agents.state()[16 + goal].all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make(MORPH, target="gecko"), "a list or dict of images"),
        (lambda: gym.make(MORPH, target=["gecko"] * 33), "number of targets"),
        (lambda: gym.make(MORPH, colour=1), "colour"),
        (lambda: gym.make(MORPH).reset(options={"goal": 3}), "'starfish', 0, 1, 2, got 3"),
        (lambda: gym.make(MORPH, switch_step=None).reset(options={"next_goal": 1}), "switch_step"),
        (lambda: gym.make("NCA/Grow-v0").reset(options={"goal": 0}), "reset option"),
        (lambda: PictureTask(angle="random", grid_size=24), "to rotate the target"),
        (lambda: PictureTask(angle="any"), "'random'"),
        (lambda: PictureTask(seed_points=13), "hidden channels"),
        (lambda: PictureTask(seed_points=[(0, 0), (0, 40)]), "must lie inside the grid"),
        (lambda: PictureTask(grid_size=(8, 40)), "at least the target's extent"),
        (lambda: PictureTask(grid_size=(32, 32, 32)), "an integer or 2 integers"),
        (lambda: gym.make("NCA/Regenerate3D-v0", angle=30), "two dimensions"),
    ],
)
def test_invalid_setting_error_names_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("angle", [90, 37, -120])
def test_angle_rotates_seed_with_target(angle):
    unrotated, task = (PictureTask(start="seed", seed_points=3, grid_size=41, angle=item) for item in (0, angle))
    assert unrotated.seed_cell == (20, 20)
    grid, target, _ = task.draw(np.random.default_rng(0))
    np.testing.assert_allclose(target, ndimage.rotate(unrotated.target, angle, (1, 2), False, order=1), atol=1e-5)
    for point, (row, col) in enumerate(unrotated.seed_points):
        expected = (col - 1j * row) * np.exp(1j * np.radians(angle))
        assert ndimage.center_of_mass(grid[4 + point]) == pytest.approx((20 - expected.imag, 20 + expected.real))
    assert grid[3].sum() == pytest.approx(3)


def test_random_angle_is_seeded_and_stored_as_heading():
    env = gym.make("NCA/Grow-v0", angle="random", seed_heading=True, grid_size=40)
    headings = [env.reset(seed=seed)[0][4, 20, 20] for seed in (1, 2, 1)]
    assert headings[0] == headings[2] != headings[1]
    task = env.unwrapped.task
    np.testing.assert_allclose(
        env.unwrapped.episodes.targets[0], rotate_image(task.target, 180 * headings[0], (20, 20)), atol=1e-4
    )


def test_any_rotation_ignores_rotation_and_mirror_but_not_shift():
    target = PictureTask(grid_size=41).target
    images = np.stack(
        [rotate_image(target, 113, (20, 20)), rotate_image(target[..., ::-1], 200, (20, 20)), np.roll(target, 5, 1)]
    )
    targets = np.stack([target] * 3)
    empty = np.square(target).mean()
    assert (SquaredError().errors(images, targets) > 0.5 * empty).all()
    assert (AnyRotation().errors(images, targets) / empty < [0.01, 0.01, 0.3]).tolist() == [True, True, False]
    assert AnyRotation(mirror=False).errors(images, targets)[1] > 0.1 * empty
    assert AnyRotation().errors(0 * images, targets) == pytest.approx(empty)


def test_wide_target_fits_rectangular_grid():
    strip = np.ones((4, 6, 24), np.float32)
    env = gym.make("NCA/Regenerate-v0", target=strip, grid_size=(10, 30), morphogen=True, render_mode="rgb_array")
    observation, _ = env.reset(seed=0)
    assert observation.shape == (18, 10, 30)
    assert observation[3, 2:8, 3:27].all()
    assert observation[3].sum() == 6 * 24
    assert observation[16:, -1, -1].tolist() == [1, 1]
    assert env.render().shape == (90, 270, 3)


def test_keywords_for_size_scales_step_counts_only_upward():
    expected = {"target_size": 100, "grid_size": 132, "max_episode_steps": 640, "wound_step": 320}
    assert keywords_for_size("NCA/Regrow-v0", 100) == expected
    assert keywords_for_size("NCA/Regrow-v0", 20) == {"target_size": 20, "grid_size": 52}
    morph = gym.make(MORPH, **keywords_for_size(MORPH, 48)).unwrapped.task
    assert (morph.switch_step, morph.wound_step) == (128, 256)
    np.testing.assert_array_equal(morph.pictures["starfish"], load_target("starfish", 48))
