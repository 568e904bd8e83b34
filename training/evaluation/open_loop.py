"""Open-loop controls: replay of an agent's actions without observations, and a search for action schedules."""

from collections.abc import Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from numpy.random import Generator

from nca_envs.checks import MAX_SEED, check_int
from nca_envs.interfaces import Agent
from nca_policies.env_config import EnvConfig

from ..runs.progress import make_progress_bar
from . import EPISODES, EVALUATION_SEED, TUNING_SEED, agents
from .player import Player
from .schedules import Schedule

_MAX_EPISODES = 100_000
# Each search round starts with this many schedules, and halves them down to `_ELITE_COUNT`.
_POPULATION_SIZE = 32
_ELITE_COUNT = 2
_INITIAL_EPISODES = 2
_FIRST_ROUND_FACTOR = 4
_MAX_PERIOD = 16
# This limit keeps the search's seeds below `EVALUATION_SEED`.
_MAX_ROUNDS = 1000


class _EpisodeScorer:
    """Plays single episodes of one env, and records their actions."""

    def __init__(self, env_config: EnvConfig) -> None:
        self.env = env_config.make_env()
        if env_config.task is not None:
            raise ValueError(f"`env` must not be a grid task, whose agent is the cells' rule, got {env_config.env_id}")
        if not self.env.has_wrapper_attr("_max_episode_steps"):
            raise ValueError(f"`env` must have a time limit for open-loop play, got {env_config.env_id} without one")
        self.steps = self.env.get_wrapper_attr("_max_episode_steps")  # A custom env may have no spec.
        self._actions: list[np.ndarray] = []

    def score(self, agent: Agent, seed: int) -> float:
        """Return an episode's final score or, if the env gives none, its return."""
        self._actions = []
        player = Player.on_envs(agent, [gym.wrappers.TransformAction(self.env, self._record_action, None)], [seed])
        player.play()
        return float(player.episodes.infos[0].get("score", player.returns[0]))

    def _record_action(self, action: np.ndarray) -> np.ndarray:
        self._actions.append(action)
        return action

    def get_last_actions(self) -> np.ndarray:
        """Return the last episode's actions, repeated up to the time limit if it ended sooner."""
        return np.array(self._actions)[np.arange(self.steps) % len(self._actions)]


class BlindReplay(NamedTuple):
    """The output of `replay_blind`.

    Attributes:
        seeing: each episode's closed-loop score.
        blind: its open-loop score, under the actions that the agent took in another episode.
    """

    seeing: list[float]
    blind: list[float]

    @property
    def kept(self) -> float:
        """The mean open-loop score divided by the mean closed-loop score."""
        return float(np.mean(self.blind) / np.mean(self.seeing))


def replay_blind(
    agent: agents.AgentSource,
    *,
    env: agents.EnvSource | None = None,
    episodes: int = EPISODES,
    seed: int = EVALUATION_SEED,
) -> BlindReplay:
    """Play episodes, and then play each again with the actions that were taken in the one before it.

    Args:
        agent: anything that `evaluate` takes.
        env: another id or a Gymnasium env, with a time limit.
        episodes: the episode count, at least 2.
        seed: episode i is reset with this seed plus i.
    """
    resolved = agents.resolve_agent(agent, env=env, seed=check_int("seed", seed, 0, MAX_SEED))
    scorer = _EpisodeScorer(resolved.env_config)
    seeds = range(seed, seed + check_int("episodes", episodes, 2, _MAX_EPISODES))
    scores, schedules = [], []
    for episode_seed in seeds:
        scores.append(scorer.score(resolved.policy, episode_seed))
        schedules.append(Schedule(scorer.get_last_actions()))
    return BlindReplay(scores, [scorer.score(schedules[i - 1], episode_seed) for i, episode_seed in enumerate(seeds)])


