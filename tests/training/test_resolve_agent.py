import dataclasses
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from nca_envs import ENV_IDS
from nca_envs.grid.episodes import GridEpisodes
from nca_policies import GrowingRule, load, save
from nca_training import Player, Report, evaluate, film, resolve_agent
from nca_training.evaluation.env_families import get_env_family
from nca_training.evaluation.long_horizon import advance_episodes
from nca_training.leaderboard.locality import LocalityChecker
from tests.training.own_parts import top_third

FIXTURES = Path(__file__).parents[1] / "fixtures"
FAST_KWARGS = {"episodes": 2, "probes": False, "failure_steps": 0, "progress": False}


@pytest.fixture
def custom_damage_agent(tmp_path):
    """A rule whose env has a custom damage function, and its file."""
    rule = load("regenerate-bptt")
    rule.record.env_kwargs["damage"] = top_third
    save(rule, tmp_path / "custom.safetensors")
    return rule, tmp_path / "custom.safetensors"


def test_resolve_agent_is_immutable():
    resolved = resolve_agent("regenerate-bptt")
    with pytest.raises(dataclasses.FrozenInstanceError):
        resolved.env_config.env_id = "NCA/Grow-v0"


def test_resolve_agent_overrides_leave_source_unchanged():
    rule = load("regenerate-bptt")
    resolved = resolve_agent(rule, torus=True, fire_rate=1.0)
    assert resolved.policy.physics.get_settings() == resolved.env_config.physics.get_settings()
    assert resolved.policy.torus
    assert not rule.torus
    assert "torus" not in rule.record.env_kwargs


def test_resolve_agent_metadata_matches_record():
    metadata = resolve_agent("regenerate-bptt", env="NCA/Grow-v0").metadata
    assert metadata.env_config.env_id == "NCA/Regenerate-v0"
    assert metadata.recipe["name"] == "regenerate"
    assert metadata.env_steps == load("regenerate-bptt").record.training["env_steps"]


def test_resolve_agent_rejects_target_without_grid():
    with pytest.raises(ValueError, match="grid ids"):
        resolve_agent("do-nothing", env="CartPole-v1", target="gecko")


@pytest.mark.parametrize("env_id", ENV_IDS)
def test_env_family_of_registered_id_is_not_the_fallback(env_id):
    assert get_env_family(gym.make(env_id)) != get_env_family(gym.make("CartPole-v1"))


def test_film_torus_kwarg_matches_torus_env():
    kwargs = {"torus": True, "start": "seed", "seed_cell": (1, 1), "damage": None, "max_episode_steps": 20}
    expected = film("regenerate-bptt", env=gym.make("NCA/Regenerate-v0", **kwargs)).states
    assert expected[-1, 3, -1].any()
    np.testing.assert_array_equal(film("regenerate-bptt", **kwargs).states, expected)


def test_evaluate_score_is_mean_of_family_rows():
    report = evaluate("grow-bptt", env="NCA/Regenerate-v0", families=["catastrophic", "horizontal"], **FAST_KWARGS)
    assert report.result["score"] == pytest.approx(np.mean([row["score"] for row in report.rows]))
    assert report.result["score"] == pytest.approx(np.mean(report.result["scores"]))
    assert report.result["score"] != pytest.approx(report.result["env_score"])


def test_evaluate_score_is_mean_of_episode_rows():
    report = evaluate("regenerate-bptt", families=(), **FAST_KWARGS)
    assert report.result["score"] == pytest.approx(np.mean([row["score"] for row in report.rows]))


def test_evaluate_custom_damage_same_score_from_file(custom_damage_agent):
    in_memory, from_file = (evaluate(source, families=["disc"], **FAST_KWARGS).result for source in custom_damage_agent)
    assert from_file["score"] == in_memory["score"]
    assert in_memory["env_score"] != in_memory["score"]
    assert from_file["env_score"] is None


def test_evaluate_custom_damage_supplied_as_kwarg(custom_damage_agent):
    rule, path = custom_damage_agent
    with pytest.raises(ValueError, match="custom damage"):
        evaluate(path, families=(), **FAST_KWARGS)
    assert (
        evaluate(path, families=(), damage=top_third, **FAST_KWARGS).rows
        == evaluate(rule, families=(), **FAST_KWARGS).rows
    )


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, {}),
        ({"torus": False, "fire_rate": 0.5, "target": "gecko"}, {}),
        ({"torus": True, "fire_rate": 0.25}, {"torus": False, "fire_rate": 0.5}),
        ({"env": "NCA/Persist-v0", "max_episode_steps": 64}, {"env": "NCA/Grow-v0"}),
    ],
)
def test_evaluate_reports_differences_from_training(kwargs, expected):
    result = evaluate("grow-bptt", families=(), **FAST_KWARGS, **kwargs).result
    assert result["training_differences"] == expected
    assert result["env_kwargs"]["start"] == "seed"


def test_evaluate_reports_unknown_training_env():
    report = evaluate(GrowingRule(), env="NCA/Grow-v0", families=(), **FAST_KWARGS)
    assert report.result["training_differences"] is None
    assert {row[2] for row in report.tables[-1].rows} == {"unknown"}


@pytest.mark.parametrize(("filename", "name"), [("a.safetensors", "a.safetensors"), ("run/agent.safetensors", "run")])
def test_report_omits_absolute_paths(filename, name, tmp_path):
    path = tmp_path / "private-project" / filename
    save(load("grow-bptt"), path)
    report = evaluate(path, families=(), out=tmp_path / "report", **FAST_KWARGS)
    assert report.result["agent"] == name
    for output in (tmp_path / "report").iterdir():
        assert "private-project" not in output.read_text("utf-8")


def test_report_opens_version_1_result():
    result = json.loads((FIXTURES / "evaluation-v1.json").read_bytes())
    assert Report(result).tables[0].rows[0][1] == f"{result['mean_return']:.4g}"


def test_report_migrates_version_1_score():
    result = evaluate("regenerate-bptt", families=["horizontal", "central"], **FAST_KWARGS).result
    added_keys = ("env_score", "env_scores", "env_kwargs", "training_differences")
    version_1 = {key: value for key, value in result.items() if key not in added_keys}
    version_1 |= {"version": 1, "score": result["env_score"], "scores": result["env_scores"]}
    assert Report(version_1).result == result | {"env_kwargs": {}, "training_differences": None}


def test_locality_checker_keeps_rollout_fast_path(monkeypatch):
    resolved = resolve_agent("regenerate-bptt")
    task = resolved.env_config.task
    checker = LocalityChecker(resolved.policy, task, 1, ())
    player = Player.on_grids(checker, GridEpisodes(task, [np.random.default_rng(0)]))
    monkeypatch.delattr(Player, "step")
    advance_episodes(player, 3)
    assert player.episodes.steps == 3
