"""The outside agents' tenfold episodes, in `evaluate` and on the leaderboards."""

import json

import gymnasium as gym
import numpy as np
import pytest

from nca_training import evaluate, shipped
from nca_training.evaluation import long_episodes, report
from nca_training.leaderboard import add, protocol, read_entry, verify
from nca_training.leaderboard.entries import count_terminated
from nca_training.leaderboard.paths import get_board_directory, require_records

STEWARD = "NCA/Substrate-v1"
SURGEON = "NCA/Surgeon-v0"
SHORT = {"max_episode_steps": 4, "horizon": 4, "progress": False}


def play_do_nothing(env_id, seed):
    env = gym.make(env_id, max_episode_steps=40, horizon=40)
    env.reset(seed=seed)
    rewards = []
    is_done = False
    while not is_done:
        _, reward, terminated, truncated, _ = env.step(np.zeros(env.action_space.shape, env.action_space.dtype))
        rewards.append(reward)
        is_done = terminated or truncated
    return sum(rewards) / 40, len(rewards)


@pytest.fixture
def record_path(tmp_path, monkeypatch):
    """The record of an agent that loses all of its three long episodes."""
    monkeypatch.setattr(protocol, "EPISODES", 1)
    monkeypatch.setattr(protocol, "LONG_EPISODES", 3)
    monkeypatch.setattr(long_episodes, "LONG_EPISODE_FACTOR", 2)
    return add("do-nothing", env=STEWARD, name="mine", folder=tmp_path).path


def verify_edited_run(path, change):
    entry = json.loads(path.read_text())
    change(entry["runs"][0])
    path.write_text(json.dumps(entry))
    return " ".join(verify(path).verdicts[0].problems)


@pytest.mark.parametrize("env_id", [STEWARD, SURGEON])
def test_evaluate_long_episodes_match_a_plain_loop(env_id):
    summary = evaluate("do-nothing", env=env_id, episodes=6, seed=0, **SHORT).result["long_episodes"]
    scores, lengths = zip(*(play_do_nothing(env_id, seed) for seed in range(6)), strict=True)
    assert len(set(lengths)) > 1
    assert summary == {
        "steps": 40,
        "score": pytest.approx(np.mean(scores)),
        "terminated": np.mean(np.array(lengths) < 40),
        "scores": pytest.approx(list(scores)),
        "lengths": list(lengths),
    }


def test_evaluate_caps_long_episode_count_and_reports_it(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "LONG_EPISODES", 2)
    result = evaluate("script", env=STEWARD, episodes=3, out=tmp_path, **SHORT).result
    assert len(result["long_episodes"]["scores"]) == 2
    assert "Episodes of 40 steps" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "make_kwargs",
    [
        lambda: {"env": STEWARD, "probes": False},
        lambda: {"env": "CartPole-v1"},
        lambda: {"env": gym.wrappers.ClipReward(gym.make(STEWARD, max_episode_steps=2), 0, 1)},
    ],
    ids=["no probes", "control env", "wrapped env"],
)
def test_evaluate_omits_long_episodes(make_kwargs):
    assert "long_episodes" not in evaluate("do-nothing", episodes=1, progress=False, **make_kwargs()).result


def test_add_records_and_shows_long_episodes(record_path):
    assert "| 3 of 3 |" in record_path.with_name("README.md").read_text("utf-8")
    assert verify(record_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [200] * 3}, "terminates in 3 long episodes, not 0"),
        ({"scores": [0.2] * 3}, "has a long score"),
        ({"scores": [0.02], "lengths": [9]}, "not those of the board's protocol"),
        ({"steps": 5}, "not those of the board's protocol"),
        ({"scores": [2] * 3}, "not a valid record"),
    ],
)
def test_verify_rejects_edited_long_episodes(record_path, changes, message):
    assert message in verify_edited_run(record_path, lambda run: run["long_episodes"].update(changes))


def test_verify_accepts_record_without_long_episodes(record_path):
    assert verify_edited_run(record_path, lambda run: run.pop("long_episodes")) == ""


@pytest.mark.parametrize("env_id", ["NCA/Substrate-v0", "NCA/SubstrateAttack-v0", STEWARD, SURGEON])
def test_shipped_records_have_long_episodes(env_id):
    for path in require_records(get_board_directory(shipped.LEADERBOARDS, env_id)):
        for run in read_entry(path)["runs"]:
            assert len(run["long_episodes"]["scores"]) == protocol.LONG_EPISODES, path


@pytest.mark.parametrize(("env_id", "name"), [(STEWARD, "steward-v1-ppo"), (SURGEON, "surgeon-ppo")])
def test_shipped_runs_keep_their_worlds_and_match_the_script(env_id, name):
    board = get_board_directory(shipped.LEADERBOARDS, env_id)
    (script_run,) = read_entry(board / "script.json")["runs"]
    for run in read_entry(board / f"{name}.json")["runs"]:
        assert count_terminated(run["long_episodes"]) <= 0.05 * protocol.LONG_EPISODES
        assert run["score"] >= script_run["score"]
