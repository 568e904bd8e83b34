"""The callbacks that `train` and sweeps add: the progress bar, TensorBoard, the history and checkpoints."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from nca_envs.frames import Frame
from nca_envs.storage import write_atomically
from nca_policies.serialization.agent_file import AGENT_FILE, save

from ..reports.frames import encode_png
from .checkpoint import Checkpoints
from .event_log import EventLog
from .progress import make_progress_bar
from .resuming import capture_state
from .run import Callback, Run

TARGET_TAG = "target"


class Progress(Callback):
    """Shows a progress bar and the run's notes on standard error."""

    accepts_skipped_updates = True

    def on_start(self, run: Run) -> None:
        self._bar = make_progress_bar(run.name, run.total, shown=True, done=run.done)

    def on_note(self, run: Run, text: str) -> None:
        self._bar.write(text, file=self._bar.fp)

    def on_progress(self, run: Run, status: str) -> None:
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(run.done - self._bar.n)

    def on_close(self, run: Run) -> None:
        self._bar.close()


class TensorBoard(Callback):
    """Logs the settings, metrics and images to `directory`, and saves the target there as target.png.

    `setting_labels` replace the logged values of some settings.
    """

    def __init__(self, directory: Path, setting_labels: Mapping[str, str] | None = None) -> None:
        self.directory = directory
        self._setting_labels = dict(setting_labels or {})

    def on_start(self, run: Run) -> None:
        self._log = EventLog(self.directory, first_step=run.done + 1)
        settings = {"recipe": run.name} | run.settings.described() | self._setting_labels
        self._log.add_hyperparameters(settings, run.done + 1)

    def on_figures(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        self._log.add_scalars(metrics, step)

    def on_evaluation(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        self._log.add_scalars(metrics, step)

    def on_picture(self, run: Run, step: int, tag: str, frames: Sequence[Frame]) -> None:
        self._log.add_image(tag, frames, step)
        if tag == TARGET_TAG:
            write_atomically(self.directory / "target.png", encode_png(frames[0]))

    def on_close(self, run: Run) -> None:
        self._log.close()


class HistoryCopy(Callback):
    """Appends the run's history to `rows` when it ends, which preserves it even if `train` raises an exception."""

    def __init__(self, rows: list[dict[str, float]]) -> None:
        self._rows = rows

    def on_close(self, run: Run) -> None:
        self._rows += run.history


class Checkpointing(Callback):
    """Overwrites the agent and the checkpoint in `directory` every `seconds`. A finished run keeps only its agent."""

    accepts_skipped_updates = True

    def __init__(self, directory: Path, seconds: float) -> None:
        self._agent_path = directory / AGENT_FILE
        self._checkpoints = Checkpoints(directory, seconds)

    def on_start(self, run: Run) -> None:
        self._checkpoints.write(run.name, capture_state(run))

    def on_progress(self, run: Run, status: str) -> None:
        if self._checkpoints.is_due() or not self._agent_path.exists():
            run.check_finite()  # Non-finite weights must never overwrite the last good agent and checkpoint.
            save(run.agent, self._agent_path)
            self._checkpoints.write(run.name, capture_state(run))

    def on_finish(self, run: Run) -> None:
        save(run.agent, self._agent_path)
        self._checkpoints.finish()
