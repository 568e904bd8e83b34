"""A custom task's metrics, damage, film and score curve in `evaluate`."""

import json

import gymnasium as gym
import numpy as np
import pytest

from nca_envs import SquaredError
from nca_training import evaluate
from nca_training.evaluation.player import Player
from tests.custom_tasks import Flood, Tint, erase_hidden_channels, erase_left_half, make_flood_rule

OPTIONS = {"episodes": 3, "seed": 7, "progress": False}


def play_gym_episode(rule, task, seed):
    """Return the rewards, and the info at reset and after each step."""
    env = gym.make(task.spec())
    observation, info = env.reset(seed=seed)
    rewards, infos = [], [info]
    for _ in range(task.episode_steps):
        observation, reward, _, _, info = env.step(rule.predict(observation)[0])
        rewards.append(reward)
        infos.append(info)
    return rewards, infos


def test_evaluate_by_rollout_matches_gym_loop(monkeypatch):
    task, rule = Flood([erase_left_half], switch_step=21), make_flood_rule()
    task.episode_steps, task.wound_step = 200, 197
    all_rewards, all_infos = zip(*(play_gym_episode(rule, task, seed) for seed in (7, 8, 9)), strict=True)
    monkeypatch.delattr(Player, "step")
    result = evaluate(rule, env=task, families=(), **OPTIONS).result
    assert result["per_episode"]["return"] == pytest.approx([sum(rewards) for rewards in all_rewards], abs=1e-5)
    for key in ("score", "covered", "recovery"):
        assert result["per_episode"][key] == pytest.approx([infos[-1][key] for infos in all_infos], abs=1e-5)
    curve = result["score_curve"]
    expected = [np.mean([infos[step]["score"] for infos in all_infos]) for step in curve["steps"]]
    assert curve["mean"] == pytest.approx(expected, abs=1e-5)
    assert curve["events"] == {"damage": 197, "switch": 21}


def test_evaluate_reports_task_metrics_and_failure_rate():
    good, idle = (evaluate(agent, env=Flood(), **OPTIONS) for agent in (make_flood_rule(), "do-nothing"))
    assert (good.result["mean_covered"], good.result["mean_failed"]) == (1, 0)
    assert (idle.result["metrics"]["covered"], idle.result["metrics"]["failed"]) == (0, 1)
    assert good.rows[0]["covered"] == 1
    assert "covered" in [row[0] for row in good.tables[0].rows]


def test_evaluate_skips_episodes_in_which_metric_is_undefined(tmp_path):
    class Undefined(SquaredError):
        def figures(self, grids, targets):
            return {"ratio": np.array([np.nan, 1, 2])[: len(grids)], "never": np.full(len(grids), np.nan)}

    task = Flood([erase_left_half])
    task.objective = Undefined()
    result = evaluate(make_flood_rule(), env=task, out=tmp_path, **OPTIONS).result
    assert (result["mean_ratio"], result["mean_never"]) == (1.5, None)
    assert result["per_episode"]["ratio"] == [None, 1, 2]


def test_evaluate_scores_whole_grid_objective_by_its_own_error():
    class Shift:
        def predict(self, observation, state=None, episode_start=None, deterministic=True):
            return np.broadcast_to(0.9 - observation.mean((2, 3), keepdims=True), observation.shape), None

    # The pixels keep their noise, so the pixel error stays large.
    assert evaluate(Shift(), env=Tint(), **OPTIONS).result["score"] > 0.99


def test_evaluate_measures_recovery_from_custom_damage():
    report = evaluate(make_flood_rule(), env=Flood([erase_left_half, erase_hidden_channels]), **OPTIONS)
    left, hidden = (report.result["env_damage"][name] for name in ("erase_left_half", "erase_hidden_channels"))
    assert left["recovery"] > 0.99
    assert (left["failures"], left["metrics"]["covered"]) == (0, 1)
    # A step halves the distance in 80% of the cells, which multiplies its expected square by 0.4.
    assert hidden["hidden_curve"][:3] == pytest.approx([0, 0.6, 0.84], abs=0.06)
    assert hidden["peak_error"] < 0.01 * left["peak_error"]
    assert report.result["score"] == report.result["mean_score"]


def test_evaluate_takes_functions_as_families():
    options = OPTIONS | {"probes": False, "failure_steps": 30}
    families = [lambda target, rng: erase_left_half(target, rng), lambda target, rng: ~erase_left_half(target, rng)]
    result = evaluate(make_flood_rule(), env=Flood(), families=families, **options).result
    assert [summary["role"] for summary in result["families"].values()] == ["unknown", "unknown"]
    assert result["mean_covered"] == 1


def test_evaluate_adds_row_for_custom_damage_of_image_env():
    options = OPTIONS | {"probes": False, "failure_steps": 0}
    report = evaluate("regenerate-bptt", damage=erase_left_half, families=["disc"], **options)
    assert report.result["env_damage"]["erase_left_half"]["score"] == report.result["env_score"]
    assert [row[0] for row in report.tables[0].rows] == ["disc", "erase_left_half"]
    assert report.result["score_curve"]["mean"][-1] == pytest.approx(report.result["env_score"], abs=1e-4)


def test_report_of_custom_task_has_film_curve_and_live_page(tmp_path):
    evaluate(make_flood_rule(), env=Flood([erase_left_half]), out=tmp_path, **OPTIONS)
    html = (tmp_path / "report.html").read_text("utf-8")
    for description in ("The first episode", "Score against steps", "Recovery against steps after damage"):
        assert f'alt="{description}"' in html
    assert 'title="Live simulation"' in html
    assert json.loads((tmp_path / "result.json").read_bytes())["score_curve"]["steps"] == list(range(25))


def test_commands_pass_env_kwargs(nca):
    options = "--episodes 1 --families disc --no-probes --json"
    result = nca(f"evaluate grow-bptt --env-kwargs grid_size=40 max_episode_steps=20 {options}")
    assert result["score_curve"]["steps"][-1] == 20
    assert result["env_kwargs"]["grid_size"] == 40
