"""The default output directory of a command, and the hint for resuming an interrupted run."""

import contextlib
import itertools
import os
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path

_RUNS_DIRECTORY = Path("runs")


@contextlib.contextmanager
def open_output_directory(out: Path | None, name: str) -> Iterator[Path]:
    """Yield `out`, or if it is None a new directory under runs/, which is removed on exit if it is still empty."""
    if out is not None:
        yield out
        return
    created_parents = [] if _RUNS_DIRECTORY.exists() else [_RUNS_DIRECTORY]
    _RUNS_DIRECTORY.mkdir(exist_ok=True)
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for count in itertools.count(1):
        directory = _RUNS_DIRECTORY / (stem if count == 1 else f"{stem}-{count}")
        with contextlib.suppress(FileExistsError):
            directory.mkdir()
            break
    try:
        yield directory
    finally:
        with contextlib.suppress(OSError):  # `rmdir` fails unless the directory is empty.
            for path in (directory, *created_parents):
                path.rmdir()


def quote_path(path: Path) -> str:
    """Return `path` quoted for the platform's shell."""
    if os.name != "nt":
        return shlex.quote(str(path))
    # cmd supports only double quotes, which no Windows path can contain.
    return str(path) if re.fullmatch(r"[\w.:/\\-]+", str(path)) else f'"{path}"'


@contextlib.contextmanager
def add_resume_hint(directory: Path, command: str, marker_file: str) -> Iterator[None]:
    """Add the resume command as a note to an I/O error or interrupt, if `directory` contains `marker_file`."""
    try:
        yield
    except FloatingPointError as error:
        error.add_note(f"The last good agent and checkpoint are in {directory}")
        raise
    except (OSError, KeyboardInterrupt) as error:
        if (directory / marker_file).exists():
            error.add_note(f"Resume with: {command} --resume {quote_path(directory)}")
        raise
