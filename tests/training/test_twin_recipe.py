from pathlib import Path

import gymnasium as gym
import pytest
import torch

from nca_envs import TwinVecEnv
from nca_policies import TwinGradient, load
from nca_training import Callback, train

NAME = "regenerate-env-reward"
SMALL = {"target_size": 6, "grid_size": 8}


@pytest.mark.parametrize(("env", "damage"), [("NCA/Regenerate-v0", ["disc"]), ("NCA/Grow-v0", [])])
def test_twin_recipe_saves_rule_for_registered_env(nca, logged, env, damage):
    nca(f"train {NAME} --env {env} --damage {' '.join(damage)} --steps 1 --horizon 64 --grids 1 --widths 4 --out run")
    rule = load("run")
    recorded_env = rule.record.make_env()
    assert recorded_env.observation_space == gym.make(env).observation_space
    assert rule.predict(recorded_env.reset()[0])[0] in recorded_env.action_space
    assert rule.record.trained_on == damage
    assert {"nca/score", "episode", "train/learning_rate"} <= logged("run")


def test_twin_recipe_matches_twin_gradient_defaults():
    run = train(NAME, steps=2000, progress=False, **SMALL)
    model = TwinGradient("MlpPolicy", TwinVecEnv("NCA/Regenerate-v0", **SMALL), seed=0)
    model.learn(run.total)
    assert torch.equal(run.agent.layers[-1].weight, model.policy.action_net.weight)


def test_twin_recipe_resume_continues_lr_schedule(tmp_path):
    class Interrupt(Callback):
        def on_progress(self, run, status):
            if run.done > 0.5 * run.total:
                raise KeyboardInterrupt

    settings = {"steps": 36, "grids": 1, "twins": 3, "widths": (4,), "progress": False, **SMALL}
    uninterrupted = train(NAME, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(NAME, out=tmp_path / "cut", checkpoint_seconds=0, callbacks=[Interrupt()], **settings)
    resumed = train(NAME, resume=tmp_path / "cut", progress=False)
    assert [row["learning_rate"] for row in resumed.history] == [row["learning_rate"] for row in uninterrupted.history]


def test_twin_recipe_warm_start_continues_from_parent_and_adds_its_cost():
    parent = load(NAME)
    run = train(NAME, rule=parent, steps=128, progress=False, **SMALL)
    assert 0 < (run.agent.layers[0].weight - parent.layers[0].weight).abs().max() < 1e-3
    assert run.history[0]["learning_rate"] == pytest.approx(4e-4 / 50)
    assert run.agent.record.training["env_steps"] == parent.record.training["env_steps"] + 128


@pytest.mark.slow
def test_twin_recipe_second_stage_matches_documented_arguments():
    run = train(NAME, rule=load(NAME), steps=7680, grids=1, twins=3, horizon=16, seed=1, progress=False)
    view = TwinVecEnv("NCA/Regenerate-v0", 1, twins=3, horizon=16, extend_probability=0.85)
    model = TwinGradient("MlpPolicy", view, 4e-4, visible_noise=0.008, hidden_noise=0.015, clip_ratio=3, seed=1)
    model.load_rule(load(NAME))
    model.learn(run.total)
    assert torch.equal(run.agent.layers[-1].weight, model.policy.action_net.weight)


def test_twin_recipe_rule_reference_selects_second_stage_defaults(nca):
    Path("twin_parent.py").write_text(f"from nca_policies import load\nrule = load({NAME!r})\n")
    nca(f"train {NAME} --rule twin_parent:rule --steps 1 --clip-ratio 2 --target-size 6 --grid-size 8 --out run")
    training = load("run").record.training
    assert training["recipe"]["extend_probability"] == 0.85
    assert training["recipe"]["clip_ratio"] == 2
    assert training["parents"][0]["recipe"] == NAME
