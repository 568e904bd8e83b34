"""Whole-grid objectives, fixed masks, channel damage, switches and rendering of custom tasks."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from nca_envs import (
    BatchVecEnv,
    BlueprintVecEnv,
    CellVecEnv,
    FixedMaskPhysics,
    GrowingPhysics,
    Physics,
    Setup,
    SquaredError,
    Task,
    TwinVecEnv,
    parallel_env,
)
from nca_envs.frames import WALL_COLOR
from nca_envs.grid.episodes import GridEpisodes
from tests.custom_tasks import MARKER_COLOR, Flood, Tint, erase_hidden_channels, erase_left_half


def make_episodes(task, count=1):
    return GridEpisodes(task, [np.random.default_rng(seed) for seed in range(count)])


def test_whole_grid_objective_reward_is_relative_decrease_in_error():
    env = gym.make(Tint().spec())
    before, _ = env.reset(seed=0)
    after, reward, *_, info = env.step(np.full(Tint.shape, 0.3, np.float32))
    errors = [sum((0.9 - grid[channel].mean()) ** 2 for channel in range(3)) for grid in (before, after)]
    assert info["error"] == pytest.approx(errors[1], rel=1e-5)
    assert reward == pytest.approx((errors[0] - errors[1]) / (3 * 0.81), rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*normalized")
@pytest.mark.parametrize("task", [Tint(), Flood([erase_hidden_channels, erase_left_half], switch_step=1)])
def test_custom_task_passes_gymnasium_checker(task):
    check_env(gym.make(task.spec()).unwrapped, skip_render_check=True)


@pytest.mark.parametrize("view", [CellVecEnv, TwinVecEnv, BlueprintVecEnv, parallel_env])
def test_cell_view_refuses_whole_grid_objective(view):
    with pytest.raises(ValueError, match="MeanColor of Tint scores whole grids"):
        view(Tint())


def test_grid_view_takes_whole_grid_objective():
    envs = BatchVecEnv(Tint(), 2)
    envs.reset()
    assert (envs.step(np.full((2, *Tint.shape), 0.3, np.float32))[1] > 0).all()


def test_objective_that_overrides_only_errors_of_a_cell_objective_scores_whole_grids():
    class Doubled(SquaredError):
        def errors(self, grids, targets):
            return 2 * super().errors(grids, targets)

    task = Flood()
    task.objective = Doubled()
    assert make_episodes(task).errors == pytest.approx(2 * 30 / 35)


def test_objective_with_scalar_metric_raises():
    class Scalar(SquaredError):
        def figures(self, grids, targets):
            return {"mass": grids.sum()}

    task = Flood()
    task.objective = Scalar()
    with pytest.raises(ValueError, match=r"`figures` must return shape \(1,\) for 'mass'"):
        make_episodes(task).info()


def test_default_failure_mask_compares_error_with_empty_grid():
    targets = np.ones((2, 1, 3, 3), np.float32)
    grids = targets - np.sqrt([0.049, 0.051], dtype=np.float32)[:, None, None, None]
    assert SquaredError().get_failure_mask(grids, targets).tolist() == [False, True]


def test_fixed_mask_keeps_walls_empty():
    episodes = make_episodes(Flood())
    episodes.step(np.ones_like(episodes.grids), np.ones((1, 5, 7), bool))
    np.testing.assert_array_equal(episodes.grids[0, 2], episodes.inputs[0, 0])


def test_has_fixed_mask_is_false_if_step_logic_is_overridden():
    class Inverted(FixedMaskPhysics):
        def get_alive_mask(self, inputs):
            return inputs[:, :1] == 0

    class StateDependent(FixedMaskPhysics):
        def alive(self, grids, inputs):
            return grids[:, :1] > 0

    classes = Physics, FixedMaskPhysics, Inverted, StateDependent, GrowingPhysics
    assert [cls().has_fixed_mask for cls in classes] == [True, True, True, False, False]


def test_damage_erases_chosen_channels_beside_episodes_with_cell_masks():
    episodes = make_episodes(Flood([erase_left_half, erase_hidden_channels]), 8)
    for _ in range(Flood.wound_step):
        episodes.step(np.ones_like(episodes.grids), np.ones((8, 5, 7), bool))
    outcomes = {tuple((grid[:, 0, [0, 6]] > 0).ravel().tolist()) for grid in episodes.grids}
    assert outcomes == {(False, True) * 3, (True, True, False, False, False, False)}


def test_switch_without_goals_replaces_inputs_and_keeps_states():
    episodes = make_episodes(Flood(switch_step=2), 8)
    initial_inputs = episodes.inputs.copy()
    updates, fire = np.ones_like(episodes.grids), np.ones((8, 5, 7), bool)
    episodes.step(updates, fire)
    np.testing.assert_array_equal(episodes.inputs, initial_inputs)
    episodes.step(updates, fire)
    assert (episodes.inputs != initial_inputs).any()
    assert (episodes.grids[:, :, :, 0] == 2).all()


def test_render_shows_walls_and_input_layers():
    episodes = make_episodes(Flood())
    frame = episodes.frames()[0]
    assert (frame[:, 3] == WALL_COLOR).all()
    assert (frame[episodes.inputs[0, 1] == 1] == MARKER_COLOR).all()
    assert (frame[:, 4:] == 255).all()


def test_render_shows_rgb_without_alpha():
    episodes = make_episodes(Tint())
    episodes.grids[0, :, 1, 2] = [2, 0.2, -1, 0]
    assert episodes.frames()[0, 1, 2].tolist() == [255, 51, 0]


def test_render_shows_one_dimensional_grid_as_row():
    class Line(Task):
        shape = (2, 8)

        def draw(self, rng):
            return Setup(np.zeros(self.shape), np.ones((1, 8)))

    env = gym.make(Line().spec(), render_mode="rgb_array")
    env.reset()
    assert env.render().shape == (32, 256, 3)
