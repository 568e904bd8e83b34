"""A training run, which receives a trainer's reports and forwards them to the callbacks."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from nca_envs.frames import Frame
from nca_envs.grid.task import Task
from nca_policies.serialization.agent_file import as_agent

from ..recipes.base import Settings
from . import provenance
from .cost import Parent, make_unknown_parent, summarize_cost
from .hashing import SettingHashes, hash_weights


class TrainingFailedError(ValueError):
    """Training finished, but the agent is unusable. The `run` attribute is available for inspection."""

    run: "Run"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


# An object whose state is saved in a checkpoint and restored on resume.
Checkpointable = Stateful | np.random.Generator | torch.Generator | dict[str, Any]


class Trainer(Protocol):
    """A training method. It is constructed from its settings, writes no file and prints nothing."""

    total: int
    """The number of updates or env steps in the run."""
    cost_in_env_steps: int
    """The run's approximate cost in env steps, from the settings alone. It sizes the periodic evaluation."""
    parts: dict[str, Checkpointable]
    """All the state that a checkpoint must store."""
    task: Task | None
    """The task, if the env is a grid of cells."""

    @property
    def agent(self) -> Any:
        """The rule or policy in training, with the `record` of its env."""

    def train(self, run: "Run") -> None:
        """Train from `run.done` to `total`, and report through the methods of `run`."""


def has_finite_weights(agent: torch.nn.Module) -> torch.Tensor:
    """Return whether every weight is finite, as a tensor on the agent's device."""
    return torch.stack([parameter.isfinite().all() for parameter in agent.parameters()]).all()


class Callback:
    """The base class of the `callbacks` of `train`. Override the hooks that you need.

    Attributes:
        accepts_skipped_updates: set it to True if `on_progress` need not be called after every update. Backpropagation
            on a GPU then waits for the device only every few updates, which is faster.
    """

    accepts_skipped_updates = False

    def on_start(self, run: "Run") -> None:
        """Called before the first update, also when a run is resumed."""

    def on_figures(self, run: "Run", step: int, figures: Mapping[str, float]) -> None:
        """Called with metrics under tags such as "train/loss". They are also the last row of `run.history`."""

    def on_evaluation(self, run: "Run", step: int, metrics: Mapping[str, float]) -> None:
        """Called with metrics under tags such as "eval/score". They are also in the last row of `run.history`."""

    def on_picture(self, run: "Run", step: int, tag: str, frames: Sequence[Frame]) -> None:
        """Called with one frame or an animation. Images are rendered only if some callback overrides this."""

    def on_note(self, run: "Run", text: str) -> None:
        """Called with a message for the user."""

    def on_progress(self, run: "Run", status: str) -> None:
        """Called whenever `run.done` advances, at a point from which the run can be resumed."""

    def on_finish(self, run: "Run") -> None:
        """Called after the last update."""

    def on_close(self, run: "Run") -> None:
        """Called last, even if the run raises an exception."""


