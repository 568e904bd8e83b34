"""Each vector and parallel env reproduces the single env's episodes, under its own library's API."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from pettingzoo.test import parallel_api_test, parallel_seed_test
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from nca_envs import ENV_IDS, PARALLEL_IDS, BatchVecEnv, BlueprintVecEnv, CellVecEnv, parallel_env
from nca_envs.morphogenesis.env import MorphogenesisEnv
from tests.envs.small_envs import get_small_kwargs, sample_actions

GRID_IDS = [name for name in ENV_IDS if not ("Substrate" in name or "Surgeon" in name)]
CELL_IDS = [name for name in GRID_IDS if name != "NCA/Texture-v0"]  # Its objective scores whole grids.


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple) or getattr(expected, "dtype", None) == "O":
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same(actual_item, expected_item)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_native_vector_env_matches_sync_vector_env(env_id, mode):
    native = gym.make_vec(env_id, 3, autoreset_mode=mode, **get_small_kwargs(env_id))
    looped = gym.make_vec(env_id, 3, "sync", vector_kwargs={"autoreset_mode": mode}, **get_small_kwargs(env_id))
    assert type(native).__module__.startswith("nca_envs")
    assert native.metadata["autoreset_mode"] is mode
    assert native.autoreset_mode is looped.autoreset_mode
    assert (native.observation_space, native.action_space) == (looped.observation_space, looped.action_space)
    assert_same(native.reset(seed=4), looped.reset(seed=4))
    rng, done_counts = np.random.default_rng(0), np.zeros(2)
    for _ in range(30):
        actions = sample_actions(native.single_action_space, 3, rng)
        result = native.step(actions)
        assert_same(result, looped.step(actions))
        done_counts += result[2].sum(), result[3].sum()
        if mode is AutoresetMode.DISABLED and (done := result[2] | result[3]).any():
            assert_same(*(env.reset(options={"reset_mask": done}) for env in (native, looped)))
    assert done_counts[1]
    assert done_counts[0] or env_id in ("NCA/Pattern-v0", "NCA/Maze-v0", "NCA/Texture-v0", "NCA/Substrate-v0")


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_batch_vec_env_matches_dummy_vec_env(env_id):
    native, looped = (
        BatchVecEnv(env_id, 3, **get_small_kwargs(env_id)),
        make_vec_env(env_id, 3, env_kwargs=get_small_kwargs(env_id)),
    )
    for env in (native, looped):
        assert env.seed(4) == [4, 5, 6]
    assert_same(native.reset(), looped.reset())
    rng = np.random.default_rng(0)
    for _ in range(30):
        actions = sample_actions(native.action_space, 3, rng)
        results = native.step(actions), looped.step(actions)
        for info in (info for result in results for info in result[3] if "episode" in info):
            info["episode"] = round(info["episode"]["r"], 6), info["episode"]["l"]
        assert_same(*results)
        assert_same(native.reset_infos, looped.reset_infos)
    assert native.render_mode is None
    for wrapper in (Monitor, gym.wrappers.ClipAction):
        assert native.env_is_wrapped(wrapper, [0, 2]) == looped.env_is_wrapped(wrapper, [0, 2])
    seeds = native.seed()
    assert_same(native.reset()[2], gym.make(env_id, **get_small_kwargs(env_id)).reset(seed=seeds[2])[0])


def test_evaluate_policy_on_cells_returns_distinct_grid_returns():
    class ConstantPolicy:
        def predict(self, observations, **_):
            return np.full((len(observations), 5, *observations.shape[4:]), 0.01), None

    kwargs = get_small_kwargs(GRID_IDS[0])
    cells, single = CellVecEnv(GRID_IDS[0], **kwargs), gym.make(GRID_IDS[0], **kwargs)
    cells.seed(3)
    expected = []
    for seed in (3, None, None, None):
        single.reset(seed=seed)
        expected.append(sum(single.step(np.full((5, 8, 8), 0.01))[1] for _ in range(5)))
    assert evaluate_policy(ConstantPolicy(), cells, 4, return_episode_rewards=True)[0] == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"no episodes.*CellVecEnv\('NCA/Regenerate-v0', active_channels=12\)"):
        evaluate_policy(ConstantPolicy(), BlueprintVecEnv(GRID_IDS[0], 2))


def test_parallel_env_copies_and_agent_spaces_are_independent():
    env = parallel_env("NCA/Pattern-v0")
    env.reset()
    copies = [copy.deepcopy(env) for _ in range(2)]
    for env_copy in copies:
        env_copy.reset()
    assert not np.array_equal(copies[0].state(), copies[1].state())
    first, second = (env.action_space(agent) for agent in env.agents[:2])
    first.seed(0), second.seed(0)
    assert first is not second
    assert np.array_equal(first.sample(), second.sample())


@pytest.mark.parametrize("make_env", [BatchVecEnv, CellVecEnv, parallel_env])
def test_batched_env_rejects_overrides_and_human_rendering(make_env):
    class Overriding(MorphogenesisEnv):
        def step(self, action):
            return super().step(action / 2)

    with pytest.raises(ValueError, match=r"never call Overriding\.step"):
        make_env(gym.envs.registration.EnvSpec("Overriding-v0", Overriding))
    with pytest.raises(ValueError, match="`render_mode` must be"):
        make_env(GRID_IDS[0], render_mode="human")


@pytest.mark.parametrize("radius", [0, 2])
@pytest.mark.parametrize(("env_id", "extra"), [*((name, {}) for name in CELL_IDS), (CELL_IDS[0], {"morphogen": True})])
def test_cell_patches_and_rewards_match_single_env(env_id, extra, radius):
    kwargs = get_small_kwargs(env_id) | extra
    single, cells = gym.make(env_id, **kwargs), CellVecEnv(env_id, 2, reward_radius=radius, **kwargs)
    agents, rng = parallel_env(env_id, reward_radius=radius, **kwargs), np.random.default_rng(1)
    cells.seed(6)
    single.reset(seed=7), cells.reset(), agents.reset(seed=7)
    size = cells.num_envs // 2
    for step in range(5):
        action = rng.normal(0.05, 0.2, single.action_space.shape).astype(np.float32)
        by_cell = action.reshape(len(action), -1).T
        grid, reward, _, truncated, _ = single.step(action)
        patches, rewards, dones, infos = cells.step(np.vstack([by_cell, by_cell]))
        observations, agent_rewards, _, truncations, _ = agents.step(dict(zip(agents.agents, by_cell, strict=True)))
        padded = np.moveaxis(np.pad(grid, [(0, 0), *[(1, 1)] * (grid.ndim - 1)]), 0, -1)
        expected = [padded[*(slice(index, index + 3) for index in cell)] for cell in np.ndindex(grid.shape[1:])]
        assert_same([info["terminal_observation"] for info in infos[size:]] if truncated else patches[size:], expected)
        assert_same((list(observations.values()), agents.state()), (expected, grid))
        assert sum(agent_rewards.values()) == pytest.approx(reward, abs=1e-9)
        np.testing.assert_allclose(rewards[size:], list(agent_rewards.values()), rtol=1e-6)
        assert {*dones[size:], *truncations.values(), truncated} == {step == 4}
    assert all(info["TimeLimit.truncated"] for info in infos[size:])
    assert not agents.agents


def test_cell_reward_is_error_decrease_shared_within_radius():
    def compute_rewards(radius):
        env = CellVecEnv(
            GRID_IDS[0],
            target=np.ones((4, 4, 4)),
            target_size=4,
            grid_size=4,
            fire_rate=1,
            active_channels=4,
            reward_radius=radius,
        )
        env.reset()
        actions = np.zeros((16, 4), np.float32)
        actions[0, 1] = -0.5
        return env.step(actions)[1].reshape(4, 4) * 64

    assert_same(compute_rewards(0), np.pad([[-0.25]], (0, 3)))
    assert_same(compute_rewards(1), np.pad(np.full((2, 2), -0.0625), (0, 2)))


def test_dead_grid_terminates_only_its_cells():
    env = CellVecEnv(GRID_IDS[0], 2, fire_rate=1, **get_small_kwargs(GRID_IDS[0]))
    env.reset()
    _, _, dones, infos = env.step(np.float32([-1, 0]).repeat(64 * 5).reshape(-1, 5))
    assert dones.tolist() == [True] * 64 + [False] * 64
    assert not any(info.get("TimeLimit.truncated") for info in infos)


@pytest.mark.parametrize("env_id", PARALLEL_IDS)
def test_parallel_env_passes_pettingzoo_tests(env_id):
    parallel_api_test(pettingzoo.make("parallel", env_id, **get_small_kwargs(env_id)), num_cycles=8)
    parallel_seed_test(lambda: parallel_env(env_id, **get_small_kwargs(env_id)), num_cycles=1)


@pytest.mark.parametrize(
    "imports",
    ["import pettingzoo, nca_envs", "import nca_envs, pettingzoo", "import nca_envs.vector.parallel, pettingzoo"],
)
def test_pettingzoo_registry_contains_ids(imports):
    code = f"{imports}; assert pettingzoo.make('parallel', 'NCA/Grow-v0', max_cycles=7).max_cycles == 7"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_duel_matches_steward_env_until_attack():
    duel, single, steward_action = parallel_env("NCA/Substrate-v0", wounds=2), gym.make("NCA/Substrate-v0"), np.zeros(5)
    duel.reset(seed=2), single.reset(seed=2)
    for _ in range(20):
        observations, rewards, *_ = duel.step({"steward": steward_action, "attacker": 0})
        assert_same(
            (observations["steward"], rewards["steward"], -rewards["attacker"]),
            [*(step := single.step(steward_action))[:2], step[1]],
        )
    zone = int(observations["attacker"][8:24].argmax())
    damaged = duel.step({"steward": steward_action, "attacker": 1 + zone})[0]["attacker"]
    assert damaged[8 + zone] < 0.2 < single.step(steward_action)[0][7 + zone]
    assert damaged[7] == 0.5


@pytest.mark.parametrize("env_id", [GRID_IDS[0], "NCA/SubstrateAttack-v0"])
def test_invalid_actions_raise_and_preserve_state(env_id):
    env, twin = (gym.make_vec(env_id, 2, **get_small_kwargs(env_id)) for _ in range(2))
    env.reset(seed=0), twin.reset(seed=0)
    valid_actions = np.zeros(env.action_space.shape, env.action_space.dtype)
    for invalid_actions in (valid_actions[:1], np.stack([valid_actions[0] + 1, valid_actions[1] + np.nan])):
        with pytest.raises(ValueError, match="the action"):
            env.step(invalid_actions)
    assert data_equivalence(env.step(valid_actions), twin.step(valid_actions), exact=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CellVecEnv("NCA/Substrate-v0"), "a grid id or a Task"),
        (lambda: parallel_env("NCA/SubstrateAttack-v0"), "two-player game"),
        (lambda: BatchVecEnv("CartPole-v1"), "NCA/ ids"),
        (lambda: CellVecEnv(GRID_IDS[0], 10_000), "number of cells"),
        (lambda: CellVecEnv(GRID_IDS[0], active_channels=3), "active_channels"),
        (lambda: gym.make_vec(GRID_IDS[0], 10**7), "number of envs"),
        (lambda: BlueprintVecEnv(GRID_IDS[0], channels=8), "12 channels"),
    ],
)
def test_invalid_vector_env_argument_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()
