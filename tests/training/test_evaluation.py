from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from nca_policies import GrowingRule, Record, load, save
from nca_training import evaluate, film
from nca_training.evaluation.returns import play_episodes
from nca_training.evaluation.summary import get_family_role, summarize_recovery
from tests.outside import DATA, needs_data

CUSTOM_MODULE = "tests.training.own_parts"
ON_REGENERATE = "--env NCA/Regenerate-v0 --episodes 3 --json"


def play_episode(agent, env, seed):
    observation, info = env.reset(seed=seed)
    state, total, done = None, 0, False
    while not done:
        action, state = agent.predict(observation, state, deterministic=True)
        observation, reward, *done_flags, info = env.step(action)
        total, done = total + reward, any(done_flags)
    return total, info


def test_summarize_recovery_matches_hand_computation():
    errors = np.array([[10, 12, 5, 0.5, 1], [4, 1, 1, 1, 1], [8, 8, 8, 8, 8]])
    summary = summarize_recovery(errors, np.array([0.9, 0.6, 0]), np.array([[4, 1], [4, 1], [2, 2]]), empty_error=20)
    expected = {"score": 0.5, "recovery": 0.55, "peak_error": 8, "minimum_error": 9.5 / 3, "final_error": 10 / 3}
    expected |= {
        "residual": 1 / 6,
        "hidden_recovery": 0.6,
        "steps_to_50": 2,
        "steps_to_90": "never",
        "share_reaching_90": 1 / 3,
    }
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["curve"] == pytest.approx([0, 0.55 / 3, 1.25 / 3, 1.7 / 3, 0.55])


@pytest.mark.parametrize(
    ("trained_on", "roles"),
    [
        (["disc"], ["trained", "a kind of disc", "held out"]),
        (["edge", "vertical"], ["a kind of disc", "trained", "trained"]),
        ([], ["held out", "a kind of disc", "held out"]),
        (None, ["unknown", "a kind of disc", "unknown"]),
    ],
)
def test_family_role_depends_on_training_damage(trained_on, roles):
    assert [get_family_role(family, trained_on) for family in ("disc", "edge", "vertical")] == roles


def test_evaluate_do_nothing_never_recovers(nca):
    result = nca(f"evaluate do-nothing {ON_REGENERATE} --stability-steps 50")
    noisy = [result["probes"].pop(f"state noise {level}") for level in (0.01, 0.03)]
    assert 0 > noisy[0]["score"] > noisy[1]["score"]
    assert result["failures"] == 1
    assert result["probes"]["during growth"]["failures"] == 1
    for summary in [*result["families"].values(), *result["probes"].values()]:
        assert (summary["score"], summary["steps_to_50"], summary["hidden_recovery"]) == (0, "never", None)
    assert len(result["families"]) == 8
    assert result["repeated_wound_errors"] == sorted(result["repeated_wound_errors"])
    assert not Path("runs").exists()


def test_hidden_recovery_is_independent_of_visible_recovery(nca):
    result = nca(f"evaluate {CUSTOM_MODULE}:hidden_writer {ON_REGENERATE} --no-probes")
    assert result["mean_score"] > 0.98
    assert result["families"]["disc"]["hidden_recovery"] > 0.98
    assert (
        nca(f"evaluate {CUSTOM_MODULE}:writer {ON_REGENERATE} --no-probes")["families"]["disc"]["hidden_recovery"]
        is None
    )


def test_family_scores_match_env_scores(nca):
    result = nca("evaluate regenerate-bptt --episodes 3 --seed 7 --no-probes --failure-steps 0 --json")
    rule = load("regenerate-bptt")
    for family, summary in result["families"].items():
        env = gym.make("NCA/Regenerate-v0", damage=family)
        assert summary["scores"] == pytest.approx(
            [play_episode(rule, env, seed)[1]["score"] for seed in (7, 8, 9)], abs=1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["brainca-lander", "brainca-cartpole-recurrent"])
