"""The scoring protocol. Any change that affects a metric requires a new `PROTOCOL` number."""

from typing import Any

import numpy as np

from nca_envs import ENV_IDS
from nca_envs.grid.episodes import GENERIC_METRICS
from nca_envs.morphogenesis.damage import FAMILIES
from nca_policies.env_config import EnvConfig

from ..evaluation import EPISODES, EPISODES_PER_FAMILY, EVALUATION_SEED, FAILURE_STEPS, LONG_EPISODES, recovery, returns
from ..evaluation.agents import ResolvedAgent
from ..evaluation.long_episodes import has_long_episodes, measure_long_episodes

PROTOCOL = 1
BOARDS = (*ENV_IDS, "LunarLander-v3")
# The metrics shown next to the score on the ids that have them, and their column headers.
METRIC_COLUMNS = {
    "disc": "disc score",
    "held_out": "held-out score",
    "recovery": "recovery",
    "failures": "failure rate",
}
# Over hundreds of steps, another processor's rounding can change whether an episode fails.
FAILURE_TOLERANCE = 0.02
# The number of decimal places of a record's metrics.
DECIMALS = 5


def make_env_config(env_id: str, *, morphogen: bool = False) -> EnvConfig:
    """Return the env config of a board: `env_id` with its registered kwargs."""
    return EnvConfig(env_id, {"morphogen": True} if morphogen else {})


def get_tolerance(env_id: str) -> float:
    """Return the absolute tolerance of a replay. Episodes amplify the rounding differences between processors."""
    return 0.002 if env_id in ENV_IDS else 0.5


def measure(resolved: ResolvedAgent, *, failures: bool = True, long_episodes: bool = True) -> dict[str, Any]:
    """Return the ranked `score`, its value for each evaluation seed as `episodes`, and any `METRIC_COLUMNS`.

    `task_metrics` has the means of the objective's own metrics, if there are any.

    `failures` enables the failure rate, which takes most of the time and which version 1 records lack.
    `long_episodes` enables the key of that name on the outside agents' boards, which records before 0.3 lack.
    """
    task = resolved.env_config.task
    has_families = resolved.env_family.protocol == "recovery" and task is not None and task.wound_families
    episode_count = EPISODES_PER_FAMILY if has_families else EPISODES
    seeds = range(EVALUATION_SEED, EVALUATION_SEED + episode_count)
    metrics = {}
    task_metrics = {}
    if has_families and task is not None and task.damage:
        result = recovery.RecoveryEvaluator(resolved, FAILURE_STEPS if failures else 0).measure(seeds, list(FAMILIES))
        families = result["families"].values()
        episodes = np.mean([family["scores"] for family in families], 0)
        metrics["disc"] = result["env_score"]
        metrics["held_out"] = result["held_out_score"]
        metrics["recovery"] = np.mean([family["recovery"] for family in families])
        metrics["failures"] = result["failures"]
    else:
        episode_results = returns.play_episodes(resolved.policy, resolved.env_config, seeds)
        episodes = np.array(episode_results.get("score", episode_results["return"]))
        task_metrics = {
            name: round(float(np.mean(values)), DECIMALS)
            for name, values in episode_results.items()
            if name not in ("return", "length", *GENERIC_METRICS)
        }
    results = {"score": np.mean(episodes), **metrics, "episodes": episodes}
    rounded = {key: np.round(value, DECIMALS).tolist() for key, value in results.items() if value is not None}
    if long_episodes and has_long_episodes(resolved):
        summary = measure_long_episodes(resolved, range(EVALUATION_SEED, EVALUATION_SEED + LONG_EPISODES))
        rounded["long_episodes"] = {
            key: np.round(summary[key], DECIMALS).tolist() for key in ("scores", "lengths", "steps")
        }
    return rounded | ({"task_metrics": task_metrics} if task_metrics else {})