class Run:
    """The return value of `train`, and the first argument of each callback hook.

    Attributes:
        name: the recipe's name.
        settings: the recipe's settings, with the overrides applied.
        history: one dict per update, with keys such as `step` and `loss`. `pandas.DataFrame` accepts the list.
            The rows of evaluated updates also have keys such as `eval/score`.
        done: the number of completed updates or env steps, out of `total`.
        results: the trainer's entries for the agent's record, such as `env_steps`.
        folder: the output directory, or None.
        parents: the trained networks that it started from, whose cost its agent's record includes.
    """

    def __init__(
        self, name: str, settings: Settings, trainer: Trainer, callbacks: Sequence[Callback], folder: Path | None
    ) -> None:
        self.name = name
        self.settings = settings
        self.trainer = trainer
        self.callbacks = callbacks
        self.folder = folder
        self.history: list[dict[str, float]] = []
        self.results: dict[str, Any] = {}
        self.parents: list[Parent] = []
        self.setting_hashes: SettingHashes = {}
        self.total = trainer.total
        self.done = 0
        self.seconds = 0.0
        self._start_time = time.perf_counter()
        self._finished_agent: Any = None

    @property
    def agent(self) -> Any:
        """The agent as `load` returns it, with SB3's `predict` and a `record`. After training it is on the CPU."""
        if self._finished_agent is not None:
            return self._finished_agent
        cost = summarize_cost(self.results.get("env_steps"), self.seconds, self.parents)
        cost |= {"done": self.done, "threads": torch.get_num_threads()}
        recipe = {"name": self.name} | self.settings.described()
        self.trainer.agent.record.training = {"recipe": recipe, **self.results, **cost, **provenance.get_provenance()}
        agent, agent_record = as_agent(self.trainer.agent)
        agent.record = agent_record
        return agent

    def carry_out(self) -> None:
        """Train to completion, and call the callbacks."""
        started: list[Callback] = []
        try:
            initial_hash = hash_weights(self.trainer.agent.state_dict())
            for callback in self.callbacks:
                callback.on_start(self)
                started.append(callback)
            if hash_weights(self.trainer.agent.state_dict()) != initial_hash:  # A callback has loaded other weights.
                self.parents.append(make_unknown_parent())
            self._start_time = time.perf_counter() - self.seconds
            self.trainer.train(self)
            self.seconds = time.perf_counter() - self._start_time
            self.check_finite()
            self._finished_agent = self.agent.cpu().eval()
            for callback in self.callbacks:
                callback.on_finish(self)
        finally:
            for callback in reversed(started):
                callback.on_close(self)

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        """Add a row to the history. A tag such as "train/loss" gives the key "loss"."""
        self.history.append({"step": step} | {tag.rpartition("/")[2]: float(value) for tag, value in figures.items()})
        for callback in self.callbacks:
            callback.on_figures(self, step, figures)

    def log_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Add `metrics` to the last row of the history, with their whole tags, such as "eval/score", as keys."""
        self.history[-1] |= {tag: float(value) for tag, value in metrics.items()}
        for callback in self.callbacks:
            callback.on_evaluation(self, int(self.history[-1]["step"]), metrics)

    @property
    def wants_pictures(self) -> bool:
        """Whether any callback overrides `on_picture`. If none does, trainers skip rendering."""
        return any(type(callback).on_picture is not Callback.on_picture for callback in self.callbacks)

    @property
    def needs_every_update(self) -> bool:
        """Whether some callback's `on_progress` must be called after every update."""
        hooks = (callback.on_progress for callback in self.callbacks if not callback.accepts_skipped_updates)
        return any(getattr(hook, "__func__", None) is not Callback.on_progress for hook in hooks)

    def show(self, tag: str, step: int, frames: Sequence[Frame]) -> None:
        for callback in self.callbacks:
            callback.on_picture(self, step, tag, frames)

    def note(self, text: str) -> None:
        for callback in self.callbacks:
            callback.on_note(self, text)

    def advance(self, done: int, status: str) -> None:
        """Set `done` and call `on_progress`. Trainers call this only where their `parts` suffice to resume the run."""
        self.done = done
        self.seconds = time.perf_counter() - self._start_time
        for callback in self.callbacks:
            callback.on_progress(self, status)

    def check_finite(self) -> None:
        """Raise a FloatingPointError if any weight is NaN or infinite. This synchronizes with the device."""
        if not has_finite_weights(self.trainer.agent):
            raise FloatingPointError(f"the weights are no longer finite at step {self.done:,}; lower `learning_rate`")

    def __repr__(self) -> str:
        return f"<Run of {self.name}: {self.done:,} of {self.total:,} in {self.seconds:.0f} s>"

    def _repr_html_(self) -> str:
        from ..reports.history import render_history  # It needs matplotlib, which training does not.

        return render_history(f"{self.name}: {self.done:,} of {self.total:,} in {self.seconds:.0f} s", self.history)
