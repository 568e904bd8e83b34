import copy
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import DQN, PPO

from nca_envs import Physics, PictureTask
from nca_envs.surgeon.rule import FrozenRule
from nca_policies import GrowingRule

SURGEON = "NCA/Surgeon-v0"


class IdleRule:
    """A rule that returns zero updates and records its `state` and `episode_start` arguments."""

    def __init__(self):
        self.calls = []

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        self.calls.append((state, episode_start.tolist()))
        return np.zeros_like(observation[:, :16]), len(self.calls)


def make_reset_env(seed=0, **kwargs):
    env = gym.make(SURGEON, **kwargs)
    env.reset(seed=seed)
    return env, env.unwrapped.episodes.organisms.grids[0]


def test_frozen_rule_matches_growing_rule():
    frozen = FrozenRule()
    torch_rule = GrowingRule.from_arrays(*frozen.weights)
    grids = np.random.default_rng(0).normal(0, 0.5, (2, 16, 5, 7)).astype(np.float32)
    np.testing.assert_allclose(frozen.predict(grids)[0], torch_rule.predict(grids)[0], atol=2e-5)

    # The env evaluates the frozen rule on a subset of cells, and any other rule on all cells.
    (frozen_env, frozen_grid), (torch_env, torch_grid) = (
        make_reset_env(stray_rate=0.5),
        make_reset_env(stray_rate=0.5, rule=torch_rule),
    )
    for action in (0, 6, 0, 1, 0):
        assert frozen_env.step(action)[1] == pytest.approx(torch_env.step(action)[1], abs=1e-5)
    np.testing.assert_allclose(frozen_grid, torch_grid, atol=1e-3)


def test_uncut_organism_stays_healthy_only_without_strays():
    env, _ = make_reset_env(stray_rate=0)
    assert min(env.step(0)[1] for _ in range(100)) > 0.9

    env, grid = make_reset_env()
    while not (step := env.step(0))[2]:
        assert not step[3]
    assert step[1] == step[4]["health"] == 0
    assert step[4]["strays"] > 0
    assert grid[3].sum() > 1.5 * env.unwrapped.operation.task.target[3].sum()


def test_cut_matches_specified_observation_and_reward():
    env, grid = make_reset_env(rule=IdleRule(), stray_rate=0, cut_cost=0.25)
    target = PictureTask(grid_size=44).target
    assert env.step(0)[1] == pytest.approx(1, abs=1e-3)
    before = grid.copy()

    observation, reward, _, _, info = env.step(1 + 4 * 1 + 2)
    rows, cols = np.indices((44, 44))
    disc = np.hypot(rows - 16, cols - 27) <= 9
    assert before[3][disc].any()
    assert not grid[:, disc].any()
    far = np.hypot(rows - 16, cols - 27) > 11
    np.testing.assert_array_equal(grid[:, far], before[:, far])
    health = 1 - ((grid[:4] - target) ** 2).sum() / (target**2).sum()
    assert (reward, info["health"], info["cuts"]) == pytest.approx((0.75 * health, health, 1))
    assert info["score"] == pytest.approx((1 + reward) / 100, abs=1e-4)
    np.testing.assert_allclose(observation[0], 255 * (grid[:3].mean(0) + grid[3]) / 2, atol=0.51)


def test_strays_start_at_stray_rate_outside_body():
    env, grid = make_reset_env(rule=IdleRule(), stray_rate=0.3, rule_steps=1)
    body = np.argwhere(grid[3] > 0.1)
    strays = [env.step(0)[4]["strays"] for _ in range(100)][-1]
    seeds = np.argwhere(grid[15] == 1)
    assert 18 < strays < 42
    assert strays - 2 <= len(seeds) <= strays
    assert np.abs(seeds[:, None] - body).max(2).min() >= 3
    assert len({*map(tuple, seeds // 22)}) == 4


def test_custom_rule_receives_recurrent_state():
    env, _ = make_reset_env(rule=IdleRule(), rule_steps=2, target="starfish", morphogen=True)
    env.step(0)
    assert env.unwrapped.operation.rule.calls == [(None, [True]), (1, [False])]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"rule": "regenerate-bptt"}, "nca_policies.load"),
        ({"channels": 12}, "custom `rule`"),
        ({"damage": "disc"}, "cuts"),
        ({"zones": 17}, "zones"),
        ({"stray_rate": 2}, "stray_rate"),
        ({"grid_size": 6, "target_size": 6}, "must leave room"),
        ({"strays": 1}, "strays"),
        ({"grid_size": (40, 50)}, "one side"),
        ({"torus": True}, "`torus` must be False"),
    ],
)
def test_invalid_kwarg_raises(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gym.make(SURGEON, **kwargs)


def test_portable_kwargs_recreate_built_in_physics():
    kwargs = gym.make(SURGEON, physics=Physics(fire_rate=0.25)).unwrapped.portable_kwargs
    physics = gym.make(SURGEON, **json.loads(json.dumps(kwargs))).unwrapped.operation.task.physics
    assert (type(physics), physics.fire_rate) == (Physics, 0.25)


def test_portable_kwargs_omit_default_and_custom_physics():
    custom = type("CustomPhysics", (Physics,), {})
    assert gym.make(SURGEON).unwrapped.portable_kwargs == {}
    assert gym.make(SURGEON, physics=custom).unwrapped.portable_kwargs == {}


def test_invalid_action_raises_and_preserves_episode():
    env, _ = make_reset_env()
    twin = copy.deepcopy(env)
    for action in (17, -1, 0.5, [1]):
        with pytest.raises(ValueError, match="the action must"):
            env.step(action)
    assert data_equivalence(env.step(3), twin.step(3), exact=True)


@pytest.mark.parametrize("policy", ["CnnPolicy", "MlpPolicy"])
def test_sb3_policies_accept_env_unwrapped(policy):
    model = PPO(policy, SURGEON, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    assert all(weights.isfinite().all() for weights in model.policy.parameters())
    # DQN's default buffer holds a million such transitions.
    buffer = DQN(policy, SURGEON, buffer_size=1).replay_buffer
    assert sum(array.nbytes for array in vars(buffer).values() if isinstance(array, np.ndarray)) < 4000
