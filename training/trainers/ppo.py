"""Training a Stable-Baselines3 model inside a `Run`: its log, schedules, images and progress."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from ..runs.run import Run
from .sb3_callback import MetricsCallback

_IMAGE_COUNT = 8

# Updates the model's hyperparameters, given the fraction of the run that remains.
Anneal = Callable[[OnPolicyAlgorithm, float], None]


def compute_env_seed(run_seed: int, stage: int, resumed_at: int) -> int:
    """Return an env seed that is distinct for each run, stage and resume, and above the default evaluation seeds."""
    return 10**9 + (run_seed * 10 + stage) * 1000 + resumed_at * 10**11


class _RunLogWriter(KVWriter):
    def __init__(self, run: Run) -> None:
        self.run = run

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        metrics = {key: value for key, value in key_values.items() if "tensorboard" not in (key_excluded[key] or ())}
        self.run.log(step, metrics)


class _RunCallback(MetricsCallback):
    """Before each rollout, reports the last update to `run` and calls `anneal`."""

    def __init__(self, run: Run, anneal: Anneal) -> None:
        super().__init__()
        self.run = run
        self.anneal = anneal

    def _on_rollout_start(self) -> None:
        self._report_update()
        self.anneal(self.model, 1 - self.model.num_timesteps / self.run.total)  # type: ignore[arg-type]

    def _on_training_end(self) -> None:
        self._report_update()

    def _report_update(self) -> None:
        run = self.run
        previous_done = run.done
        done = self.model.num_timesteps
        returns = [episode["r"] for episode in self.model.ep_info_buffer or ()]
        run.check_finite()
        if run.wants_pictures and done * _IMAGE_COUNT // run.total > previous_done * _IMAGE_COUNT // run.total:
            for tag, frames in self.render_images().items():
                run.show(tag, done, frames)
        if done > previous_done:
            self.model.dump_logs()
        run.advance(done, f"return {sum(returns) / len(returns):.3g}" if returns else "")


def train_model(model: OnPolicyAlgorithm, run: Run, end_step: int, anneal: Anneal) -> None:
    """Train from `run.done` to `end_step`. `anneal` is called before each rollout.

    SB3 schedules only the learning rate, and its `progress_remaining` would restart with each call.
    """
    model.num_timesteps = run.done
    model.set_logger(Logger(None, [_RunLogWriter(run)]))
    try:
        model.learn(end_step - run.done, _RunCallback(run, anneal), log_interval=None, reset_num_timesteps=False)  # type: ignore[arg-type]
    except (ValueError, RuntimeError):
        run.check_finite()  # Non-finite weights cause obscure errors inside torch. This raises one with the cause.
        raise
