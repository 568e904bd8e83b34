"""Tenfold episodes, which test whether an outside agent keeps its world beyond the env's time limit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nca_envs.episode_env import get_time_limit

from . import LONG_EPISODE_FACTOR
from .agents import ResolvedAgent
from .returns import play_episodes


def has_long_episodes(resolved: ResolvedAgent) -> bool:
    """Return whether `measure_long_episodes` applies. A wrapped env cannot be rebuilt with another time limit."""
    env_config = resolved.env_config
    is_rebuildable = env_config.template_env is None and get_time_limit(env_config.reference_env) is not None
    return resolved.env_family.has_outside_agent and is_rebuildable


def measure_long_episodes(
    resolved: ResolvedAgent, seeds: range, on_progress: Callable[[int], object] = lambda episodes: None
) -> dict[str, Any]:
    """Play `seeds` with the env's time limit and `horizon` both multiplied by `LONG_EPISODE_FACTOR`.

    Returns:
        The time limit as `steps`, the mean `score`, the fraction of episodes that `terminated` before the limit, and
        each episode's values as `scores` and `lengths`.
    """
    env = resolved.env_config.reference_env
    steps = LONG_EPISODE_FACTOR * (get_time_limit(env) or 0)
    horizon = LONG_EPISODE_FACTOR * env.get_wrapper_attr("horizon")
    env_config = resolved.env_config.with_overrides(max_episode_steps=steps, horizon=horizon)
    metrics = play_episodes(resolved.policy, env_config, seeds, on_progress)
    lengths = np.array(metrics["length"], int)
    return {
        "steps": steps,
        "score": float(np.mean(metrics["score"])),
        "terminated": float(np.mean(lengths < steps)),
        "scores": metrics["score"],
        "lengths": lengths.tolist(),
    }