def test_play_episodes_batched_matches_single(name):
    agent = load(name)
    expected = [play_episode(agent, agent.record.make_env(), seed)[0] for seed in range(3)]
    assert play_episodes(agent, agent.record, range(3))["return"] == pytest.approx(expected, rel=0.02)


def test_report_is_self_contained_and_escapes_names(nca):
    save(GrowingRule(), "<b>[red]&.safetensors", env=gym.make("NCA/Grow-v0", target_size=8, grid_size=12))
    stdout = nca("evaluate '<b>[red]&.safetensors' --episodes 2 --stability-steps 20 --failure-steps 70 --out report")
    html = Path("report/report.html").read_text(encoding="utf-8")
    assert "<b>[red]&" in stdout
    assert "<b>" not in html
    assert "&lt;b&gt;[red]&amp;" in html
    assert html.count('src="') == html.count('src="data:') == 6
    assert "grid size 18" in html


def test_evaluate_reports_undrawable_family(nca):
    ring = np.ones((4, 24, 24), np.float32)
    ring[:, 4:20, 4:20] = 0
    rule = GrowingRule()
    rule.record = Record("NCA/Regenerate-v0", {"target": ring})
    save(rule, "ring")
    result = nca("evaluate ring --episodes 2 --no-probes --json")
    assert result["undrawable"] == ["central"]
    assert len(result["families"]) == 7


@pytest.mark.slow
def test_lesions_reduce_return(nca):
    table = nca("lesion brainca-lander mlp-lander --shares 1 --lesions 1 --episodes 3 --out cut")
    rows = [line.split() for line in table.splitlines() if "-lander" in line]
    assert len(rows) == 6
    assert all(int(row[-2]) > 150 for row in rows)
    # Every cell of this tissue sees the whole observation, so it needs no edge.
    assert all((int(row[-1]) > 150) if row[1] == "edges" else (int(row[-1]) < 0) for row in rows)
    assert Path("cut/lesions.png").stat().st_size > 10_000


def measure_final_errors(rule):
    """Return each family's final errors in two episodes of one of the Growing NCA article's rules."""
    target_path = DATA / "emoji" / f"{rule.split('-')[0]}.png"
    kwargs = {"env": "NCA/Regrow-v0", "target": target_path, "episodes": 2, "probes": False, "progress": False}
    families = evaluate(DATA / "distill-rules" / f"{rule}.npz", failure_steps=0, **kwargs).result["families"]
    return {name: summary["final_errors"] for name, summary in families.items()}


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("rule", "min_error", "max_error"), [("lizard-regenerating", 3e-4, 1.1e-3), ("lizard-persistent", 5e-3, 3e-2)]
)
def test_distill_lizard_rules_match_published_recovery(rule, min_error, max_error):
    assert min_error < np.mean(list(measure_final_errors(rule).values())) < max_error


@needs_data
def test_distill_eye_rule_recovers_except_from_catastrophic_damage():
    errors = measure_final_errors("eye-regenerating")
    # After catastrophic damage the eye regrows displaced or too small. The damage itself leaves an error of about 0.04.
    assert max(errors.pop("catastrophic")) < 0.03
    assert 1e-4 < np.mean(list(errors.values())) < 6e-4


def test_film_on_torus_is_shift_equivariant_and_leaves_rule_unchanged():
    rule = load("regenerate-bptt")
    films = []
    for shift in (0, 16):  # The second gecko lies across the edge.
        start = np.roll(rule.record.make_env().unwrapped.task.start_grid("target"), shift, -1)
        env = gym.make("NCA/Regenerate-v0", torus=True, start=start, fire_rate=1, damage=None, max_episode_steps=4)
        films.append(np.roll(film(rule, env=env).states, -shift, -1))
    np.testing.assert_allclose(*films, atol=1e-5)
    assert not rule.torus
