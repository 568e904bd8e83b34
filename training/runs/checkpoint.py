"""The file from which an interrupted run resumes. It contains plain data and arrays, and is replaced atomically."""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from nca_envs.checks import check_float
from nca_envs.errors import MissingFileError
from nca_envs.storage import read_document, remove_partials, write_document

FORMAT = "nca-checkpoint"
# Version 2 adds a training run's history, and the targets and inputs of its pool. Version 1 is read without them.
# In either, a training run's `setting_hashes`, `goal_hashes` and `parents` are optional.
VERSION = 2
CHECKPOINT_FILE = "checkpoint.safetensors"


class Checkpoints:
    """Writes a run's checkpoint to `directory`, and tracks whether `seconds` have passed since the last write."""

    def __init__(self, directory: Path, seconds: float) -> None:
        self.path = directory / CHECKPOINT_FILE
        self._seconds = seconds
        self._last_write_time = -np.inf

    def is_due(self) -> bool:
        return time.perf_counter() - self._last_write_time >= self._seconds

    def write(self, run_name: str, state: dict[str, Any]) -> None:
        write_document(self.path, FORMAT, VERSION, {"kind": run_name, "state": _pack(state)})
        self._last_write_time = time.perf_counter()

    def finish(self) -> None:
        self.path.unlink(missing_ok=True)


def check_interval(seconds: float) -> float:
    return check_float("checkpoint_seconds", seconds, 0, 10**9)


def is_resumable(directory: Path) -> bool:
    """Return whether `directory` contains a checkpoint."""
    return (directory / CHECKPOINT_FILE).is_file()


def read_checkpoint(directory: Path, run_name: str) -> dict[str, Any]:
    """Return the `state` passed to `Checkpoints.write`. The caller must hold the lock on `directory`."""
    if not is_resumable(directory):
        raise MissingFileError(f"`resume` directory {str(directory)!r} has no checkpoint of an unfinished run")
    document = read_document(directory / CHECKPOINT_FILE, FORMAT, VERSION)
    if document["kind"] != run_name:
        raise ValueError(f"`resume` {str(directory)!r} is a run of {document['kind']!r}, not of {run_name!r}")
    remove_partials(directory)
    return _unpack(document["state"])


def _pack(value: Any) -> Any:
    """Tag each container with its type, because JSON has no tuples, tensors or numeric keys."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # Memory layout determines the order of summation, which a bit-identical resume must preserve.
        if value.ndim == 2 and not value.is_contiguous():
            return ["transposed", _pack(value.T.contiguous())]
        return ["tensor", value.detach().cpu().numpy()]
    if isinstance(value, dict):
        return ["dict", [[key, _pack(item)] for key, item in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_pack(item) for item in value]]
    return value


def _unpack(value: Any) -> Any:
    if not isinstance(value, list):  # An array would match the patterns below too.
        return value
    match value:
        case ["tensor", array]:
            import torch

            return torch.from_numpy(array)
        case ["transposed", tensor]:
            return _unpack(tensor).T
        case ["dict", pairs]:
            return {key: _unpack(item) for key, item in pairs}
    tag, items = value
    return (list if tag == "list" else tuple)(map(_unpack, items))
