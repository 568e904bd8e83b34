"""Backpropagation through BraiNCA's pattern task: the recipe pattern."""

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from nca_envs.checks import check_float, check_int
from nca_envs.grid.task import Task
from nca_envs.pattern.task import PatternTask
from nca_policies.optimization import compute_lr_factors, compute_normalized_gradients, step_optimizer
from nca_policies.record import Record
from nca_policies.rules.brainca import PatternRule

from ..recipes.backpropagation import Pattern
from ..runs.devices import copy_to_device, copy_to_host, resolve_device
from ..runs.run import Checkpointable, Run
from .optimizers import make_optimizer
from .task_setup import log_episode

# A GRU's output lies within ±1, which is too narrow for logits. Scaling does not change the argmax.
_LOGIT_SCALE = 4.0
_LOSS_STEPS = 10
# Once the mean accuracy of this many episodes reaches the goal, as many new episodes with frozen weights confirm it.
_WINDOW = 16
_IMAGE_INTERVAL = 250


class PatternTrainer:
    """Each episode is one rollout and one update. `record.training["reached"]` says whether `accuracy` was reached."""

    def __init__(self, settings: Pattern) -> None:
        self.settings = settings
        self.total = check_int("episodes", settings.episodes, 1, 10**8)
        check_float("accuracy", settings.accuracy, 0, 1)
        check_float("learning_rate", settings.learning_rate, 0, 10, above=True)
        env = gym.make("NCA/Pattern-v0", target=settings.target, channels=settings.channels)
        self.pattern: PatternTask = env.get_wrapper_attr("task")
        self.task: Task | None = self.pattern
        self.cost_in_env_steps = 3 * self.total * self.pattern.episode_steps  # Forward and backward passes.
        self.target = copy_to_device(self.pattern.target[None], resolve_device(settings.device))

        self.agent = PatternRule(
            settings.channels,
            shape=self.pattern.labels.shape,
            neighbourhood=settings.neighbourhood,
            long_range=settings.long_range,
            compass=settings.compass,
        ).to(self.target.device)
        self.agent.record = Record.of(env)
        self.optimizer = make_optimizer(
            settings, self.agent.parameters(), settings.learning_rate, betas=(0.9, 0.95), refresh=2
        )
        self.rng = np.random.default_rng(settings.seed)
        self.fixed_start = self.pattern.draw(self.rng).grid if settings.fixed_start else None
        self.window = {"recent": np.zeros(1 if settings.fixed_start else _WINDOW)}
        self.parts: dict[str, Checkpointable] = {"rule": self.agent, "optimizer": self.optimizer, "rng": self.rng}
        self.parts["window"] = self.window

    def train(self, run: Run) -> None:
        done = run.done
        reached = False
        while done < self.total:
            last_grids = self._run_episodes(1)
            done += 1
            loss = self.pattern.objective.errors(_LOGIT_SCALE * last_grids[:, 0], self.target).mean()
            finite_flag = compute_normalized_gradients(self.agent, loss)
            loss_value, gradient_finite, final = copy_to_host(loss, finite_flag, last_grids[-1])
            accuracies = self._compute_accuracies(final)
            run.log(done, {"train/loss": float(loss_value), "train/accuracy": accuracies[0]})
            reached, extra_episodes = self._check_goal(accuracies[0])
            done += extra_episodes
            if reached or done >= self.total:
                break
            lr_factors = compute_lr_factors(done, 1 - (done - 1) / self.total, warmup_updates=10, hold_fraction=0.5)
            if not gradient_finite:
                raise FloatingPointError(f"the gradient is no longer finite at step {done:,}; lower `learning_rate`")
            step_optimizer(self.optimizer, self.settings.learning_rate * min(lr_factors))
            run.advance(done, f"accuracy {accuracies[0]:.1%}")
            if done % _IMAGE_INTERVAL == 0:
                log_episode(run, done, f"after {done:,} episodes")
        run.done = done
        run.results |= {"reached": reached, "env_steps": done * self.pattern.episode_steps}
        log_episode(run, done, f"after {done:,} episodes")
        outcome = "Reached" if reached else "Did not reach"
        run.note(f"{outcome} {self.settings.accuracy:.0%} accuracy in {done:,} episodes.")

    def _run_episodes(self, count: int) -> Tensor:
        """Return the last `_LOSS_STEPS` grids of `count` episodes, shape (steps, count, C, H, W)."""
        fixed = self.fixed_start
        starts = np.stack([self.pattern.draw(self.rng).grid if fixed is None else fixed for _ in range(count)])
        grids = self.agent.history(copy_to_device(starts, self.target.device), self.pattern.episode_steps)
        return grids[-_LOSS_STEPS:]

    def _compute_accuracies(self, grids: np.ndarray) -> np.ndarray:
        return self.pattern.objective.figures(grids, self.pattern.target[None])["accuracy"]

    def _check_goal(self, accuracy: float) -> tuple[bool, int]:
        """Return whether training can stop, and the number of extra episodes used to confirm it."""
        recent = self.window["recent"]
        recent[:] = np.append(recent[1:], accuracy)
        if recent.mean() < self.settings.accuracy:
            return False, 0
        if self.settings.fixed_start:
            return True, 0
        with torch.no_grad():
            test_accuracies = self._compute_accuracies(*copy_to_host(self._run_episodes(_WINDOW)[-1]))
        recent[:] = 0
        standard_error = test_accuracies.std(ddof=1) / _WINDOW**0.5
        return bool(test_accuracies.mean() - 3 * standard_error >= self.settings.accuracy), _WINDOW
