"""An agent has the same meaning on every path: `rollout`, `predict` in the env, `evaluate` and `film`."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from nca_envs import GrowingPhysics, Physics, PictureTask
from nca_envs.grid.objective import SquaredError
from nca_policies import GrowingRule, load, save
from nca_training import evaluate, film, train

ENV_ID = "NCA/Regenerate-v0"
SEED = 7
STEP_COUNT = 6


class DecayingPhysics(GrowingPhysics):
    def step(self, grids, updates, fire, inputs):
        return 0.99 * super().step(grids, updates, fire, inputs)


class DoubledError(SquaredError):
    def error_shares(self, grids, targets):
        return 2 * super().error_shares(grids, targets)


def erase_left_half(target, rng):
    return np.indices(target.shape[1:])[1] < target.shape[2] // 2


def make_rolled_start(target, rng):
    """The body crosses the grid's edge, where a torus matters."""
    return np.roll(np.concatenate([target, target[3:].repeat(12, 0)]), target.shape[-1] // 2, -1)


CUSTOM_PARTS = {"damage": erase_left_half, "start": make_rolled_start, "objective": DoubledError()}


def sample_env_kwargs(rng):
    """Return env kwargs, and the subset of them that is custom code."""
    env_kwargs = {
        "torus": bool(rng.integers(2)),
        "state_noise": float(rng.choice([0, 0.02])),
        "physics": [GrowingPhysics, Physics, DecayingPhysics][rng.integers(3)],
    }
    custom_kwargs = {name: part for name, part in CUSTOM_PARTS.items() if rng.random() < 0.35}
    if env_kwargs["physics"] is DecayingPhysics:
        custom_kwargs["physics"] = DecayingPhysics
    return env_kwargs | custom_kwargs, custom_kwargs


def randomize_weights(rule, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in rule.parameters():
            parameter.copy_(0.03 * torch.randn(parameter.shape, generator=generator))
    return rule


def make_case(case_index, path):
    """Save an agent to `path`. Return the trained agent if any, its env, and the kwargs that its file needs."""
    rng = np.random.default_rng(case_index)
    env_kwargs, custom_kwargs = sample_env_kwargs(rng)
    env_kwargs = {"target_size": 8, "grid_size": 8, "damage": "disc"} | env_kwargs
    task_kwargs = {"fire_rate": float(rng.choice([0.3, 1])), "morphogen": bool(rng.integers(2))}
    if case_index % 3 == 0:  # An untrained rule, saved with an env.
        env = gym.make(ENV_ID, max_episode_steps=24, **env_kwargs, **task_kwargs)
        rule = GrowingRule(env.observation_space.shape[0])
        rule.input_channels = env.unwrapped.task.input_channels
        save(randomize_weights(rule, case_index), path, env=env)
        return None, env, custom_kwargs
    if case_index % 3 == 1:  # Trained with the recipe's settings.
        env, settings = gym.make(ENV_ID, **env_kwargs), env_kwargs
    else:  # Trained on a task.
        task = PictureTask(**env_kwargs, **task_kwargs)
        env, settings, custom_kwargs = gym.make(task.spec()), {"task": task}, {"env": task}
    agent = train("regenerate", updates=1, rollout=(2, 3), pool_size=8, progress=False, **settings).agent
    save(randomize_weights(agent, case_index), path)
    return agent, env, custom_kwargs


def play_episode(agent, env):
    observation, info = env.reset(seed=SEED)
    observations, done = [observation], False
    while not done:
        observation, _, terminated, truncated, info = env.step(agent.predict(observation)[0])
        observations.append(observation)
        done = terminated or truncated
    return np.stack(observations), info["score"]


def assert_rollout_matches_env(agent, env):
    task = env.unwrapped.task
    physics = task.physics
    observation = env.reset(seed=SEED)[0][None]
    start, inputs = np.split(observation, [task.shape[0]], 1)
    rng = np.random.default_rng(SEED)
    fire = rng.random((STEP_COUNT, 1, 1, *task.shape[1:])) < physics.fire_rate
    noise = rng.standard_normal((STEP_COUNT, *start.shape), np.float32)
    expected = start.copy()
    for step in range(STEP_COUNT):
        physics.advance(expected, agent.predict(np.concatenate([expected, inputs], 1))[0], fire[step], inputs)
        expected = physics.perturb(expected, noise[step])

    def run_rollout(**kwargs):
        with torch.no_grad():
            return agent.rollout(torch.from_numpy(start), STEP_COUNT, inputs=torch.from_numpy(inputs), **kwargs)

    actual = run_rollout(fire=torch.from_numpy(fire), noise=torch.from_numpy(noise) if physics.state_noise else None)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    # Without `fire`, the masks are drawn at the rule's own fire rate.
    torch.testing.assert_close(
        run_rollout(generator=torch.Generator().manual_seed(0)),
        run_rollout(generator=torch.Generator().manual_seed(0), physics=physics),
    )


@pytest.mark.parametrize("case_index", range(24))
def test_all_paths_agree_in_memory_and_from_file(case_index, tmp_path):
    path = tmp_path / "agent.safetensors"
    trained, env, custom_kwargs = make_case(case_index, path)
    loaded = load(path)
    expected_states, expected_score = play_episode(loaded, env)

    sources = [(path, custom_kwargs), (loaded, custom_kwargs)] + ([] if trained is None else [(trained, {})])
    for source, kwargs in sources:
        recording = film(source, seed=SEED, **kwargs)
        np.testing.assert_allclose(recording.states, expected_states[:, :16], atol=1e-5)
        report = evaluate(source, episodes=1, seed=SEED, families=(), progress=False, **kwargs)
        assert report.result["score"] == pytest.approx(expected_score, abs=1e-5)

    if custom_kwargs:
        with pytest.raises(ValueError, match=next(iter(custom_kwargs))):
            film(path)
    if isinstance(env.unwrapped.task.physics, DecayingPhysics):
        loaded = loaded.with_physics(env.unwrapped.task.physics)
    for agent in filter(None, (loaded, trained)):
        assert_rollout_matches_env(agent, env)
