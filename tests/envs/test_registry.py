"""Properties of every registered id."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from stable_baselines3.common.env_checker import check_env as check_for_sb3

from nca_envs import ENV_IDS, PARALLEL_IDS, BatchVecEnv, parallel_env
from tests.envs import frozen

every_id = pytest.mark.parametrize("env_id", ENV_IDS)
every_grid_id = pytest.mark.parametrize(
    "env_id", [name for name in ENV_IDS if not ("Substrate" in name or "Surgeon" in name)]
)
# SB3 treats any 3-D Box as an image, and warns that a 4-D one is unconventional. Both checkers recommend actions
# within ±1. Gymnasium warns about a -v0 that has a -v1.
EXPECTED_WARNINGS = (
    "is an image but",
    "unconventional shape",
    "minimal resolution",
    "symmetric and normalized",
    "Substrate-v0 is out of date",
)


def take_random_steps(env, steps, seed=0):
    rng = np.random.default_rng(seed)
    if isinstance(env.action_space, gym.spaces.Discrete):
        return [env.step(rng.integers(env.action_space.n)) for _ in range(steps)]
    return [env.step(rng.normal(0, 0.1, env.action_space.shape).astype(np.float32)) for _ in range(steps)]


def run_python(code):
    environment = os.environ | {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True, env=environment
    ).stdout


@every_id
@pytest.mark.parametrize("checker", [check_env, check_for_sb3])
def test_env_checkers_pass(env_id, checker):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checker(gym.make(env_id).unwrapped)
    assert [str(w.message) for w in caught if not any(text in str(w.message) for text in EXPECTED_WARNINGS)] == []


@pytest.mark.parametrize(
    ("make_env", "env_id"),
    [
        *((make_env, env_id) for make_env in (gym.make, gym.make_vec, BatchVecEnv) for env_id in ENV_IDS),
        *((parallel_env, env_id) for env_id in PARALLEL_IDS),
    ],
)
def test_unknown_kwarg_raises_type_error_and_value_error(make_env, env_id):
    with pytest.raises(TypeError, match=r"got an unexpected keyword argument 'frameskip' .*'channels'") as raised:
        make_env(env_id, frameskip=1)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("keyword", ["inherit_prob", "mutate_prob"])
def test_steward_rejects_kwarg_that_action_sets(keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}' .the action sets"):
        gym.make("NCA/Substrate-v1", **{keyword: 0.5})


@every_id
def test_episode_is_determined_by_seed(env_id):
    def play_episode(seed):
        env = gym.make(env_id)
        return env.reset(seed=seed), take_random_steps(env, 20)

    assert data_equivalence(play_episode(3), play_episode(3), exact=True)
    assert not data_equivalence(play_episode(3), play_episode(4))


@every_id
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_env_copy_continues_identically(env_id, duplicate):
    env = gym.make(env_id)
    env.reset(seed=1)
    take_random_steps(env, 10)
    clone = duplicate(env)
    assert data_equivalence(
        (take_random_steps(env, 20), env.reset()), (take_random_steps(clone, 20), clone.reset()), exact=True
    )


@every_grid_id
def test_invalid_input_raises_and_leaves_episode_unchanged(env_id):
    env = gym.make(env_id)
    env.reset(seed=1)
    take_random_steps(env, 3)
    clone, shape = copy.deepcopy(env), env.action_space.shape
    invalid = np.zeros(shape, np.float32)
    invalid[2, 3, 4] = np.nan  # In three dimensions, a whole column.
    for action, message in [
        (invalid, r"NaN at \(2, 3, 4(, 0)?\)"),
        (invalid[:4], "shape"),
        (np.full(shape, np.inf), "infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            env.step(action)
    for options, message in [({"gird": 1}, "gird"), ({"grid": invalid}, "NaN"), ({"grid": np.full(shape, 33)}, "±32")]:
        with pytest.raises(ValueError, match=message):
            env.unwrapped.reset(seed=9, options=options)
    assert data_equivalence(
        (take_random_steps(env, 20), env.reset()), (take_random_steps(clone, 20), clone.reset()), exact=True
    )


@every_grid_id
def test_env_does_not_alias_caller_arrays(env_id):
    env = gym.make(env_id)
    grid = np.full(env.action_space.shape, 0.5, np.float32)
    observation, _ = env.reset(seed=0, options={"grid": grid})
    expected = grid * env.unwrapped.episodes.alive()  # A step clears a maze's walls.
    observation[:] = grid[:] = 0
    assert expected.any()
    np.testing.assert_array_equal(env.step(grid)[0][: len(grid)], expected)


@every_id
def test_env_renders_and_spec_serializes(env_id):
    env = gym.make(env_id, render_mode="rgb_array")
    env.reset(seed=0)
    frame = env.render()
    assert frame.dtype == np.uint8
    assert frame.shape[2] == 3
    assert frame.min() < frame.max()
    assert gym.envs.registration.EnvSpec.from_json(env.spec.to_json()).id == env_id


@pytest.mark.parametrize(
    ("env_id", "steps", "shape", "bound"),
    [
        ("NCA/Regenerate-v0", 64, (16, 32, 32), 1),
        ("NCA/Grow-v0", 64, (16, 32, 32), 1),
        ("NCA/Persist-v0", 512, (16, 32, 32), 1),
        ("NCA/Regrow-v0", 256, (16, 72, 72), 32),
        ("NCA/Morph-v0", 192, (16, 32, 32), 1),
        ("NCA/Regenerate3D-v0", 64, (16, 22, 18, 15), 1),
        ("NCA/Pattern-v0", 35, (16, 16, 16), 32),
        ("NCA/Texture-v0", 128, (16, 48, 48), 1),
    ],
)
def test_id_has_frozen_time_limit_and_action_space(env_id, steps, shape, bound):
    env = gym.make(env_id)
    assert (env.spec.max_episode_steps, env.action_space) == (steps, gym.spaces.Box(-bound, bound, shape))


@every_id
def test_id_matches_recording_of_first_release(env_id):
    recorded = np.load(Path(__file__).parents[1] / "fixtures" / "frozen-ids.npz")[env_id.removeprefix("NCA/")]
    np.testing.assert_allclose(frozen.record_episodes(env_id), recorded, rtol=1e-6, atol=1e-9)


def test_import_leaves_audio_driver_and_meta_path_unchanged():
    code = """
import os, sys, gymnasium
os.environ["SDL_AUDIODRIVER"], finders = "mine", list(sys.meta_path)
import nca_envs
print(os.environ["SDL_AUDIODRIVER"], sys.meta_path == finders)
"""
    assert run_python(code).split() == ["mine", "True"]


def test_prefixed_id_needs_no_import_and_loads_no_torch():
    code = """
import sys, gymnasium as gym
env = gym.make("nca_envs:NCA/Regenerate-v0")
env.reset(); env.step(env.action_space.sample())
print(sorted({"torch", "stable_baselines3", "nca_policies", "nca_training"} & set(sys.modules)))
"""
    assert run_python(code).strip() == "[]"


def test_human_render_mode_opens_window():
    code = """
import gymnasium as gym, pygame
env = gym.make("nca_envs:NCA/Regenerate-v0", render_mode="human")
env.reset(); env.step(env.action_space.sample() * 0)
print(len({tuple(c) for c in pygame.surfarray.array3d(pygame.display.get_surface()).reshape(-1, 3)}))
"""
    assert int(run_python(code).split()[-1]) > 100
