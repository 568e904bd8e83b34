"""A rule keeps its physics: in memory, in its file, in `GridPolicy` and in the surgeon's env."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from nca_envs import BatchVecEnv, GrowingPhysics, Physics, Setup, Task
from nca_policies import GridPolicy, GrowingRule, Record, load, save

ENV_ID = "NCA/Regenerate-v0"
SMALL = {"target_size": 8, "grid_size": 8, "channels": 4}
SETTINGS = {"fire_rate": 0.75, "max_update": 0.25, "torus": True, "state_noise": 0.01}


class TopRowDies(Physics):
    def alive(self, grids, inputs):
        mask = super().alive(grids, inputs)
        mask[:, :, 0] = False
        return mask


class NoiseTask(Task):
    shape = (4, 5, 5)

    def draw(self, rng):
        return Setup(rng.random(self.shape, np.float32), np.ones((1, 5, 5), np.float32))


class RuleWithCustomDefault(GrowingRule):
    def default_physics(self):
        return TopRowDies()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


def make_rule(channels=4):
    rule = GrowingRule(channels, hidden=8)
    generator = torch.Generator().manual_seed(0)
    for parameter in rule.parameters():
        torch.nn.init.normal_(parameter, std=0.3, generator=generator)
    return rule


def run_rollout(rule, **kwargs):
    grid = torch.rand(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    return rule.rollout(grid, 3, generator=torch.Generator().manual_seed(1), **kwargs)


@pytest.mark.parametrize("cls", [GrowingPhysics, Physics, TopRowDies])
@pytest.mark.parametrize("torus", [False, True])
def test_rollout_default_physics_matches_env(cls, torus):
    env = gym.make(ENV_ID, physics=cls, torus=torus, fire_rate=1, max_update=0.25, **SMALL)
    rule = make_rule().with_physics(env.unwrapped.task.physics)
    observation, _ = env.reset(seed=0)
    actual = rule.rollout(torch.tensor(observation)[None], 3)[0]
    for _ in range(3):
        observation = env.step(rule.predict(observation)[0])[0]
    np.testing.assert_allclose(actual.detach(), observation, atol=1e-5)


def test_with_physics_shares_weights_without_mutation():
    rule = make_rule()
    changed = rule.with_physics(Physics(**SETTINGS))
    assert changed.out.weight is rule.out.weight
    assert changed.physics.matches(Physics(**SETTINGS))
    assert changed.torus
    assert rule.physics.matches(GrowingPhysics())


def test_with_physics_equal_physics_returns_self():
    rule = make_rule().with_physics(Physics(**SETTINGS))
    assert rule.with_physics(Physics(**SETTINGS)) is rule


def test_with_physics_keeps_lower_rule_bound():
    rule = GrowingRule(max_update=0.5).with_physics(Physics(max_update=2))
    assert rule.max_update == 0.5
    assert rule.physics.max_update == 0.5


def test_rule_torus_and_bound_assignment_updates_physics():
    rule = make_rule()
    rule.physics = physics = Physics(fire_rate=1)
    rule.torus, rule.max_update = True, 2
    assert rule.physics.matches(Physics(fire_rate=1, torus=True, max_update=2))
    assert physics.matches(Physics(fire_rate=1))


def test_rollout_physics_class_gets_rule_settings():
    rule = make_rule().with_physics(GrowingPhysics(**SETTINGS))
    assert torch.equal(run_rollout(rule, physics=TopRowDies), run_rollout(rule, physics=TopRowDies(**SETTINGS)))


@pytest.mark.parametrize("cls", [GrowingPhysics, Physics])
def test_load_restores_built_in_physics(cls, path):
    rule = make_rule().with_physics(cls(**SETTINGS))
    save(rule, path)
    assert load(path).physics.matches(cls(**SETTINGS))
    assert torch.equal(run_rollout(load(path)), run_rollout(rule))


@pytest.mark.parametrize("kwargs", [{}, {"fire_rate": 1}, {"fire": torch.ones(3, 2, 1, 5, 5, dtype=torch.bool)}])
def test_rollout_custom_physics_from_file_raises(kwargs, path):
    save(make_rule().with_physics(TopRowDies(**SETTINGS)), path)
    save(load(path), path)
    with pytest.raises(ValueError, match="custom physics TopRowDies"):
        run_rollout(load(path), **kwargs)


def test_rollout_custom_physics_supplied_again_matches(path):
    rule = make_rule().with_physics(TopRowDies(**SETTINGS))
    save(rule, path)
    assert torch.equal(run_rollout(load(path), physics=TopRowDies), run_rollout(rule))


def test_load_keeps_custom_default_physics(path):
    save(RuleWithCustomDefault(4), path)
    assert type(load(path, rule=RuleWithCustomDefault).physics) is TopRowDies


@pytest.mark.parametrize("make_env", [gym.make, lambda env_id, **kwargs: BatchVecEnv(env_id, 1, **kwargs)])
def test_save_with_env_stores_env_physics(make_env, path):
    rule = make_rule()
    save(rule, path, env=make_env(ENV_ID, physics=Physics, **SETTINGS, **SMALL))
    assert load(path).physics.matches(Physics(**SETTINGS))
    assert load(path).record.make_env().unwrapped.task.physics.matches(Physics(**SETTINGS))
    assert not rule.torus


@pytest.mark.parametrize(
    "kwargs",
    [{"physics": Physics(**SETTINGS)}, {"physics": Physics, **SETTINGS}, {"physics": "always-alive", **SETTINGS}],
)
def test_record_holds_built_in_physics_as_data(kwargs):
    document = Record.of(gym.make(ENV_ID, **SMALL, **kwargs)).as_document()
    assert document["missing"] == []
    assert document["env_kwargs"]["physics"] == "always-alive"
    assert Record(**document).make_env().unwrapped.task.physics.matches(Physics(**SETTINGS))


@pytest.mark.parametrize("kwargs", [{"fire_rate": 1}, {"torus": False}])
def test_env_kwarg_contradicting_physics_instance_raises(kwargs):
    with pytest.raises(ValueError, match="contradicts the physics instance"):
        gym.make(ENV_ID, physics=Physics(**SETTINGS), **kwargs)


@pytest.mark.parametrize("physics", ["unknown", 3, dict])
def test_env_invalid_physics_raises(physics):
    with pytest.raises(ValueError, match="physics"):
        gym.make(ENV_ID, physics=physics)


def test_task_physics_class_is_instantiated():
    subclass_task = type("Subclass", (NoiseTask,), {"physics": TopRowDies})()
    assigned_task = NoiseTask()
    assigned_task.physics = TopRowDies
    for task in (subclass_task, assigned_task):
        env = gym.make(task.spec())
        env.reset(seed=0)
        assert env.step(np.zeros(task.shape, np.float32))[0].any((0, 2)).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("torus", [False, True])
@pytest.mark.parametrize(
    "make_env",
    [
        gym.make,
        lambda env_id, **kwargs: BatchVecEnv(env_id, 2, **kwargs),
        lambda env_id, **kwargs: make_vec_env(env_id, 2, env_kwargs=kwargs),
    ],
)
def test_grid_policy_follows_env_topology(make_env, torus, path):
    rule = make_rule()
    rule.torus = not torus
    env = make_env(ENV_ID, torus=torus, fire_rate=1, **SMALL)
    model = PPO(GridPolicy, env, n_steps=4, batch_size=4, policy_kwargs={"rule": rule})
    observation = np.random.default_rng(0).random((4, 8, 8), np.float32)
    expected = rule.with_physics(GrowingPhysics(torus=torus)).predict(observation)[0].clip(-1, 1)
    np.testing.assert_allclose(model.predict(observation, deterministic=True)[0], expected, atol=1e-6)
    save(model, path)
    assert load(path).physics.matches(GrowingPhysics(fire_rate=1, max_update=1, torus=torus))


def test_grid_policy_zip_keeps_torus(tmp_path):
    PPO(GridPolicy, gym.make(ENV_ID, torus=True, **SMALL), n_steps=4, batch_size=4).save(tmp_path / "model.zip")
    assert PPO.load(tmp_path / "model.zip").policy.rule.torus


def test_surgeon_rule_follows_env_topology():
    rule = make_rule(16)
    assert gym.make("NCA/Surgeon-v0", rule=rule, torus=True).unwrapped.operation.rule.torus
    assert not rule.torus
