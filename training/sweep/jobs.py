"""One run of a sweep. All inputs are in its `Job` and all outputs in its `RunResult`, so workers share no disk."""

import contextlib
import math
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .histories import History, encode_history
from .values import SUBSTRATE, to_label

if TYPE_CHECKING:
    from ..runs.run import Callback

# The columns of a sweep's rows that are neither settings nor metrics.
_RESERVED_COLUMNS = ("run", "agent", "error")


class Job(NamedTuple):
    run: str  # A recipe's name, or "substrate".
    settings: dict[str, Any]
    evaluation_seeds: range
    target_image: bytes | None  # The content of the target's file, if it has one.
    callbacks: Sequence["Callback"] = ()
    has_event_log: bool = False  # Whether to return a TensorBoard log.


class RunResult(NamedTuple):
    metrics: dict[str, float]  # A missing metric is NaN.
    agent: bytes | None = None  # The content of the agent file.
    error: str | None = None  # The exception's type and message, on one line.
    traceback: str | None = None
    history: bytes | None = None  # The result of `encode_history`.
    event_log: bytes | None = None  # The content of the TensorBoard event file.


def describe_failure(error: BaseException) -> RunResult:
    """Return the result of a run that raised `error`."""
    message = " ".join(str(error).split())
    return RunResult(
        {}, error=f"{type(error).__name__}: {message}", traceback="".join(traceback.format_exception(error))
    )


def run_job(job: Job) -> RunResult:
    """Run `job`. An exception is returned in the result, with the history and the log up to that point."""
    history: History = []
    with tempfile.TemporaryDirectory() as temp_directory:
        log_directory = Path(temp_directory, "log")
        log_directory.mkdir()
        try:
            if job.run == SUBSTRATE:
                result = _simulate(job, history, log_directory)
            else:
                result = _train_on_one_thread(job, history, log_directory)
        except Exception as error:  # A failed run must not stop the others.
            result = describe_failure(error)
        event_log = next((path.read_bytes() for path in log_directory.glob("events.*")), None)
    return result._replace(history=encode_history(history), event_log=event_log)


def _simulate(job: Job, history: History, log_directory: Path) -> RunResult:
    """Run the substrate, and append its samples to `history`."""
    from ..runs.event_log import EventLog
    from ..substrate.row import tag_metrics
    from ..substrate.sampling import sample_metrics

    with contextlib.ExitStack() as stack:
        events = stack.enter_context(EventLog(log_directory)) if job.has_event_log else None
        if events is not None:
            events.add_hyperparameters(
                {name: to_label(job.run, name, value) for name, value in job.settings.items()}, 0
            )
        for row in sample_metrics(job.settings):
            history.append(row)
            if events is not None:
                events.add_scalars(tag_metrics(row), int(row["generation"]))
    return RunResult(history[-1])


def _train_on_one_thread(job: Job, history: History, log_directory: Path) -> RunResult:
    """Train on one thread, because the summation order, and so the result, depends on the thread count."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            return _train(job, history, log_directory, Path(temp_directory))
    finally:
        torch.set_num_threads(thread_count)


def _train(job: Job, history: History, log_directory: Path, temp_directory: Path) -> RunResult:
    """Train and evaluate an agent, and append the run's rows to `history`."""
    from nca_policies.serialization.agent_file import AGENT_FILE, save

    from ..api import train
    from ..evaluation.report import evaluate
    from ..runs.callbacks import HistoryCopy, TensorBoard

    # Each worker has its own core, but all would compete for one GPU.
    settings: dict[str, Any] = {"device": "cpu"} | job.settings
    setting_labels = {}
    if job.target_image is not None:
        settings["target"] = temp_directory / Path(job.settings["target"]).name
        settings["target"].write_bytes(job.target_image)
        setting_labels["target"] = settings["target"].name
    callbacks = [HistoryCopy(history), *job.callbacks]
    if job.has_event_log:
        callbacks.insert(0, TensorBoard(log_directory, setting_labels))
    agent = train(job.run, progress=False, callbacks=callbacks, **settings).agent
    agent.record.training["recipe"] |= setting_labels
    save(agent, temp_directory / AGENT_FILE)

    seeds = job.evaluation_seeds
    result = evaluate(agent, episodes=len(seeds), seed=seeds.start, families=(), probes=False, progress=False).result
    metrics = {}
    for key, value in result.items():
        if key.startswith("mean_") or key in ("success", "std_return"):
            name = key.removeprefix("mean_")
            is_taken = name in _RESERVED_COLUMNS or name in job.settings
            metrics[key if is_taken else name] = math.nan if value is None else value
    return RunResult(metrics, (temp_directory / AGENT_FILE).read_bytes())
