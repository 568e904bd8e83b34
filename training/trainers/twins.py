"""The policy gradient on twin grids, from the env's reward: the recipe regenerate-env-reward."""

import math
from typing import Any

from nca_envs.checks import check_int
from nca_envs.grid.task import Task
from nca_envs.morphogenesis.dynamics import VISIBLE
from nca_envs.vector.twins import HIDDEN_CHANNELS, TwinVecEnv
from nca_policies.sb3.twin_gradient import TwinGradient

from .. import user_code
from ..recipes.twins import Twins
from ..runs.run import Checkpointable, Run
from .optimizers import get_policy_kwargs
from .ppo import compute_env_seed, train_model
from .task_setup import log_target, make_task


class TwinTrainer:
    """Trains an `MlpPolicy` with `TwinGradient` on the env's episodes."""

    def __init__(self, settings: Twins) -> None:
        self.settings = settings
        task, record = make_task(settings)
        self.task: Task | None = task
        self.env = TwinVecEnv(
            _drop_unused_channels(task, settings),
            settings.grids,
            twins=settings.twins,
            horizon=settings.horizon,
            discount=settings.discount,
            extend_probability=settings.extend_probability,
            active_channels=settings.active_channels,
        )
        round_steps = settings.grids * settings.twins * settings.horizon
        self.total = math.ceil(check_int("steps", settings.steps, 1, 10**12) / round_steps) * round_steps
        self.cost_in_env_steps = self.total

        widths = [check_int("widths", width, 1, 4096) for width in settings.widths]
        self.model = TwinGradient(
            "MlpPolicy",
            self.env,
            settings.learning_rate,
            visible_noise=settings.visible_noise,
            hidden_noise=settings.hidden_noise,
            clip_ratio=settings.clip_ratio,
            policy_kwargs={"net_arch": {"pi": widths, "vf": []}, **get_policy_kwargs(settings)},
            seed=settings.seed,
            device=settings.device,
        )
        if settings.rule is not None:
            self.model.load_rule(user_code.resolve(settings.rule))
        self.agent: Any = self.model.policy
        self.agent.record = record  # type: ignore[assignment]
        self.parts: dict[str, Checkpointable] = {"policy": self.agent, "optimizer": self.agent.optimizer}

    def train(self, run: Run) -> None:
        log_target(run)
        if run.done:  # A resumed run must not repeat its first episodes.
            self.env.seed(compute_env_seed(self.settings.seed, 0, run.done))
        # `TwinGradient` has its own schedule, which counts from the start of the run even after a resume.
        train_model(self.model, run, self.total, anneal=lambda model, progress_remaining: None)
        run.results["env_steps"] = self.total


def _drop_unused_channels(task: Task, settings: Twins) -> Task:
    """Return the task with only the channels that the rule uses, which has equal dynamics and is a sixth faster."""
    components = (settings.task, settings.start, settings.objective, settings.physics)
    if any(component is not None for component in components):  # Custom components may read any channel.
        return task
    channel_count = settings.active_channels or VISIBLE + HIDDEN_CHANNELS
    return make_task(settings, channels=check_int("active_channels", channel_count, VISIBLE, task.shape[0]))[0]
