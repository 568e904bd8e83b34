"""Custom tasks, physics, objectives and initial states, in the single env and the vector envs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from nca_envs import (
    BatchVecEnv,
    BlueprintVecEnv,
    CellVecEnv,
    CrossEntropy,
    GrowingPhysics,
    PictureTask,
    Setup,
    SquaredError,
    Task,
    parallel_env,
)
from nca_policies import GrowingRule
from tests.envs.custom_task import Distance, Signs


def test_custom_task_env_matches_hand_computed_values():
    task = Signs()
    task.physics = task.physics.with_fire_rate(1)
    env = gym.make(task.spec(), render_mode="rgb_array")
    check_env(gym.make(task.spec()).unwrapped)
    observation, info = env.reset(seed=0)
    assert observation.shape == (4, 4, 5)
    assert info == {"error": 2.5 / 20, "score": 0}
    observation, reward, terminated, _, info = env.step(np.full((3, 4, 5), -observation[3].sum() / 10))
    assert (reward, info["score"], terminated) == (0.5, 0.5, False)
    assert ((observation[:3] != 0) == (observation[3] != 0)).all()
    assert env.render().shape[2] == 3
    assert [env.step(np.zeros((3, 4, 5)))[3] for _ in range(11)] == [False] * 10 + [True]


def test_custom_task_vector_envs_match_single_env():
    single = gym.make(Signs().spec())
    vector, batch, cells = gym.make_vec(Signs().spec(), 2), BatchVecEnv(Signs(), 2), CellVecEnv(Signs(), 2)
    agents = parallel_env(Signs())
    batch.seed(4), cells.seed(4)
    single.reset(seed=5), vector.reset(seed=4), batch.reset(), cells.reset(), agents.reset(seed=5)
    action = np.full((2, 3, 4, 5), 0.1, np.float32)
    for _ in range(5):
        observation, reward, *_ = single.step(action[0])
        patches, cell_rewards, *_ = cells.step(np.full((40, 3), 0.1))
        agents.step(dict.fromkeys(agents.agents, action[0, :, 0, 0]))
        for actual in (vector.step(action)[0][1], batch.step(action)[0][1], agents.state()):
            np.testing.assert_array_equal(actual, observation)
        np.testing.assert_array_equal(patches[20:, 1, 1], observation.reshape(4, 20).T)
        assert cell_rewards[20:].sum() == pytest.approx(reward, abs=1e-6)
    assert BlueprintVecEnv(Signs(), 2, slots=8).reset().shape == (8, 3, 3, 2)


def test_rollout_matches_env_with_inputs_and_custom_physics():
    torch.manual_seed(0)
    task, rule = Signs(), GrowingRule(4, max_update=1)
    task.physics, rule.input_channels = task.physics.with_fire_rate(1), 1
    torch.nn.init.normal_(rule.out.weight, std=0.3)
    env = gym.make(task.spec())
    observation, _ = env.reset(seed=0)
    grid, inputs = torch.from_numpy(observation)[None].split([3, 1], 1)
    for _ in range(4):
        observation = env.step(rule.predict(observation)[0])[0]
    final_grid = rule.rollout(grid, 4, physics=task.physics, inputs=inputs)
    assert observation[:3].any()
    np.testing.assert_allclose(final_grid[0].detach(), observation[:3], atol=1e-5)
    with pytest.raises(ValueError, match="`inputs`"):
        rule.rollout(grid, 4)


def test_custom_task_supports_three_dimensions():
    class Cube(Task):
        shape = (4, 5, 5, 5)
        physics = GrowingPhysics(fire_rate=1)

        def draw(self, rng):
            grid = np.zeros(self.shape, np.float32)
            grid[3, 2, 2, 2] = 1
            return Setup(grid, np.ones(self.shape, np.float32))

    env = gym.make(Cube().spec())
    env.reset(seed=0)
    info = env.step(np.full(Cube.shape, 0.5))[4]
    assert info["alive"] == 27
    assert info["error"] == pytest.approx((27 * 4 * 0.25 + 98 * 4) / 500)


def test_subclass_bypasses_parent_kernels():
    class Immortal(GrowingPhysics):
        def alive(self, grids, inputs):
            return grids[:, :1] == grids[:, :1]

    class Doubled(SquaredError):
        def cell_errors(self, grids, targets):
            return 2 * super().cell_errors(grids, targets)

    reference, custom = (
        gym.make("NCA/Grow-v0"),
        gym.make("NCA/Grow-v0", physics=Immortal, objective=Doubled(), fire_rate=1),
    )
    assert custom.reset(seed=0)[1]["error"] == pytest.approx(2 * reference.reset(seed=0)[1]["error"])
    assert custom.step(np.full((16, 32, 32), 0.01))[0].all()
    rule = GrowingRule()
    torch.nn.init.constant_(rule.out.bias, 0.01)
    assert rule.rollout(torch.zeros(1, 16, 4, 4), 1, physics=Immortal(fire_rate=1)).all()


@pytest.mark.parametrize("objective", [SquaredError(), CrossEntropy(), Distance()])
def test_objective_errors_match_between_env_and_trainer(objective):
    rng = np.random.default_rng(0)
    grids = rng.normal(size=(2, 5, 3, 4)).astype(np.float32)
    targets = np.eye(3, dtype=np.float32)[rng.integers(3, size=(2, 3, 4))].transpose(0, 3, 1, 2).copy()
    expected = objective.errors(torch.from_numpy(grids), torch.from_numpy(targets))
    np.testing.assert_allclose(objective.error_shares(grids, targets).sum((1, 2)), expected, rtol=1e-5)


def test_cross_entropy_matches_torch_for_large_logits():
    logits, labels = torch.randn(2, 3, 4, 4) * 200, torch.randint(3, (2, 4, 4))
    targets = torch.eye(3)[labels].permute(0, 3, 1, 2)
    expected = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(CrossEntropy().cell_errors(logits, targets), expected)


def test_start_accepts_array_or_function():
    grid = np.full((16, 32, 32), 0.5, np.float32)
    assert (gym.make("NCA/Grow-v0", start=grid).reset()[0] == 0.5).all()
    env = gym.make("NCA/Grow-v0", start=lambda target, rng: grid * rng.random())
    assert env.reset(seed=0)[0][0, 0, 0] == env.reset(seed=0)[0][0, 0, 0] != env.reset()[0][0, 0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": np.zeros((3, 4, 4))}, "`Setup.grid` must be numbers of shape"),
        ({"target": np.zeros((1, 4, 5))}, "empty grid a positive error"),
        ({"target": np.ones((9, 4, 5))}, "channel count of `Setup.target`"),
        ({"inputs": None}, "input_channels=1, got 0"),
        ({"inputs": np.full((1, 4, 5), np.nan)}, "NaN"),
    ],
)
def test_invalid_setup_raises(change, message):
    class Faulty(Signs):
        def draw(self, rng):
            return super().draw(rng)._replace(**change)

    with pytest.raises(ValueError, match=message):
        gym.make(Faulty().spec()).reset()


def test_seed_is_inside_target_and_disconnected_target_raises():
    distances = np.hypot(*(np.indices((24, 24)) - 11.5))
    ring = np.ones((4, 24, 24), np.float32) * ((distances > 7) & (distances < 11))
    task = PictureTask(target=ring, start="seed")
    assert task.target[3][task.seed_cell] == 1 == task.start_grid("seed")[3][task.seed_cell]
    task.check_trainable()
    assert PictureTask().seed_cell == (16, 16)
    assert PictureTask(seed_cell=[3, 4]).start_grid("seed")[3, 3, 4] == 1
    ring[:, 9:15] = 0
    with pytest.raises(ValueError, match="separate parts, and the largest is only 50%"):
        PictureTask(target=ring).check_trainable()
