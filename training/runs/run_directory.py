"""Output directories of runs and results. Existing contents are never overwritten."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from nca_envs.errors import DirectoryLockedError, MissingFileError
from nca_envs.storage import PARTIALS, write_atomically

from .checkpoint import is_resumable
from .results import write_result

_LOCK_FILE = ".lock"
_LEASE_FILE = ".lock.lease"
_LEASE_SECONDS = 30.0
# From Lustre without its flock option, NFS without its lock daemon, and some FUSE file systems.
_FLOCK_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP}

PathLike = str | os.PathLike[str]


def to_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def resolve_resume(out: PathLike | None, resume: PathLike) -> Path:
    """Return the directory of a resumed run. Raise a ValueError if `out` names another directory."""
    directory = Path(resume).expanduser()
    if out is not None and Path(out).expanduser().resolve() != directory.resolve():
        constraint = f"must be unset or the same directory as `resume` ({str(directory)!r}), the run's own directory"
        raise ValueError(f"`out` {constraint}, got {str(out)!r}")
    return directory


def check_unused(out: Path | None) -> None:
    """Raise a ValueError unless `out` is None, a new directory or an empty one."""
    if out is None or not out.exists():
        return
    ignored_patterns = (_LOCK_FILE, f"{_LEASE_FILE}*", PARTIALS)
    if not out.is_dir() or not all(any(map(path.match, ignored_patterns)) for path in out.iterdir()):
        advice = ", or pass this one as `resume`" if is_resumable(out) else ""
        raise ValueError(f"output directory {str(out)!r} already holds files; pass a new or empty one as `out`{advice}")


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Lock an existing directory against other processes. A killed process leaves no lock that blocks them.

    Raises:
        DirectoryLockedError: If another process holds the lock.
    """
    if not directory.is_dir():
        raise MissingFileError(f"{str(directory)!r} is not a directory, so it has no checkpoint")
    try:
        lock = _acquire_lock(directory)
    except filelock.Timeout:
        message = f"another process is using {str(directory)!r}: stop it, or wait for it to end"
        raise DirectoryLockedError(message) from None
    with lock:
        yield directory


def _acquire_lock(directory: Path) -> filelock.AcquireReturnProxy:
    """Acquire the operating system's lock or, on a file system without one, a lease that a thread renews.

    The operating system's lock comes first because a suspended process keeps it, but would lose a lease.
    """
    try:
        return filelock.FileLock(directory / _LOCK_FILE, fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
    lease = filelock.SoftFileLease(directory / _LEASE_FILE, lease_duration=_LEASE_SECONDS)
    # A lease held on another host expires only after this process has seen no renewal for its whole duration.
    return lease.acquire(timeout=1.5 * _LEASE_SECONDS)


@contextlib.contextmanager
def create_run_directory(out: Path) -> Iterator[Path]:
    """Create and lock the directory `out`, which must be new or empty."""
    check_unused(out)
    out.mkdir(parents=True, exist_ok=True)
    with lock_directory(out):
        check_unused(out)  # Another process may have written to it since the first check.
        yield out


def save_result(out: PathLike, result: dict[str, Any], file_name: str, render_fn: Callable[[], bytes]) -> Path:
    """Write result.json, then `render_fn()` as `file_name`, to a new or empty directory. Return the latter's path."""
    with create_run_directory(Path(out).expanduser()) as directory:
        write_result(directory, result)
        write_atomically(directory / file_name, render_fn())
    return directory / file_name
