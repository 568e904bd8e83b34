import gymnasium as gym
import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse import csgraph

from nca_envs import BatchVecEnv, CellVecEnv, FixedMaskPhysics, MazeTask
from nca_envs.frames import WALL_COLOR
from nca_envs.maze.layout import generate_maze
from nca_envs.maze.task import ENDPOINT_COLOR
from nca_envs.morphogenesis.damage import FAMILIES

ID = "NCA/Maze-v0"
NEIGHBORS = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]])


def count_neighbors(mask):
    return ndimage.convolve(mask.astype(int), NEIGHBORS, mode="constant")


def fill_dead_ends(observation):
    """Return the path's mask, by removing dead ends until only those at the endpoints remain."""
    remaining, is_endpoint = observation[-2:] > 0
    while (dead_ends := remaining & ~is_endpoint & (count_neighbors(remaining) < 2)).any():
        remaining = remaining & ~dead_ends
    return remaining


def compute_diameter(is_open):
    cells = np.argwhere(is_open)
    is_adjacent = np.abs(cells[:, None] - cells).sum(2) == 1
    return csgraph.shortest_path(is_adjacent, unweighted=True).max()


def set_path_channel(env, observation, values):
    """Take the step that sets channel 0 to `values`, in an env whose cells always fire."""
    action = np.zeros(env.action_space.shape, np.float32)
    action[0] = values - observation[0]
    return env.step(action)


def mark_path(env, observation):
    return set_path_channel(env, observation, np.where(fill_dead_ends(observation), 1, -1))


def start_episode(seed=0, **kwargs):
    env = gym.make(ID, fire_rate=1, **kwargs)
    return env, env.reset(seed=seed)[0]


@pytest.mark.parametrize("branch_probability", [0, 0.5, 1])
@pytest.mark.parametrize("size", [3, 5, 9, 31])
def test_generate_maze_returns_spanning_tree_inside_walls(size, branch_probability):
    rng = np.random.default_rng(0)
    for _ in range(10):
        is_open = generate_maze(size, rng, branch_probability=branch_probability)
        assert is_open.shape == (size + 2, size + 2)
        assert is_open.sum() == is_open[1:-1, 1:-1].sum()
        assert is_open[1::2, 1::2].all()
        assert ndimage.label(is_open)[1] == 1
        edge_count = count_neighbors(is_open)[is_open].sum() // 2
        assert edge_count == is_open.sum() - 1


@pytest.mark.parametrize("method", ["draw", "draw_for_training"])
@pytest.mark.parametrize("size", [3, 9, 31])
def test_target_matches_dead_end_filling(size, method):
    task, rng = MazeTask(maze_size=size), np.random.default_rng(0)
    for _ in range(20):
        _, target, inputs = getattr(task, method)(rng)
        assert inputs[1].sum() == 2
        np.testing.assert_array_equal(target[0], 2 * fill_dead_ends(inputs) - inputs[0])


def test_training_setups_have_longer_paths_and_more_junctions():
    task, rng = MazeTask(), np.random.default_rng(0)

    def measure_setups(draw):
        setups = [draw(rng) for _ in range(200)]
        path_length = np.mean([(setup.target > 0).sum() for setup in setups])
        return path_length, np.mean([(count_neighbors(setup.inputs[0])[1::2, 1::2] > 2).sum() for setup in setups])

    path_ratio, junction_ratio = np.divide(measure_setups(task.draw_for_training), measure_setups(task.draw))
    assert path_ratio > 1.15
    assert junction_ratio > 1.15


def test_maze_defaults_are_frozen():
    env = gym.make(ID)
    assert env.action_space == gym.spaces.Box(-32, 32, (8, 11, 11))
    assert env.observation_space.shape == (10, 11, 11)
    assert env.unwrapped.task.physics.matches(FixedMaskPhysics(fire_rate=0.8))


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, 200),
        ({"maze_size": 13}, 302),
        ({"damage": "disc"}, 400),
        ({"move_endpoint": True}, 400),
        ({"episode_steps": 7}, 7),
        ({"max_episode_steps": 5}, 5),
    ],
)
def test_episode_truncates_at_time_limit(kwargs, expected):
    env, _ = start_episode(**kwargs)
    action = np.zeros(env.action_space.shape, np.float32)
    assert [env.step(action)[2:4] for _ in range(expected)] == [(False, False)] * (expected - 1) + [(False, True)]


@pytest.mark.parametrize("size", [3, 9, 31])
def test_episode_lets_signal_cross_longest_path(size):
    task, rng = MazeTask(maze_size=size), np.random.default_rng(0)
    diameter = max(compute_diameter(generate_maze(size, rng)) for _ in range(10))
    assert task.episode_steps * task.physics.fire_rate > 1.5 * diameter


def test_exact_path_is_solved_and_earns_whole_return():
    env, observation = start_episode()
    _, reward, _, _, info = mark_path(env, observation)
    assert reward == pytest.approx(1)
    assert info == {"error": 0, "solved": True, "wrong_cells": 0, "score": 1}


@pytest.mark.parametrize("value", [0, -1, 1])
def test_constant_marking_scores_zero(value):
    env, observation = start_episode()
    info = set_path_channel(env, observation, value)[4]
    assert (info["score"], info["solved"]) == (0, False)


