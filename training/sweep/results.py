"""The results of a sweep's runs, and its directory: the plan, one line per finished run, and each run's files."""

import contextlib
import csv
import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nca_envs.storage import remove_partials, write_atomically

from ..reports.spreadsheet import format_setting
from ..runs.results import add_format_header, read_json, replace_nan_with_none, to_json
from ..runs.run_directory import create_run_directory, lock_directory
from .grid_hashes import GridHashes, drop_mutated_grid_paths, hash_grid, reconcile_grid_hashes
from .histories import History, decode_history
from .jobs import RunResult
from .migration import migrate_results
from .plan import Plan
from .values import get_setting_type

FORMAT = "nca-sweep"
PLAN_FILE = "sweep.json"
LOG_DIRECTORY = "logs"
_RESULTS_FILE = "finished.jsonl"
# TensorBoard reads the files with "tfevents" in their names.
_EVENT_FILE = "events.out.tfevents.nca"
_MAX_LOG_NAME_LENGTH = 80


class StoredSweep(NamedTuple):
    plan: Plan
    image_hashes: dict[str, str]  # The SHA-256 of each target file.
    grid_hashes: GridHashes  # Optional in the file.
    version: int


def read_stored_sweep(directory: Path) -> StoredSweep:
    """Read the plan file in `directory`. Code that it names is not imported."""
    document = read_json(directory / PLAN_FILE, FORMAT)
    try:
        plan = Plan(**document["plan"]).validate()
        for name, values in plan.grid.items():
            get_setting_type(plan.run, name)
            plan.grid[name] = [tuple(value) if isinstance(value, list) else value for value in values]
        return StoredSweep(plan, dict(document["pictures"]), dict(document.get("grid_hashes", {})), document["version"])
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{str(directory / PLAN_FILE)!r} is not a valid sweep plan: {error!r}") from error


class SweepResults:
    """The result of each finished run.

    Attributes:
        directory: where results are written, or None to keep them only in memory.
        finished: the results by run index. With a `directory`, only metrics and errors are kept in memory.
    """

    def __init__(self, directory: Path | None, log_names: Sequence[str] = ()) -> None:
        self.directory = directory
        self._log_names = log_names
        self.finished: dict[int, RunResult] = {}
        self._runs_with_agent: set[int] = set()

    def get_agent_path(self, run: int) -> str | None:
        """Return the path of the agent of `run` relative to `directory`, or None if it has none."""
        return f"agents/{run}.safetensors" if run in self._runs_with_agent else None

    def get_traceback_path(self, run: int) -> Path | None:
        """Return the path for the traceback of `run`, or None without a `directory`."""
        return None if self.directory is None else self.directory / "errors" / f"{run}.txt"

    def read_history(self, run: int) -> History:
        """Return the history of `run`, which is empty if none was stored."""
        if self.directory is None:
            return decode_history(self.finished[run].history or b"")
        path = _get_history_path(self.directory, run)
        try:
            return decode_history(path.read_bytes()) if path.exists() else []
        except (ValueError, AttributeError, csv.Error) as error:
            raise ValueError(f"the history {str(path)!r} is corrupt: restore or delete it") from error

    def add(self, run: int, result: RunResult) -> None:
        """Record the `result` of `run`, replacing any earlier attempt."""
        traceback_path = self.get_traceback_path(run)
        if self.directory is None or traceback_path is None:
            self.finished[run] = result
            return
        if result.agent is not None:
            self._runs_with_agent.add(run)
            _replace_file(self.directory / str(self.get_agent_path(run)), result.agent)
        _replace_file(_get_history_path(self.directory, run), result.history)
        _replace_file(self.directory / LOG_DIRECTORY / self._log_names[run] / _EVENT_FILE, result.event_log)
        traceback = None if result.traceback is None else result.traceback.encode(errors="backslashreplace")
        _replace_file(traceback_path, traceback)
        self.finished[run] = RunResult(result.metrics, error=result.error)
        with (self.directory / _RESULTS_FILE).open("ab") as file:
            file.write(self.encode_line(run))

    def encode_line(self, run: int) -> bytes:
        """Return the line of finished.jsonl for `run`."""
        result = self.finished[run]
        line: dict[str, Any] = {"run": run, "figures": replace_nan_with_none(result.metrics), "error": result.error}
        if run in self._runs_with_agent:
            line["agent"] = self.get_agent_path(run)
        return to_json(line).encode() + b"\n"

    def read(self, path: Path) -> None:
        """Load a finished.jsonl. Text after its last newline is an interrupted write, and is ignored."""
        for line_number, text in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
            try:
                line = json.loads(text)
                metrics = {key: math.nan if value is None else value for key, value in line["figures"].items()}
                self.finished[line["run"]] = RunResult(metrics, error=line["error"])
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                raise ValueError(f"line {line_number} of {str(path)!r} is corrupt: delete it to rerun") from error
            if "agent" in line:
                self._runs_with_agent.add(line["run"])


