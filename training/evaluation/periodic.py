"""`PeriodicEvaluation`: the callback that evaluates the agent during training, for learning curves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nca_envs.checks import check_int
from nca_envs.episode_env import get_time_limit
from nca_policies.copying import copy_module
from nca_policies.rules.base import Rule

from ..runs.devices import resolve_device
from ..runs.randomness import seed_global_rngs
from ..runs.run import Callback, Run
from . import TUNING_SEED
from .agents import resolve_agent
from .returns import play_episodes

# The env steps of all of a run's evaluations, as a fraction of the trainer's `cost_in_env_steps`.
_COST_FRACTION = 0.03
# A rule trains about this many times as fast on a GPU, while the envs that evaluate it stay on the CPU.
_GPU_SPEEDUP = 25
_MAX_DEFAULT_COUNT = 20
_MAX_DEFAULT_EPISODES = 8
# The time limit for an env that has none, whose episodes might otherwise never end.
_FALLBACK_TIME_LIMIT = 1000
_REWARD_TAG = "eval/mean_reward"
_SB3_TAGS = {"return": _REWARD_TAG, "length": "eval/mean_ep_length"}


class PeriodicEvaluation(Callback):
    """Evaluates the agent at evenly spaced steps, the last at the end of the run.

    `train` adds one unless `callbacks` has one. Every evaluation plays the same episodes of the agent's env, from seed
    500,000, with deterministic actions. It logs `eval/mean_reward`, `eval/mean_ep_length` and, where they exist,
    `eval/score` and the task's metrics. It does not change the result of training.

    The defaults scale with the run, so that evaluation takes a few percent of it. They do not depend on the clock, so
    all seeds of a recipe are evaluated at the same steps.

    Args:
        count: the number of evaluations; by default at most 20. 0 disables evaluation.
        episodes: the number of episodes in each; by default at most 8.
    """

    accepts_skipped_updates = True

    def __init__(self, count: int | None = None, episodes: int | None = None) -> None:
        self.count = None if count is None else check_int("count", count, 0, 10**9)
        self.episodes = None if episodes is None else check_int("episodes", episodes, 1, 100_000)

    def on_start(self, run: Run) -> None:
        self._previous_done = run.done
        self._count = 0
        if self.count == 0:
            return
        env_config = run.trainer.agent.record.env_config
        time_limit = get_time_limit(env_config.reference_env)
        self._env_kwargs: dict[str, Any] = {} if time_limit else {"max_episode_steps": _FALLBACK_TIME_LIMIT}
        episode_budget = int(_compute_step_budget(run) / (time_limit or _FALLBACK_TIME_LIMIT))
        # Even one episode would be a large part of a tiny run, unless the run also renders images.
        if episode_budget == 0 and self.count is None and self.episodes is None and not run.wants_pictures:
            return
        default_count = episode_budget // self.episodes if self.episodes else round(math.sqrt(episode_budget))
        self._count = self.count or min(max(default_count, 1), _MAX_DEFAULT_COUNT)
        episode_count = self.episodes or min(max(episode_budget // self._count, 1), _MAX_DEFAULT_EPISODES)
        self._seeds = range(TUNING_SEED, TUNING_SEED + episode_count)

    def on_progress(self, run: Run, status: str) -> None:
        if run.done * self._count // run.total > self._previous_done * self._count // run.total:
            self._evaluate_agent(run)
        self._previous_done = run.done

    def on_finish(self, run: Run) -> None:
        self._evaluate_agent(run)  # A trainer that stops early does not reach the last scheduled evaluation.

    def _evaluate_agent(self, run: Run) -> None:
        if not self._count or not run.history or _REWARD_TAG in run.history[-1]:
            return
        run.check_finite()
        try:
            # An agent or an env may use the global generators, and `predict` may change a module's state.
            with seed_global_rngs(TUNING_SEED, resolve_device(run.settings.device)):
                resolved = resolve_agent(copy_module(run.agent), **self._env_kwargs)
                per_episode = play_episodes(resolved.policy, resolved.env_config, self._seeds)
        except ValueError as error:  # Such as a non-finite action, from which training may still recover.
            run.note(f"Skipped the evaluation at step {run.done:,}: {error}")
            return
        run.log_evaluation(
            {_SB3_TAGS.get(name, f"eval/{name}"): float(np.mean(values)) for name, values in per_episode.items()}
        )


def _compute_step_budget(run: Run) -> float:
    """Return the env steps that all of the run's evaluations may take."""
    agent = run.trainer.agent
    is_gpu_rule = isinstance(agent, Rule) and next(agent.parameters()).is_cuda
    return _COST_FRACTION * run.trainer.cost_in_env_steps / (_GPU_SPEEDUP if is_gpu_rule else 1)


def add_default_evaluation(callbacks: Sequence[Callback]) -> list[Callback]:
    """Return `callbacks` with a `PeriodicEvaluation` first, so that the others see its metrics in the same update."""
    evaluations: list[Callback] = [callback for callback in callbacks if isinstance(callback, PeriodicEvaluation)]
    if len(evaluations) > 1:
        raise ValueError(f"`callbacks` must have at most one PeriodicEvaluation, got {len(evaluations)}")
    others = [callback for callback in callbacks if not isinstance(callback, PeriodicEvaluation)]
    return [*(evaluations or [PeriodicEvaluation()]), *others]
