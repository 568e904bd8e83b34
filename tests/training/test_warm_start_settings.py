"""Training gives a rule its env's physics, and a warm start keeps the settings that the rule was trained under."""

from functools import partial

import pytest

from nca_envs import GrowingPhysics, Physics
from nca_policies import GrowingRule, load, save
from nca_training import train
from nca_training.recipes import RECIPES
from nca_training.trainers.backpropagation import PoolTrainer

SMALL = {"target": "starfish", "target_size": 8, "updates": 1, "rollout": (2, 3), "pool_size": 4}
SETTINGS = {"fire_rate": 0.75, "max_update": 0.25, "torus": True, "state_noise": 0.01}
TORUS_RULE = GrowingRule().with_physics(GrowingPhysics(torus=True))


class CustomPhysics(GrowingPhysics):
    pass


def make_trainer(recipe="grow", **settings):
    return PoolTrainer(RECIPES[recipe].settings.changed(SMALL | settings))


def reload_rule(rule, directory):
    save(rule, directory / "agent.safetensors")
    return load(directory / "agent.safetensors")


@pytest.mark.parametrize(
    ("physics", "expected"),
    [
        (Physics, Physics(max_update=1)),
        ("always-alive", Physics(max_update=1)),
        (Physics(**SETTINGS), Physics(**SETTINGS)),
    ],
)
def test_train_stores_built_in_physics(physics, expected, tmp_path):
    run = train("grow", physics=physics, out=tmp_path / "run", progress=False, **SMALL)
    loaded = load(tmp_path / "run")
    assert run.agent.physics.matches(expected)
    assert loaded.physics.matches(expected)
    assert loaded.record.make_env().unwrapped.task.physics.matches(expected)


def test_train_physics_instance_replaces_registered_bound():
    assert make_trainer("regrow", physics=Physics(max_update=2)).task.physics.max_update == 2


def test_train_setting_contradicting_physics_instance_raises():
    with pytest.raises(ValueError, match="torus=True contradicts"):
        make_trainer(physics=Physics(), torus=True)


@pytest.mark.parametrize("cls", [GrowingPhysics, Physics])
def test_warm_start_keeps_physics_and_channels(cls, tmp_path):
    rule = reload_rule(make_trainer(physics=cls(**SETTINGS), channels=6).agent, tmp_path)
    task = make_trainer(rule=rule).agent.record.make_env().unwrapped.task
    assert task.physics.matches(cls(**SETTINGS))
    assert task.shape[0] == 6


def test_warm_start_explicit_settings_take_precedence():
    rule = make_trainer(physics=Physics(**SETTINGS)).agent
    trainer = make_trainer(rule=rule, torus=False, state_noise=0, physics=GrowingPhysics)
    assert trainer.agent.physics.matches(GrowingPhysics(fire_rate=0.75, max_update=0.25))


def test_warm_start_on_other_id_uses_its_registered_bound():
    assert make_trainer("regrow", rule=make_trainer().agent).agent.max_update == 32


def test_warm_start_from_reference_keeps_torus():
    assert make_trainer(rule=f"{__name__}:TORUS_RULE").task.physics.torus


def test_warm_start_keeps_custom_physics():
    rule = make_trainer(physics=CustomPhysics, torus=True).agent
    assert make_trainer(rule=rule).task.physics.matches(CustomPhysics(max_update=1, torus=True))


def test_warm_start_custom_physics_from_file_must_be_supplied(tmp_path):
    rule = reload_rule(make_trainer(physics=CustomPhysics(**SETTINGS)).agent, tmp_path)
    with pytest.raises(ValueError, match="custom physics CustomPhysics"):
        make_trainer(rule=rule)
    assert make_trainer(rule=rule, physics=CustomPhysics).task.physics.matches(CustomPhysics(**SETTINGS))


def test_warm_start_keeps_seed_heading(tmp_path):
    rule = reload_rule(make_trainer(perception="steerable").agent, tmp_path)
    assert make_trainer(rule=rule).task.seed_heading


def test_warm_start_keeps_morphogen():
    assert make_trainer(rule=load("grow-morphogen-ppo")).task.input_channels == 2


@pytest.mark.parametrize("rule", [GrowingRule(perception="steerable"), partial(GrowingRule, perception="steerable")])
def test_train_untrained_steerable_rule_gets_seed_heading(rule):
    assert make_trainer(rule=rule).task.seed_heading
