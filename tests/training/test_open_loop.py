"""Schedules, scripted baselines and open-loop replay, which test whether a task requires observations."""

import gymnasium as gym
import numpy as np
import pytest

from nca_training import Schedule, evaluate, replay_blind, search_schedule, shipped
from nca_training.leaderboard.entries import read_entry
from nca_training.leaderboard.paths import get_board_directory
from nca_training.leaderboard.ranking import compute_interval

CLOSED_LOOP_AGENTS = {"NCA/Substrate-v1": "steward-v1-ppo", "NCA/Surgeon-v0": "surgeon-ppo"}


class EchoEnv(gym.Env):
    """Rewards an action equal to the observation, which cycles through 0, 1, 2 or, with `is_random`, is uniform."""

    observation_space = gym.spaces.Box(0, 2, (1,))

    def __init__(self, is_random=False, continuous=False):
        self.is_random = is_random
        self.action_space = gym.spaces.Box(0, 2, (1,)) if continuous else gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = 2
        return self.step(0)[0], {}

    def step(self, action):
        reward = -abs(np.asarray(action).item() - self.number) + 1
        self.number = self.np_random.integers(3) if self.is_random else (self.number + 1) % 3
        return np.float32([self.number]), reward, False, False, {}


class EchoAgent:
    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        return observation[:, 0].astype(int), None


def make_echo_env(**kwargs):
    return gym.wrappers.TimeLimit(EchoEnv(**kwargs), 6)


def test_schedule_repeats_and_restarts_per_episode():
    schedule = Schedule([5, 6, 7])
    state = None
    action_history = []
    for starts in ([True, True], [False, False], [False, True], [False, False]):
        actions, state = schedule.predict(np.zeros((2, 1)), state, np.array(starts))
        action_history.append(actions.tolist())
    assert action_history == [[5, 5], [6, 6], [7, 5], [5, 6]]


def test_replay_blind_loses_only_observation_dependent_score():
    assert replay_blind(EchoAgent(), env=make_echo_env(), episodes=5).kept == 1
    replay = replay_blind(EchoAgent(), env=make_echo_env(is_random=True), episodes=100)
    # Two independent numbers from 0 to 2 differ by 8/9 on average.
    assert replay.seeing == [6] * 100
    assert replay.kept == pytest.approx(1 / 9, abs=0.1)


def test_search_schedule_finds_discrete_and_continuous_cycles():
    assert search_schedule(make_echo_env(), rounds=2, progress=False).actions.tolist() == [0, 1, 2] * 2
    schedule = search_schedule(make_echo_env(continuous=True), rounds=12, progress=False)
    # The best constant earns 2.
    assert evaluate(schedule, env=make_echo_env(continuous=True), episodes=1, progress=False).result["mean_return"] > 5


@pytest.mark.parametrize("env_id", ["NCA/Substrate-v0", "NCA/SubstrateAttack-v0", *CLOSED_LOOP_AGENTS])
def test_schedule_and_script_baselines_beat_do_nothing(env_id):
    board = get_board_directory(shipped.LEADERBOARDS, env_id)
    do_nothing_run = read_entry(board / "do-nothing.json")["runs"][0]
    for name in ("open-loop", "script"):
        recorded = read_entry(board / f"{name}.json")["runs"][0]
        replayed = evaluate(name, env=env_id, episodes=2, probes=False, progress=False).result["per_episode"]["score"]
        assert replayed == pytest.approx(recorded["episodes"][:2], abs=0.002)
        assert recorded["score"] > 1.08 * do_nothing_run["score"]


@pytest.mark.parametrize(("env_id", "name"), CLOSED_LOOP_AGENTS.items())
def test_pretrained_agent_beats_schedule_and_needs_observations(env_id, name):
    def read_interval(entry):
        runs = read_entry(get_board_directory(shipped.LEADERBOARDS, env_id) / f"{entry}.json")["runs"]
        return compute_interval([run["episodes"] for run in runs])

    assert read_interval(name)[0] > read_interval("open-loop")[1]
    replay = replay_blind(name, episodes=4)
    assert np.mean(replay.seeing) > read_interval("open-loop")[1]
    assert replay.kept < 0.7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evaluate("script", env="NCA/Grow-v0"), "requires a substrate or surgeon env"),
        (lambda: evaluate("open-loop", env="CartPole-v1"), "use search_schedule"),
        (
            lambda: evaluate("script", env=gym.make("NCA/Substrate-v1", observation="image")),
            "observation='figures', got 'image'",
        ),
        (lambda: replay_blind("random", env="NCA/Grow-v0"), "must not be a grid task"),
        (lambda: replay_blind("random", env=EchoEnv()), "time limit"),
        (lambda: Schedule([]), "at least one step"),
    ],
)
def test_open_loop_tools_reject_unsupported_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