def search_schedule(
    env: agents.EnvSource,
    *,
    starts: Sequence[agents.AgentSource] = (),
    rounds: int = 16,
    seed: int = 0,
    progress: bool = True,
) -> Schedule:
    """Search for the best open-loop action sequence, with an evolutionary algorithm on the tuning seeds.

    The first round samples periodic schedules. Each later round mutates the best so far, and uses new seeds. A round
    selects by successive halving: all schedules play the same episodes, then the better half plays twice as many.

    Args:
        env: an id or a Gymnasium env with a time limit, whose actions are discrete or a bounded box.
        starts: agents, or schedules, whose actions in a few episodes join the first round.
        rounds: a round plays 160 episodes, and the first one about five times as many.
        seed: the seed of the search.
        progress: show a progress bar.
    """
    scorer = _EpisodeScorer(agents.resolve_agent("do-nothing", env=env).env_config)
    space = scorer.env.action_space
    if not isinstance(space, gym.spaces.Discrete) and not (isinstance(space, gym.spaces.Box) and space.is_bounded()):
        raise ValueError(f"the action space of `env` must be Discrete or a bounded Box, got {space}")
    sampler = _ScheduleSampler(space, scorer.steps, np.random.default_rng(check_int("seed", seed, 0, MAX_SEED)))
    check_int("rounds", rounds, 1, _MAX_ROUNDS)

    candidates = [sampler.sample() for _ in range(_FIRST_ROUND_FACTOR * _POPULATION_SIZE)]
    for start in starts:
        policy = agents.resolve_agent(start, env=env).policy
        for episode in range(_FIRST_ROUND_FACTOR):
            scorer.score(policy, TUNING_SEED + episode)
            candidates.append(scorer.get_last_actions())
    with make_progress_bar("rounds", rounds, shown=progress) as bar:
        for round_number in range(1, rounds + 1):
            first_seed = TUNING_SEED + round_number * (EVALUATION_SEED - TUNING_SEED) // (_MAX_ROUNDS + 1)
            elites = _run_successive_halving(scorer, candidates, first_seed)
            offspring = [sampler.mutate(elites[i % len(elites)]) for i in range(_POPULATION_SIZE - len(elites))]
            candidates = elites + offspring
            bar.update()
    return Schedule(elites[0])


def _run_successive_halving(scorer: _EpisodeScorer, candidates: list[np.ndarray], first_seed: int) -> list[np.ndarray]:
    """Return the `_ELITE_COUNT` best of `candidates`, in descending order of score."""
    total_scores = dict.fromkeys(range(len(candidates)), 0.0)
    seeds = range(first_seed, first_seed + _INITIAL_EPISODES)
    while len(total_scores) > _ELITE_COUNT:
        for index in total_scores:
            total_scores[index] += sum(scorer.score(Schedule(candidates[index]), seed) for seed in seeds)
        ranked = sorted(total_scores, key=lambda index: -total_scores[index])
        total_scores = {index: total_scores[index] for index in ranked[: max(len(ranked) // 2, _ELITE_COUNT)]}
        seeds = range(seeds.stop, 2 * seeds.stop - first_seed)
    return [candidates[index] for index in total_scores]


class _ScheduleSampler:
    """Samples and mutates action schedules."""

    def __init__(self, space: gym.spaces.Discrete | gym.spaces.Box, steps: int, rng: Generator) -> None:
        self.space = space
        self.steps = np.arange(steps)
        self.rng = rng

    def sample(self) -> np.ndarray:
        """Return a cycle of discrete actions, or continuous actions whose entries are constant or sawtooth waves."""
        rng, space = self.rng, self.space
        period = rng.integers(1, _MAX_PERIOD + 1)
        if isinstance(space, gym.spaces.Discrete):
            return space.start + np.resize(rng.permutation(space.n)[:period], len(self.steps))
        speeds = rng.integers(period, size=space.shape) / period * (rng.random(space.shape) < 0.5)
        fractions = (rng.random(space.shape) + np.multiply.outer(self.steps, speeds)) % 1
        return space.low + (space.high - space.low) * fractions

    def mutate(self, actions: np.ndarray) -> np.ndarray:
        """Return `actions` with one random mutation, applied to all steps or to a subset."""
        rng, space = self.rng, self.space
        first, last = np.sort(rng.integers(len(self.steps), size=2))
        period = rng.integers(1, _MAX_PERIOD + 1)
        all_steps = self.steps >= 0
        step_masks = [all_steps, self.steps <= first // 2, (self.steps >= first) & (self.steps <= last)]
        step_masks += [self.steps % period == first % period, self.steps == first // 2]
        step_mask = step_masks[rng.integers(len(step_masks))].reshape(-1, *[1] * (actions.ndim - 1))
        if isinstance(space, gym.spaces.Box):
            entry_mask = rng.random(space.shape) < 0.3
            entry_mask.flat[rng.integers(entry_mask.size)] = True
            if rng.random() < 0.5:
                noise = rng.normal(0, 0.15, space.shape) * (space.high - space.low)
                return (actions + noise * (step_mask & entry_mask)).clip(space.low, space.high)
            if rng.random() < 0.5:
                return np.where(step_mask & entry_mask, self.sample(), actions)
        elif rng.random() < 0.5:
            return np.where(step_mask, self.sample(), actions)
        # Repeat a segment of the schedule, or shift the schedule one or two steps earlier.
        source_steps = [first + self.steps % period, self.steps + rng.integers(1, 3)]
        return np.where(step_mask, actions[source_steps[rng.integers(2)] % len(self.steps)], actions)
