"""Training and evaluating with several goals, rotated seeds, three dimensions and large targets."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO

from nca_envs import BatchVecEnv, BlueprintVecEnv, CellVecEnv, PictureTask
from nca_envs.grid.episodes import GridEpisodes
from nca_policies import GridPolicy, load, save
from nca_training import Callback, evaluate, film, train
from nca_training.evaluation.long_horizon import advance_episodes, measure_overgrowth
from nca_training.evaluation.player import Player
from nca_training.evaluation.summary import summarize_long_horizon
from tests.training.conftest import have_equal_weights

TRAINING_KWARGS = {"updates": 2, "rollout": (2, 4), "progress": False}
EVALUATION_KWARGS = {"episodes": 2, "stability_steps": 3, "failure_steps": 0, "progress": False}


class InterruptError(Exception):
    pass


class StopAt(Callback):
    def __init__(self, update):
        self.update = update

    def on_progress(self, run, status):
        if run.done == self.update:
            raise InterruptError


class LateOvergrowthAgent:
    """Writes the gecko. If the damage removed `cell`, it adds an overgrowth 60 steps later."""

    def __init__(self, cell):
        self.cell = cell
        self.target = PictureTask().target

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        is_damaged = observation[:, 3][:, *self.cell] == 0
        ages = np.zeros(len(observation)) if state is None else state
        ages = ages + (is_damaged | (ages > 0))
        goals = np.stack([self.target] * len(observation))
        goals[ages > 60, :, 14:18] = 1
        updates = np.zeros_like(observation)
        updates[:, :4] = goals - observation[:, :4]
        return updates, ages


def test_evaluate_counts_late_failures_and_films_worst_episode():
    options = {"env": "NCA/Regenerate-v0", "families": ["disc"], "episodes": 9, "probes": False, "progress": False}
    report = evaluate(LateOvergrowthAgent((16, 16)), failure_steps=120, **options)
    env = gym.make("NCA/Regenerate-v0")
    cell_damaged = []
    for seed in range(10**6, 10**6 + 9):
        env.reset(seed=seed)
        cell_damaged.append([env.step(np.zeros((16, 32, 32)))[0] for _ in range(16)][-1][3, 16, 16] == 0)
    disc = report.result["families"]["disc"]
    assert 0 < sum(cell_damaged) < 5
    assert disc["score"] > 0.99
    assert [residual > 0.05 for residual in disc["late_residuals"]] == cell_damaged
    assert report.result["failures"] == disc["overgrown"] == np.mean(cell_damaged)
    assert cell_damaged[report.result["filmed"]["worst"]["seed"] - 10**6]
    assert (report.films["worst"][-1] != report.films["typical"][-1]).any()
    table = next(table for table in report.tables if table.title == "120 steps after damage")
    assert table.rows[0][:3] == ["disc", "9", f"{np.mean(cell_damaged):.1%}"]
    assert "The worst episode beside a typical one" in report._repr_html_()


def test_long_horizon_metrics_match_hand_computed_values():
    summary = summarize_long_horizon(np.array([0.01, 0.05, 0.06, 2]), np.array([0, 0, 0.04, 1.5]), np.arange(4) > 1)
    assert (summary["failures"], summary["overgrown"], summary["late_residual"]) == (0.5, 0.25, pytest.approx(0.055))
    episodes = GridEpisodes(
        PictureTask(target=np.ones((4, 4, 4)), target_size=4, grid_size=12), [np.random.default_rng()]
    )
    episodes.grids[0, 3, 5, :4] = 1  # The last of these cells is adjacent to the target.
    assert measure_overgrowth(episodes).tolist() == [3 / 16]


@pytest.mark.parametrize("name", ["regenerate-bptt", "regenerate-ppo", "morph-bptt", "regenerate3d-bptt"])
def test_advance_episodes_matches_stepping(name, monkeypatch):
    rule = load(name)
    task = rule.record.make_env().unwrapped.task
    task.switch_step = task.switch_step and 2
    task.wound_step = 3
    stepped, advanced = (Player.on_grids(rule, GridEpisodes(task, [np.random.default_rng(0)])) for _ in range(2))
    stepped.play(75)
    advanced.play(5)
    monkeypatch.delattr(Player, "step")
    advance_episodes(advanced, 70)
    np.testing.assert_allclose(advanced.episodes.grids, stepped.episodes.grids, atol=1e-3)
    assert advanced.episodes.errors == pytest.approx(stepped.episodes.errors, rel=0.01)
    assert advanced.episodes.steps == 75


def test_pretrained_morph_3d_and_isotropic_rules_reach_targets():
    morph = film("morph-bptt", seed=3)
    assert morph.infos[63]["goal"] != morph.infos[-1]["goal"]
    assert morph.infos[63]["score"] > 0.9
    assert morph.infos[-1]["score"] > 0.9
    assert film("regenerate3d-bptt", seed=3, every=32).infos[-1]["score"] > 0.9
    assert all(film("isotropic-bptt", angle=angle, every=64).infos[-1]["score"] > 0.9 for angle in (20, 245))


def test_train_morph_stores_goal_images_in_agent(nca, tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (4, 4), name).save(f"{name}.png")
    nca("train morph --target red.png blue.png --target-size 4 --grid-size 8 10 --rollout 2 3 --updates 2 --out run")
    for name in ("red", "blue"):
        (tmp_path / f"{name}.png").unlink()
    task = load("run").record.make_env().unwrapped.task
    assert [goal.name for goal in task.goals] == ["red", "blue"]
    assert task.shape == (16, 8, 10)
    assert task.goals[1].target[:, 4, 5].tolist() == [0, 0, 1, 1]


def test_pool_switches_goals_and_applies_early_damage():
    class RecordStages(Callback):
        stages = set()  # noqa: RUF012

        def on_progress(self, run, status):
            pool = run.trainer.pool
            self.stages |= set(pool.stages)
            for target, inputs in zip(pool.targets, pool.inputs, strict=True):
                assert (target.numpy() == run.trainer.task.goals[inputs[:, 0, 0].argmax()].target).all()

    settings = {"updates": 6, "pool_size": 4, "learning_rate": 1e-6, "restart_share": 0, "progress": False}
    train("morph", rule=load("morph-bptt"), rollout=(60, 60), young_wounds=0, callbacks=[RecordStages()], **settings)
    assert "changing" in RecordStages.stages
    run = train("regenerate", rule=load("regenerate-bptt"), young_wounds=1, **settings | {"updates": 1})
    assert run.trainer.pool.stages == ["wounded"] * 4


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "size"), [("morph", 6), ("isotropic", 10), ("regenerate3d", 6)])
def test_resume_matches_uninterrupted_run_and_evaluates(tmp_path, recipe, size):
    settings = {
        "target_size": size,
        "updates": 6,
        "batch_size": 1,
        "pool_size": 2,
        "rollout": (3, 5),
        "progress": False,
    }
    train(recipe, out=tmp_path / "whole", **settings)
    with pytest.raises(InterruptError):
        train(recipe, out=tmp_path / "cut", checkpoint_seconds=0, callbacks=[StopAt(3)], **settings)
    train(recipe, resume=tmp_path / "cut", progress=False)
    assert have_equal_weights(tmp_path / "cut", tmp_path / "whole")
    result = evaluate(tmp_path / "cut", families=["disc"], **EVALUATION_KWARGS).result
    assert {"during growth", "state noise 0.03"} < result["probes"].keys()
    assert ("turned_seeds" in result) == (recipe == "isotropic")


def test_train_steerable_rule_with_any_rotation_objective():
    run = train(
        "isotropic", perception="steerable", seed_points=1, objective="any-rotation", target_size=8, **TRAINING_KWARGS
    )
    task = run.agent.record.make_env().unwrapped.task
    assert task.seed_heading
    assert type(task.objective).__name__ == "AnyRotation"
    assert run.agent.out.weight.abs().max() > 0
    assert np.isfinite(run.history[-1]["loss"])


def test_train_large_target_scales_default_rollout_and_episode():
    run = train("grow", target_size=48, updates=1, batch_size=1, pool_size=1, progress=False)
    assert run.trainer.stages[-1].rollout == (32, 80)
    assert run.agent.record.make_env().spec.max_episode_steps == 128
    assert train("grow", target_size=48, pool_size=4, **TRAINING_KWARGS).trainer.stages[-1].rollout == (2, 4)
    transferred = evaluate(
        run.agent, env="NCA/Regenerate-v0", families=["disc"], probes=False, **EVALUATION_KWARGS
    ).result
    assert (transferred["steps_before_wound"], transferred["steps_to_heal"]) == (32, 96)


@pytest.mark.slow
def test_train_large_target_uses_stages_and_resumes_in_each(tmp_path):
    settings = {
        "target_size": 36,
        "updates": 8,
        "batch_size": 1,
        "pool_size": 2,
        "base_rollout": (2, 4),
        "progress": False,
    }
    uninterrupted = train("regenerate", out=tmp_path / "whole", **settings).trainer
    plan = [(stage.task.target_size, stage.rollout[1], stage.end) for stage in uninterrupted.stages]
    assert plan == [(24, 4, 4), (29, 5, 6), (36, 6, 8)]
    assert uninterrupted.pool.grids.shape == (2, 16, 44, 44)
    for update in (4, 5):
        interrupted = tmp_path / str(update)
        with pytest.raises(InterruptError):
            train("regenerate", out=interrupted, checkpoint_seconds=0, callbacks=[StopAt(update)], **settings)
        train("regenerate", resume=interrupted, progress=False)
        assert have_equal_weights(interrupted, tmp_path / "whole")
    assert len(train("regenerate", rule=load("regenerate-bptt"), **settings | {"updates": 1}).trainer.stages) == 1


def test_train_custom_module_in_three_dimensions(tmp_path):
    def make_convolution():
        layer = torch.nn.Conv3d(16, 16, 3, padding=1, bias=False)
        torch.nn.init.zeros_(layer.weight)
        return layer

    train(
        "regenerate3d",
        rule=make_convolution(),
        target=np.ones((4, 3, 3), bool),
        out=tmp_path / "run",
        **TRAINING_KWARGS,
    )
    assert film(tmp_path / "run", rule=make_convolution(), max_episode_steps=2).states.shape == (3, 16, 10, 9, 9)
    for rule in (load("grow-bptt"), "brainca"):
        with pytest.raises(ValueError, match="for 2 dimensions, but its env has 3"):
            train("regenerate3d", rule=rule, **TRAINING_KWARGS)


@pytest.mark.parametrize("env_id", ["NCA/Morph-v0", "NCA/Regenerate3D-v0"])
@pytest.mark.parametrize(
    ("vec_env_class", "policy", "kwargs"),
    [(BatchVecEnv, GridPolicy, {}), (CellVecEnv, "MlpPolicy", {}), (BlueprintVecEnv, "MlpPolicy", {"slots": 32})],
)
def test_save_converts_ppo_on_vec_env_to_rule(tmp_path, env_id, vec_env_class, policy, kwargs):
    envs = vec_env_class(env_id, 2, target_size=5, grid_size=6, **kwargs)
    model = PPO(policy, envs, n_steps=2, batch_size=2 * envs.num_envs, n_epochs=1).learn(1)
    save(model, tmp_path / "rule.safetensors")
    assert len(film(tmp_path / "rule.safetensors", max_episode_steps=2).frames) == 3
