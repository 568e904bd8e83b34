"""Returns, scores and metrics of complete episodes, on any env."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.episode_env import EpisodeEnv, Info, get_time_limit, to_info_dicts
from nca_envs.grid.env import GridEnv, get_task
from nca_envs.grid.episodes import GridEpisodes
from nca_envs.grid.objective import Objective
from nca_envs.interfaces import Agent, Float64Array
from nca_policies.env_config import EnvConfig

from .long_horizon import advance_episodes, can_use_rollout
from .player import GymEpisodes, Player
from .score_curve import ScoreRecorder

# Limits on the episodes in one `predict` call, and on the array elements that their envs hold.
_MAX_BATCH_SIZE = 100
_MAX_BATCH_ELEMENTS = 2_000_000
# The entries of the final `info` that are reported on an env without a task.
_FINAL_INFO_KEYS = ("score", "accuracy")
# The entries of a grid env's `info` that are not measurements.
_FLAG_KEYS = ("damaged", "goal")

# Each episode's return, length and final metrics.
_BatchResult = tuple[Float64Array, np.ndarray, list[Info]]


def has_own_failure_test(objective: Objective) -> bool:
    return type(objective).get_failure_mask is not Objective.get_failure_mask


def get_final_metrics(episodes: GridEpisodes) -> list[Info]:
    """Return each episode's metrics, and `failed` if the objective has its own definition of failure."""
    info = episodes.info()
    metrics = {name: info[name] for name in info if name not in _FLAG_KEYS and info[name].dtype.kind in "biuf"}
    objective = episodes.task.objective
    if has_own_failure_test(objective):
        metrics["failed"] = objective.get_failure_mask(episodes.grids, episodes.targets)
    return to_info_dicts(metrics)


def play_episodes(
    agent: Agent,
    env_config: EnvConfig,
    seeds: range,
    on_progress: Callable[[int], object] = lambda episodes: None,
    *,
    wrap: Callable[[gym.Env], gym.Env] | None = None,
    recorder: ScoreRecorder | None = None,
) -> dict[str, list[float]]:
    """Return each episode's return, length and final metrics.

    `on_progress` is called with the episode count of each finished batch, `wrap` is applied to each env, and `recorder`
    receives the scores of a grid env.
    """

    def make_env() -> gym.Env:
        return env_config.make_env() if wrap is None else wrap(env_config.make_env())

    envs = [make_env()]
    batch_size = min(_MAX_BATCH_SIZE, 1 + _MAX_BATCH_ELEMENTS // getattr(envs[0].unwrapped, "footprint", 1))
    uses_rollout = wrap is None and _can_replace_env(agent, envs[0])
    if not uses_rollout:
        envs += [make_env() for _ in seeds[1:batch_size]]
    metrics: dict[str, list[float]] = defaultdict(list)
    for start in range(0, len(seeds), batch_size):
        batch_seeds = seeds[start : start + batch_size]
        if uses_rollout:
            returns, lengths, infos = _play_by_rollout(agent, envs[0], batch_seeds, recorder)
        else:
            returns, lengths, infos = _play_by_steps(agent, envs[: len(batch_seeds)], batch_seeds, recorder)
        metrics["return"] += returns.tolist()
        metrics["length"] += lengths.astype(float).tolist()
        for key in infos[0]:
            if key not in ("return", "length") and all(key in info for info in infos):
                metrics[key] += [float(info[key]) for info in infos]
        on_progress(len(batch_seeds))
    for env in envs:
        env.close()
    return dict(metrics)


def is_plain_grid_env(env: gym.Env) -> bool:
    """Return whether `env` has a time limit and nothing else beyond its `GridEpisodes`, such as a wrapper."""
    if get_task(env) is None or env.spec is None or env.spec.additional_wrappers or get_time_limit(env) is None:
        return False
    env_class = type(env.unwrapped)
    return (env_class.step, env_class.reset) == (EpisodeEnv.step, EpisodeEnv.reset)


def _can_replace_env(agent: Agent, env: gym.Env) -> bool:
    """Return whether a rollout gives the episodes of `env`. Under a fixed mask, none of them terminates early."""
    task = get_task(env)
    return task is not None and is_plain_grid_env(env) and task.physics.has_fixed_mask and can_use_rollout(agent, task)


def _play_by_rollout(agent: Agent, env: gym.Env, seeds: range, recorder: ScoreRecorder | None) -> _BatchResult:
    assert isinstance(env.unwrapped, GridEnv)
    episodes = env.unwrapped.make_episodes([np.random.default_rng(seed) for seed in seeds], None)
    player = Player.on_grids(agent, episodes)
    for step in recorder.steps if recorder else [get_time_limit(env) or 0]:
        advance_episodes(player, step - int(episodes.steps[0]))
        if recorder:
            recorder.record(step, episodes.info()["score"].tolist(), episodes)
    return player.returns, episodes.steps, get_final_metrics(episodes)


def _play_by_steps(agent: Agent, envs: list[gym.Env], seeds: range, recorder: ScoreRecorder | None) -> _BatchResult:
    player = Player.on_envs(agent, envs, seeds)
    grids = [env.unwrapped.episodes for env in envs if isinstance(env.unwrapped, GridEnv)]
    if recorder:
        for step in _iter_steps(player, recorder.steps):
            recorder.record(step, [episodes.info()["score"].item() for episodes in grids], grids[0])
    player.play()
    infos = [{key: info[key] for key in _FINAL_INFO_KEYS if key in info} for info in player.episodes.infos]
    if grids:
        infos = [get_final_metrics(episodes)[0] | info for episodes, info in zip(grids, infos, strict=True)]
    return player.returns, player.episodes.steps, infos


def _iter_steps(player: Player[GymEpisodes], steps: list[int]) -> Iterator[int]:
    """Play up to each of `steps`, and yield it. An episode that has ended stays in its final state."""
    for step, step_count in zip(steps, np.diff(steps, prepend=0).tolist(), strict=True):
        for _ in range(step_count):
            if (playing := ~player.episodes.get_done_mask()).any():
                player.step(playing)
        yield step


def summarize_episodes(metrics: dict[str, list[float]], env_config: EnvConfig) -> dict[str, Any]:
    """Return the means of `metrics`, and the fraction of episodes that reach the env's `reward_threshold`."""
    result: dict[str, Any] = summarize_metrics({key: compute_finite_mean(values) for key, values in metrics.items()})
    spec = env_config.make_env().spec
    if spec is not None and spec.reward_threshold is not None:
        result["success"] = float(np.mean(np.array(metrics["return"]) >= spec.reward_threshold))
    if "mean_score" in result:
        result["score"] = result["mean_score"]
    per_episode = {key: [x if math.isfinite(x) else None for x in values] for key, values in metrics.items()}
    return result | {"std_return": float(np.std(metrics["return"])), "per_episode": per_episode}


def compute_finite_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the finite `values`, or None without any. A task's metric may be NaN where it is undefined."""
    finite_values = [value for value in values if value is not None and math.isfinite(value)]
    return float(np.mean(finite_values)) if finite_values else None


def summarize_metrics(means: dict[str, float | None]) -> dict[str, Any]:
    """Return a result's `mean_<name>` entries, and its `metrics`: the means other than the return and the length."""
    own_means = {name: mean for name, mean in means.items() if name not in ("return", "length")}
    return {f"mean_{name}": mean for name, mean in means.items()} | {"metrics": own_means}
