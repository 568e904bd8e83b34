"""SB3's PPO on the cells of a grid env, with blueprint rewards: regenerate-ppo and similar recipes."""

import copy
import math
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from torch import nn

from nca_envs.checks import check_float, check_int
from nca_envs.grid.task import Task
from nca_envs.vector.blueprint import BlueprintVecEnv
from nca_policies.optimization import compute_lr_factors
from nca_policies.record import Record
from nca_policies.sb3.simplex_policy import SimplexBuffer, SimplexPolicy

from ..recipes.cells import CellPPO, PatternPPO, PicturePPO
from ..runs.run import Checkpointable, Run
from .optimizers import get_policy_kwargs
from .ppo import compute_env_seed, train_model
from .task_setup import log_target, make_task

_STEPS_PER_ROLLOUT = 8
_WARMUP_UPDATES = 80
# The fraction of the run over which `coaching` decays to 0.
_COACHING_FRACTION = 0.4


class CellTrainer:
    """An MLP on `BlueprintVecEnv`, with schedules for the noise, the learning rate and the teacher forcing."""

    def __init__(self, settings: PicturePPO | PatternPPO) -> None:
        self.settings = settings
        check_int("steps", settings.steps, 1, 10**12)
        _check_schedule("noise", settings.noise)
        for name in ("update_noise", "max_distance"):
            if getattr(settings, name) != ():
                _check_schedule(name, getattr(settings, name))
        check_float("coaching", settings.coaching, 0, 1)
        check_float("learning_rate", settings.learning_rate, 0, 1, above=True)

        task, record, damage_interval = _make_training_task(settings)
        self.task: Task | None = task
        self.env = BlueprintVecEnv(
            task,
            settings.grids,
            tries=settings.tries,
            periods=settings.periods,
            nested_periods=settings.nested_periods,
            wound_every=damage_interval,
            acting_fraction=settings.acting_fraction,
            stray_probability=settings.stray_probability,
            max_episode_steps=settings.episode_steps,
        )
        self.model = _make_model(settings, self.env)
        self._rollout_size = self.model.n_steps * self.env.num_envs
        self.total = math.ceil(settings.steps / self._rollout_size) * self._rollout_size
        # Training on about 8 cells takes as long as a grid's step.
        self.cost_in_env_steps = self.total // (8 * self.env.tries)
        self.agent: Any = self.model.policy
        self.agent.record = record  # type: ignore[assignment]
        self.counts = {"grid_steps": 0}
        self.parts: dict[str, Checkpointable] = {
            "policy": self.agent,
            "optimizer": self.agent.optimizer,
            "counts": self.counts,
        }

    def train(self, run: Run) -> None:
        log_target(run)
        self.env.grid_steps = self.counts["grid_steps"]
        self.env.seed(compute_env_seed(self.settings.seed, 0, run.done))
        train_model(self.model, run, self.total, self._anneal)
        run.results["env_steps"] = self.env.grid_steps

    def _anneal(self, model: OnPolicyAlgorithm, progress_remaining: float) -> None:
        settings = self.settings
        rollout_index = (1 - progress_remaining) * self.total // self._rollout_size
        rollouts_remaining = 1 - rollout_index / (self.total // self._rollout_size)
        warmup = _WARMUP_UPDATES // model.n_steps
        factors = compute_lr_factors(rollout_index + 1, rollouts_remaining, warmup_updates=warmup, hold_fraction=0.5)
        model.lr_schedule = lambda _: settings.learning_rate * min(factors)
        self.agent.log_std.fill_(_interpolate_logarithm(settings.noise, progress_remaining))
        if settings.update_noise:
            self.env.update_noise = math.exp(_interpolate_logarithm(settings.update_noise, progress_remaining))
        if settings.max_distance:
            self.env.max_distance = math.exp(_interpolate_logarithm(settings.max_distance, progress_remaining))
        self.env.coaching = settings.coaching * max(0, 1 - (1 - progress_remaining) / _COACHING_FRACTION)
        self.counts["grid_steps"] = self.env.grid_steps


def _check_schedule(name: str, schedule: tuple[float, ...]) -> None:
    if np.shape(schedule) != (2,):
        raise ValueError(f"`{name}` must be a pair (initial, final), got {schedule!r}")
    for value in schedule:
        check_float(name, value, 0, 10, above=True)


def _interpolate_logarithm(schedule: tuple[float, ...], progress_remaining: float) -> float:
    """Return the logarithm of a value that moves geometrically from `schedule[0]` to `schedule[1]`."""
    initial, final = map(math.log, schedule)
    return final + (initial - final) * progress_remaining


def _make_training_task(settings: PicturePPO | PatternPPO) -> tuple[Task, Record, int]:
    """Return the training task, the record of the registered env, and the steps between damage events."""
    if isinstance(settings, PatternPPO):
        env = Record(settings.env, {"target": settings.target}).make_env()
        return env.get_wrapper_attr("task"), Record.of(env), 0
    task, record = make_task(settings, morphogen=settings.morphogen)
    training_task = copy.copy(task)
    training_task.wound_step = check_int("wound_step", settings.wound_step, 1, 10**9)
    return training_task, record, settings.wound_every


def _make_model(settings: CellPPO, env: BlueprintVecEnv) -> PPO:
    policy_kwargs = {
        "net_arch": {"pi": [check_int("widths", width, 1, 4096) for width in settings.widths], "vf": []},
        "activation_fn": nn.ReLU,
        **get_policy_kwargs(settings, refresh=20),
    }
    is_simplex = settings.tries is None
    model = PPO(
        SimplexPolicy if is_simplex else "MlpPolicy",
        env,
        # One update moves the actions by more than the simplex's small noise, so PPO would clip most later samples.
        n_steps=1 if is_simplex else _STEPS_PER_ROLLOUT,
        batch_size=env.num_envs,
        rollout_buffer_class=SimplexBuffer if is_simplex else None,
        n_epochs=1,
        gamma=0,
        policy_kwargs=policy_kwargs,
        seed=settings.seed,
        device=settings.device,
    )
    # The rewards already include a baseline, and the noise follows a schedule, so neither is learned.
    for parameter in (*model.policy.value_net.parameters(), model.policy.log_std):
        torch.nn.init.zeros_(parameter.requires_grad_(False))
    return model