def test_any_single_wrong_cell_is_unsolved():
    env, observation = start_episode()
    is_on_path = fill_dead_ends(observation)
    off_path_count = observation[-2].sum() - is_on_path.sum()
    for cell in map(tuple, np.argwhere(observation[-2])):
        values = np.where(is_on_path, 1e-3, 0)
        values[cell] = 1e-3 - values[cell]
        observation, _, _, _, info = set_path_channel(env, observation, values)
        assert (info["solved"], info["wrong_cells"]) == (False, 1)
        assert info["score"] == pytest.approx(1 - 1 / (is_on_path.sum() if is_on_path[cell] else off_path_count))


def test_path_through_all_open_cells_scores_one():
    figures = MazeTask.objective.figures(np.ones((1, 1, 1, 3)), np.ones((1, 1, 1, 3)))
    assert figures["score"].tolist() == [1]


def test_failure_mask_selects_unsolved_grids():
    targets = np.array([[[[1, -1, 0]]]] * 3, np.float32)
    grids = np.array([[[[0.01, 0, 5]]], [[[0, -1, 0]]], [[[1, 0.01, 0]]]], np.float32)
    assert MazeTask.objective.get_failure_mask(grids, targets).tolist() == [False, True, True]


def test_reward_is_decrease_in_squared_hinge_loss():
    env, observation = start_episode()
    labels = np.where(fill_dead_ends(observation), 1, -1)
    values = np.random.default_rng(0).normal(0, 2, labels.shape)
    expected = 1 - np.mean(np.maximum(0, 1 - labels * values)[observation[-2] > 0] ** 2)
    assert set_path_channel(env, observation, values)[1] == pytest.approx(expected, rel=1e-5)


def test_state_noise_changes_only_open_cells():
    env, observation = start_episode(state_noise=0.1)
    states = env.step(np.ones(env.action_space.shape, np.float32))[0][:-2]
    assert states[:, observation[-2] > 0].std() == pytest.approx(0.1, rel=0.2)
    assert not states[:, observation[-2] == 0].any()


def test_walls_hold_no_state():
    env, observation = start_episode()
    states = env.step(np.ones(env.action_space.shape, np.float32))[0][:-2]
    assert (states == observation[-2]).all()


@pytest.mark.parametrize("seed", range(5))
def test_move_endpoint_changes_one_endpoint_and_the_target(seed):
    env, initial = start_episode(seed, move_endpoint=True, episode_steps=4)
    before = mark_path(env, initial)[0]
    after, _, _, _, info = mark_path(env, before)
    np.testing.assert_array_equal(before[-2:], initial[-2:])
    np.testing.assert_array_equal(after[:-1], before[:-1])
    assert sorted((after[-1] - before[-1])[after[-1] != before[-1]]) == [-1, 1]
    assert not info["solved"]
    assert mark_path(env, after)[4]["solved"]


@pytest.mark.parametrize("size", [3, 9])
@pytest.mark.parametrize("family", FAMILIES)
def test_damage_family_leaves_maze_intact(family, size):
    env, initial = start_episode(maze_size=size, damage=family, episode_steps=2)
    after, _, _, _, info = mark_path(env, initial)
    assert info["damaged"]
    np.testing.assert_array_equal(after[-2:], initial[-2:])


@pytest.mark.parametrize("seed", range(5))
def test_disc_damage_erases_part_of_path_halfway(seed):
    env, observation = start_episode(seed, damage="disc", episode_steps=4)
    observation, _, _, _, info = mark_path(env, observation)
    assert info["solved"]
    observation, _, _, _, info = mark_path(env, observation)
    assert not info["solved"]
    assert mark_path(env, observation)[4]["recovery"] == 1


def test_frame_shows_walls_endpoints_and_path():
    env, observation = start_episode(render_mode="rgb_array")
    mark_path(env, observation)
    frame = env.render()
    scale = len(frame) // 11
    colors = frame[::scale, ::scale]
    is_open, is_endpoint = observation[-2:] > 0
    np.testing.assert_array_equal((colors == WALL_COLOR).all(2), ~is_open)
    np.testing.assert_array_equal((colors == ENDPOINT_COLOR).all(2), is_endpoint)
    np.testing.assert_array_equal(colors[..., 0] > colors[..., 2], fill_dead_ends(observation) & ~is_endpoint)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"maze_size": 10}, "`maze_size` must be odd.*got 10"),
        ({"maze_size": 1}, "`maze_size` must be an integer from 3 to 501, got 1"),
        ({"maze_size": 503}, "`maze_size` must be an integer from 3 to 501, got 503"),
        ({"maze_size": 9.0}, "`maze_size` must be an integer"),
        ({"channels": 0}, "`channels`"),
        ({"damage": "walls"}, "`damage` must be one of 'disc'"),
        ({"move_endpoint": "yes"}, "`move_endpoint`"),
        ({"fire_rate": 0}, "`fire_rate`"),
        ({"episode_steps": 1, "move_endpoint": True}, "`episode_steps` must be an integer from 2"),
    ],
)
def test_invalid_kwarg_raises(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gym.make(ID, **kwargs)


def test_make_vec_truncates_at_episode_steps():
    envs = gym.make_vec(ID, 2, episode_steps=3)
    envs.reset(seed=0)
    action = np.zeros(envs.action_space.shape, np.float32)
    assert [envs.step(action)[3].all() for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize("view", [BatchVecEnv, CellVecEnv])
def test_sb3_view_truncates_at_episode_steps(view):
    envs = view(ID, 2, episode_steps=3)
    envs.reset()
    action = np.zeros((envs.num_envs, *envs.action_space.shape), np.float32)
    assert [envs.step(action)[2].all() for _ in range(3)] == [False, False, True]
