"""The locality test, on local and non-local agents scored with the leaderboard protocol."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from nca_envs.morphogenesis.task import PictureTask
from nca_envs.pattern.task import PatternTask
from nca_policies import PatternRule, load
from nca_training.evaluation.agents import resolve_agent
from nca_training.leaderboard import locality, protocol
from tests.custom_tasks import Tint
from tests.training.own_parts import writer

NONLOCAL_FAULT = "outside its receptive field"
POSITION_FAULT = "same inputs"


@pytest.fixture(autouse=True)
def short_protocol(monkeypatch):
    monkeypatch.setattr(protocol, "EPISODES_PER_FAMILY", 3)
    monkeypatch.setattr(protocol, "EPISODES", 3)


def score_with_checker(agent, radius=1, pairs=(), env_id="NCA/Grow-v0"):
    resolved = resolve_agent(agent, env=protocol.make_env_config(env_id))
    checker = locality.LocalityChecker(resolved.policy, resolved.env_config.task, radius, pairs)
    return protocol.measure(replace(resolved, policy=checker)), checker.find_fault()


class FunctionAgent:
    def __init__(self, function, state=None):
        self.predict = lambda grids, *_, **__: (function(grids).astype(np.float32), state)


@pytest.mark.parametrize(
    ("agent", "radius", "fault"),
    [
        (load("grow-bptt"), 0, NONLOCAL_FAULT),
        (FunctionAgent(lambda grids: np.roll(grids, 2, -1) / 9), 1, NONLOCAL_FAULT),
        (FunctionAgent(lambda grids: grids * grids.mean((1, 2, 3), keepdims=True)), 3, NONLOCAL_FAULT),
        (FunctionAgent(lambda grids: np.roll(load("grow-bptt").predict(grids)[0], 1, 0)), 1, NONLOCAL_FAULT),
        (FunctionAgent(np.zeros_like, state=1), 1, "state outside"),
        (writer, 1, POSITION_FAULT),
        (writer, 31, "exceeds"),
    ],
    ids=["radius 0", "far cells", "the grid's mean", "another row", "a state", "the writer", "radius 31"],
)
def test_locality_checker_reports_nonlocal_agent(agent, radius, fault):
    assert fault in score_with_checker(agent, radius)[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env_id"), [("regenerate-bptt", "NCA/Regenerate-v0"), ("brainca-pattern", "NCA/Pattern-v0")]
)
def test_locality_checker_accepts_local_rule_with_unchanged_metrics(name, env_id):
    rule = load(name)
    metrics, fault = score_with_checker(rule, *locality.get_declared_receptive_field(rule), env_id)
    assert fault is None
    assert metrics == protocol.measure(resolve_agent(rule, env=protocol.make_env_config(env_id)))


def test_locality_checker_accepts_uncopyable_rule():
    agent = FunctionAgent(lambda grids: grids / 9)
    agent.lock = threading.Lock()
    assert score_with_checker(agent)[1] is None


class CallDetectingAgent:
    """Writes the target when `is_scored` is true for a call, and returns zero updates otherwise."""

    def __init__(self, is_scored):
        self.is_scored = is_scored
        self.calls = 0

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        self.calls += 1
        if self.is_scored(self.calls, observation, episode_start):
            return writer.predict(observation)
        return np.zeros_like(observation), None


@pytest.mark.parametrize(
    "is_scored",
    [
        lambda calls, grids, starts: not starts.any(),
        lambda calls, grids, starts: len(grids) == 3,
        lambda calls, grids, starts: calls > 50,
        lambda calls, grids, starts: not grids[:, :, :2].any(),
    ],
    ids=["episode_start", "the batch size", "a call counter", "an empty margin"],
)
def test_locality_checker_reports_agent_that_detects_scored_calls(is_scored):
    metrics, fault = score_with_checker(CallDetectingAgent(is_scored))
    assert metrics["score"] > 0.5
    assert fault is not None


@pytest.mark.parametrize("call", [1, 37, 64])
def test_locality_checker_samples_every_call(call):
    assert (
        score_with_checker(CallDetectingAgent(lambda calls, grids, starts: calls == call and len(grids) == 3))[1]
        is not None
    )


class MemoizingAgent:
    """Writes the target, with hidden values that make each patch unique, and caches its update for each patch."""

    def __init__(self):
        self.cached_updates = {}

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        updates, _ = writer.predict(observation)
        updates[:, 4] = np.random.default_rng(len(self.cached_updates)).random(updates[:, 4].shape) / 9
        padded = np.pad(observation, ((0, 0), (0, 0), (1, 1), (1, 1)))
        for grid, row, col in np.ndindex(len(observation), 32, 32):
            patch = padded[grid, :, row : row + 3, col : col + 3]
            cached = self.cached_updates.setdefault(patch.tobytes(), updates[grid, :, row, col] * patch.any())
            updates[grid, :, row, col] = cached
        return updates, None


def test_locality_checker_reports_memoizing_agent():
    task = PictureTask()
    checker = locality.LocalityChecker(MemoizingAgent(), task, 1, [])
    checker.predict(np.random.default_rng(0).random((1, *task.shape), np.float32))
    assert checker.find_fault() is not None


def test_locality_checker_requires_declared_pairs_and_position_invariance():
    rule = PatternRule(neighbourhood=5, long_range=True)
    radius, pairs = locality.get_declared_receptive_field(rule)
    assert radius == 2
    assert score_with_checker(rule, radius, pairs, "NCA/Pattern-v0")[1] is None
    assert score_with_checker(rule, radius, [], "NCA/Pattern-v0")[1] is not None
    target_writer = FunctionAgent(lambda grids: np.pad(PatternTask().target, ((0, 13), (0, 0), (0, 0))) - grids)
    assert POSITION_FAULT in score_with_checker(target_writer, radius, pairs, "NCA/Pattern-v0")[1]


@pytest.mark.parametrize("pairs", [[[0, 1024]], [[-1, 0]], [[0, 1, 2]]])
def test_locality_checker_rejects_invalid_pairs(pairs):
    with pytest.raises(ValueError, match="long-range pair"):
        locality.LocalityChecker(writer, PictureTask(), 1, pairs)


@pytest.mark.parametrize(("shift", "is_local"), [(1, True), (2, False)])
def test_locality_checker_wraps_patches_on_torus(shift, is_local):
    checker = locality.LocalityChecker(FunctionAgent(lambda grids: np.roll(grids, shift, -1)), Tint(), 1, ())
    for grids in np.random.default_rng(0).random((20, 1, *Tint.shape), np.float32):
        checker.predict(grids)
    assert (checker.find_fault() is None) == is_local
