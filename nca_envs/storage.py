"""Atomic file writes, and the container that all of the project's formats share.

The container is a safetensors file: arrays, and one JSON document that references them. Loading executes no code.
"""

import errno
import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from .errors import ArgumentTypeError, MissingFileError

_ARRAY_KEY = "$array"
PARTIALS = "." + "[0-9a-f]" * 32 + ".partial"
# On Windows a file cannot be replaced while a reader or a virus scanner has it open. The delays total ten seconds.
_RETRY_DELAYS = (0.01, 0.02, 0.07, 0.15, 0.25, *[0.5] * 19)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path`, in an existing directory, so that it has either its old content or `content`, even after a crash.

    If another program locks the file for ten seconds, a PermissionError names the file to which `content` was saved.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_with_retries(temporary_path: Path, path: Path) -> None:
    for delay in _RETRY_DELAYS:
        try:
            temporary_path.replace(path)
            return
        except PermissionError:
            time.sleep(delay)
    backup_path = temporary_path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:6]}.new"))
    raise PermissionError(
        errno.EACCES,
        f"The new content is in {backup_path.name}, because this file is read-only or open in another program",
    )


def remove_partials(directory: Path) -> None:
    """Delete the temporary files that `write_atomically` leaves in `directory` if its process is killed."""
    for temporary_path in directory.glob(PARTIALS):
        temporary_path.unlink()


def write_document(path: Path, format_name: str, version: int, document: dict[str, Any]) -> None:
    """Write `document` atomically, creating directories. It is JSON data plus NumPy arrays, NumPy scalars and paths."""
    arrays: dict[str, np.ndarray] = {}

    def encode(value: object) -> object:
        if isinstance(value, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.asarray(value, order="C")
            return {_ARRAY_KEY: name}
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise ArgumentTypeError(f"cannot store {value!r}: values must be numbers, strings, lists, dicts or arrays")

    metadata = {"format": format_name, "version": str(version), "document": json.dumps(document, default=encode)}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_document(path: Path, format_name: str, max_version: int) -> dict[str, Any]:
    """Read a file written by `write_document`.

    Raises a ValueError if it is missing or corrupt, is not `format_name`, or has a version above `max_version`.
    """
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != format_name:
                raise ValueError(f"it is a safetensors file, but its format is {metadata.get('format')!r}")
            if (version := int(metadata["version"])) > max_version:
                raise ValueError(f"it has version {version} and this release reads up to {max_version}: upgrade")
            return json.loads(
                metadata["document"], object_hook=lambda d: file.get_tensor(d[_ARRAY_KEY]) if _ARRAY_KEY in d else d
            )
    except (safetensors.SafetensorError, OSError, ValueError, KeyError) as error:
        error_type = MissingFileError if isinstance(error, FileNotFoundError) else ValueError
        raise error_type(f"cannot read {str(path)!r} as {format_name}: {error}") from error
