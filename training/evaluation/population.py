"""`evaluate_population`: the scores of many sets of weights for one rule, with one set per grid of a batch."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from nca_envs.checks import MAX_SEED, check_array, check_int
from nca_envs.episode_env import get_time_limit
from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.interfaces import BoolArray, Float64Array, IndexArray
from nca_policies.copying import copy_module
from nca_policies.env_config import EnvConfig
from nca_policies.rules.base import Rule
from nca_policies.rules.population import RulePopulation

from .agents import AgentSource, EnvSource, ResolvedAgent, resolve_agent
from .long_horizon import advance_by_rollout, can_use_rollout
from .returns import is_plain_grid_env, play_episodes

_MAX_EPISODES = 100_000
# The states and weights in a batch: per CPU thread, few enough for the cache, and on a GPU, enough to occupy it.
_BATCH_ELEMENTS_PER_THREAD = 2**21
_GPU_BATCH_ELEMENTS = 2**24

# A config keeps the env that it rebuilds from a spec, which takes as long as the episodes of a few small grids.
_env_configs: WeakKeyDictionary[gym.Env, EnvConfig] = WeakKeyDictionary()


def evaluate_population(
    rule: AgentSource,
    parameter_vectors: ArrayLike | Tensor | Sequence[Tensor],
    *,
    env: EnvSource,
    episodes: int = 1,
    seed: int = 0,
) -> Float64Array:
    """Return the mean final score, (K,), of `rule` with each of K sets of weights.

    All sets play the same episodes: the env's own, with its damage and goal switches. Score k is that of
    `evaluate(rule, env=env, episodes=episodes, seed=seed, families=())` with the weights `parameter_vectors[k]`.

    A `GrowingRule` runs many sets at once, on its device. Any other rule plays them one after another.

    Example:
        ```python
        rule = GrowingRule(hidden=32)
        mean = parameters_to_vector(rule.parameters())
        scores = evaluate_population(rule, mean + 0.01 * torch.randn(64, len(mean)), env="NCA/Grow-v0")
        ```

    Args:
        rule: a torch module that `evaluate` accepts, or its name or file. It is not modified.
        parameter_vectors: an array, tensor or list (K, P). Each row is a `parameters_to_vector(rule.parameters())`.
        env: a grid env's id, a `Task`, or a Gymnasium env.
        episodes: the number of episodes that each set plays.
        seed: episode i is reset with `seed + i`.
    """
    check_int("episodes", episodes, 1, _MAX_EPISODES)
    check_int("seed", seed, 0, MAX_SEED)
    if isinstance(rule, nn.Module) and not hasattr(rule, "predict"):
        raise ArgumentTypeError(f"`rule` must subclass nca_policies.Rule or have `predict`, got {type(rule).__name__}")
    resolved = resolve_agent(rule, env=_env_configs.get(env, env) if isinstance(env, gym.Env) else env)
    if isinstance(env, gym.Env) and resolved.env_config.template_env is None:
        _env_configs[env] = resolved.env_config
    scorer = PopulationScorer(resolved)
    vectors = _check_vectors(parameter_vectors, scorer.parameter_count)
    return scorer.compute_scores(vectors, np.full(len(vectors), seed), episodes)


def _check_vectors(vectors: Any, parameter_count: int) -> NDArray[np.float32]:
    """Return `vectors` as a finite float32 array (K, `parameter_count`)."""
    constraint = f"shape (K, {parameter_count}), with one row of the rule's {parameter_count} parameters per rule"
    if isinstance(vectors, list | tuple):
        vectors = [_convert_tensor(vector) for vector in vectors]
        if len(shapes := {np.shape(vector) for vector in vectors}) > 1:
            raise ValueError(f"`parameter_vectors` must have {constraint}, got rows of shapes {sorted(shapes)}")
    array = np.asarray(_convert_tensor(vectors))
    if array.shape[1:] != (parameter_count,):
        raise ValueError(f"`parameter_vectors` must have {constraint}, got shape {array.shape}")
    with np.errstate(over="ignore"):  # A float64 beyond the range of float32 is reported as infinite.
        return check_array("parameter_vectors", array, array.shape)


def _convert_tensor(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


class PopulationScorer:
    """Scores sets of weights for the policy of `resolved`, on its env. One instance serves any number of calls."""

    def __init__(self, resolved: ResolvedAgent) -> None:
        self.rule: Any = resolved.policy
        self.env_config = resolved.env_config
        if not isinstance(self.rule, nn.Module) or next(self.rule.parameters(), None) is None:
            raise ArgumentTypeError(f"`rule` must be a torch module with parameters, got {type(self.rule).__name__}")
        self.parameter_count = sum(parameter.numel() for parameter in self.rule.parameters())
        # `reference_env` would replace a damage function that the agent's file lacks.
        self._env: Any = self.env_config.make_env() if self.env_config.missing_kwargs else self.env_config.reference_env
        task = self.env_config.task
        if task is None:
            raise ValueError(f"`env` must be a grid env, got {self.env_config.env_id}")
        if (time_limit := get_time_limit(self._env)) is None:
            raise ValueError(f"`env` must have a time limit, got {self.env_config.env_id} without one")
        self.time_limit = time_limit
        channels = task.shape[0] + task.input_channels
        if isinstance(self.rule, Rule) and (self.rule.channels, self.rule.state_channels) != (channels, task.shape[0]):
            raise ValueError(
                f"`rule` must observe the env's {channels} channels, with input_channels={task.input_channels}, "
                f"got {self.rule.channels} channels and input_channels={self.rule.input_channels}"
            )

        is_on_cpu = next(self.rule.parameters()).is_cpu
        cpu_rule = self.rule if is_on_cpu else copy_module(self.rule).cpu()
        self._uses_rollout = is_plain_grid_env(self._env) and can_use_rollout(cpu_rule, task)
        max_elements = _BATCH_ELEMENTS_PER_THREAD * torch.get_num_threads() if is_on_cpu else _GPU_BATCH_ELEMENTS
        self._batch_size = max(1, max_elements // (math.prod(task.shape) + self.parameter_count))

    def compute_scores(self, vectors: NDArray[np.float32], first_seeds: IndexArray, episodes: int) -> Float64Array:
        """Return the mean final score of each of `vectors` (K, P), over `episodes` episodes from its first seed."""
        if not self._uses_rollout:
            return self._score_one_by_one(vectors, first_seeds, episodes)
        totals = np.zeros(len(vectors))
        grid_count = len(vectors) * episodes
        batch_count = math.ceil(grid_count / self._batch_size)
        for batch in range(batch_count):
            # Consecutive grids play the same episode, so that a batch draws few of them.
            grid_indices = np.arange(grid_count * batch // batch_count, grid_count * (batch + 1) // batch_count)
            offsets, rule_indices = np.divmod(grid_indices, len(vectors))
            scores = self._score_batch(vectors[rule_indices], first_seeds[rule_indices] + offsets)
            np.add.at(totals, rule_indices, scores)
        return totals / episodes

    def _score_batch(self, vectors: NDArray[np.float32], seeds: IndexArray) -> Float64Array:
        """Return the final score of `vectors[i]` in the episode of `seeds[i]`."""
        distinct_seeds, indices = np.unique(seeds, return_inverse=True)
        originals = self._env.unwrapped.make_episodes([np.random.default_rng(seed) for seed in distinct_seeds], None)
        episodes = _RepeatedEpisodes(originals, indices)
        population = RulePopulation(self.rule, torch.from_numpy(vectors))
        # An extinct grid never changes, so playing on alters its score only if its target is switched.
        switch_step = episodes.task.switch_step
        steps_before_switch = switch_step - 1 if switch_step is not None and switch_step <= self.time_limit else 0
        is_terminated = np.zeros(len(vectors), bool)
        early_scores = np.zeros(len(vectors))
        if steps_before_switch:
            advance_by_rollout(population, episodes, steps_before_switch)
            is_terminated, early_scores = episodes.get_done_mask(), episodes.info()["score"]
        advance_by_rollout(population, episodes, self.time_limit - steps_before_switch)
        return np.where(is_terminated, early_scores, episodes.info()["score"])

    def _score_one_by_one(self, vectors: NDArray[np.float32], first_seeds: IndexArray, episodes: int) -> Float64Array:
        scores = np.empty(len(vectors))
        for index, seed in enumerate(first_seeds.tolist()):
            member = copy_module(self.rule)  # A custom rule may keep state between calls.
            vector_to_parameters(torch.tensor(vectors[index]).to(next(member.parameters())), member.parameters())
            scores[index] = np.mean(play_episodes(member, self.env_config, range(seed, seed + episodes))["score"])
        return scores


class _RepeatedEpisodes(GridEpisodes):
    """Copies of the new episodes `originals` at `indices`. Their fire masks must not depend on their states.

    Copying is much faster than drawing each episode's setup, damage and fire masks again.
    """

    def __init__(self, originals: GridEpisodes, indices: IndexArray) -> None:
        for name, value in vars(originals).items():
            setattr(self, name, value[indices] if isinstance(value, np.ndarray) else value)
        self._originals = originals
        self._indices = indices

    def draw_fire(self) -> BoolArray:
        return self._originals.draw_fire()[self._indices]
