"""`info` has the same keys and types at reset and at every step."""

import gymnasium as gym
import numpy as np
import pytest

from nca_envs import ENV_IDS, PARALLEL_IDS, BatchVecEnv, CellVecEnv, SquaredError, parallel_env
from tests.envs.small_envs import get_small_kwargs, play_idle_episode, sample_actions

STEP_COUNT = 12  # More than two episodes.
# Stable-Baselines3's protocol adds these to the env's own keys.
SB3_KEYS = {"episode", "terminal_observation", "TimeLimit.truncated"}


def get_schema(info):
    return frozenset((key, type(value), getattr(value, "dtype", None)) for key, value in info.items())


def collect_idle_infos(env_id, **env_kwargs):
    return play_idle_episode(gym.make(env_id, **get_small_kwargs(env_id) | env_kwargs))


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_info_schema_is_constant_in_single_env(env_id):
    assert len({get_schema(info) for info in collect_idle_infos(env_id)}) == 1


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_info_schema_is_constant_in_vector_env(env_id):
    env, rng = gym.make_vec(env_id, 3, **get_small_kwargs(env_id)), np.random.default_rng(0)
    infos = [env.reset(seed=0)[1]]
    infos += [env.step(sample_actions(env.single_action_space, 3, rng))[4] for _ in range(STEP_COUNT)]
    assert len({get_schema(info) for info in infos}) == 1


@pytest.mark.parametrize(
    ("view", "env_id"), [*((BatchVecEnv, env_id) for env_id in ENV_IDS), (CellVecEnv, "NCA/Regenerate-v0")]
)
def test_info_schema_is_constant_in_sb3_env(view, env_id):
    env = view(env_id, 2, **get_small_kwargs(env_id))
    env.seed(0)
    env.reset()
    infos = [env.reset_infos[0]]
    actions = np.zeros((env.num_envs, *env.action_space.shape), env.action_space.dtype)
    infos += [env.step(actions)[3][0] for _ in range(STEP_COUNT)]
    assert len({get_schema({key: info[key] for key in info.keys() - SB3_KEYS}) for info in infos}) == 1


@pytest.mark.parametrize("env_id", PARALLEL_IDS)
def test_info_schema_is_constant_in_parallel_env(env_id):
    env = parallel_env(env_id, **get_small_kwargs(env_id))
    infos = [env.reset(seed=0)[1]]
    actions = {agent: np.zeros(space.shape, space.dtype) for agent, space in env.action_spaces.items()}
    while env.agents:
        infos.append(env.step(actions)[4])
    assert len({tuple(map(get_schema, by_agent.values())) for by_agent in infos}) == 1


def test_info_keeps_custom_metric_that_is_nan():
    class NanMetric(SquaredError):
        def figures(self, grids, targets):
            return {"custom": np.full(len(grids), np.nan)}

    assert np.isnan(collect_idle_infos("NCA/Regenerate-v0", objective=NanMetric())[0]["custom"])


def test_damaged_is_true_from_wound_step():
    infos = collect_idle_infos("NCA/Regenerate-v0", wound_step=3)
    assert [info["damaged"] for info in infos] == [False] * 3 + [True] * 3


def test_damaged_is_false_after_goal_change():
    infos = collect_idle_infos("NCA/Morph-v0", start="target", wound_step=2, switch_step=4)
    assert [info["damaged"] for info in infos] == [False, False, True, True, False, False]


def test_recovery_is_zero_before_damage():
    infos = collect_idle_infos("NCA/Regrow-v0", wound_step=3)
    assert [info["recovery"] for info in infos[:3]] == [0, 0, 0]


def test_info_has_no_recovery_without_damage():
    assert collect_idle_infos("NCA/Grow-v0")[-1].keys() == {"error", "alive", "score"}