@contextlib.contextmanager
def open_results(directory: Path | None, plan: Plan, images: dict[str, bytes]) -> Iterator[SweepResults]:
    """Lock `directory` and yield its results. Raise a ValueError unless it is new, empty or has the same `plan`."""
    if directory is None:
        yield SweepResults(None)
        return
    new_plan = plan.to_serializable()
    results = SweepResults(directory, _make_log_names(new_plan))
    image_hashes = {name: hashlib.sha256(content).hexdigest() for name, content in images.items()}
    grid_hashes = initial_hashes = hash_grid(plan)
    is_resumed = (directory / PLAN_FILE).exists()
    with lock_directory(directory) if is_resumed else create_run_directory(directory):
        if is_resumed:
            grid_hashes = _resume_sweep(directory, results, new_plan, image_hashes, initial_hashes)
        # Write the plan last: its version determines how finished.jsonl is read.
        content = {"plan": vars(new_plan), "pictures": image_hashes, "grid_hashes": grid_hashes}
        document = add_format_header(FORMAT, content)
        write_atomically(directory / PLAN_FILE, to_json(document).encode())
        try:
            yield results
        finally:
            if (unchanged := drop_mutated_grid_paths(grid_hashes, initial_hashes, plan)) != grid_hashes:
                write_atomically(directory / PLAN_FILE, to_json(document | {"grid_hashes": unchanged}).encode())


def _resume_sweep(
    directory: Path, results: SweepResults, plan: Plan, image_hashes: dict[str, str], grid_hashes: GridHashes
) -> GridHashes:
    """Check that the stored sweep is this one, read its runs into `results`, and return the hashes to store."""
    stored = read_stored_sweep(directory)
    # The order of the settings determines the run indices.
    if stored.plan != plan or list(stored.plan.grid) != list(plan.grid):
        raise ValueError(f"{str(directory)!r} already holds a sweep with other settings: pass a new directory as `out`")
    for name in sorted(stored.image_hashes.keys() | image_hashes.keys()):
        if stored.image_hashes.get(name) != image_hashes.get(name):
            raise ValueError(f"the image {name!r} has changed or moved since this sweep began: restore the original")
    remove_partials(directory)
    path = directory / _RESULTS_FILE
    if path.exists():
        results.read(path)
    migrate_results(stored.version, plan, results.finished)
    succeeded_runs = [run for run, result in results.finished.items() if not result.error]
    grid_hashes = reconcile_grid_hashes(plan, stored.grid_hashes, grid_hashes, succeeded_runs)
    write_atomically(path, b"".join(map(results.encode_line, results.finished)))
    return grid_hashes


def _make_log_names(plan: Plan) -> list[str]:
    """Return each run's name in TensorBoard, such as "3,budget=8,seed=1", which is valid as a directory name."""
    log_names = []
    varied = plan.varied
    for run, settings in enumerate(plan.runs()):
        text = ",".join([str(run), *(f"{name}={format_setting(settings[name])}" for name in varied)])
        safe_text = re.sub(r"[^\w=,.+-]", "_", text, flags=re.ASCII)
        log_names.append(f"{safe_text[:_MAX_LOG_NAME_LENGTH]},seed={settings['seed']}")
    return log_names


def _get_history_path(directory: Path, run: int) -> Path:
    return directory / "histories" / f"{run}.csv"


def _replace_file(path: Path, content: bytes | None) -> None:
    """Write `content` to `path`. If it is None, delete the file of any earlier attempt."""
    if content is None:
        path.unlink(missing_ok=True)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
