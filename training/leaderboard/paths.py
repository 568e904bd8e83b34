"""The layout <directory>/<board>/<entry>.json, with weights next to each record, and locked, reversible writes."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from nca_envs.errors import DirectoryLockedError, MissingFileError
from nca_envs.storage import write_atomically

from .. import shipped
from ..runs.run_directory import PathLike
from .choices import DEFAULT_DIRECTORY

PAGE_FILE = "README.md"
_LOCK_FILE = ".leaderboards.lock"
_LOCK_TIMEOUT_SECONDS = 60
_MAX_SLUG_LENGTH = 60


def make_slug(text: str) -> str:
    """Convert `text` to a file stem."""
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")[:_MAX_SLUG_LENGTH] or "entry"


def get_board_directory(directory: Path, env_id: str) -> Path:
    """Return the directory of the board `env_id` within the leaderboards `directory`."""
    return directory / make_slug(env_id.removeprefix("NCA/"))


def find_records(location: Path) -> list[Path]:
    """Return the records at `location`: a record, a board directory or a leaderboards directory."""
    if location.is_file():
        return [location]
    return sorted([*location.glob("*.json"), *location.glob("*/*.json")])


def require_records(location: Path) -> list[Path]:
    """Return `find_records(location)`, or raise a MissingFileError if it is empty."""
    if not (records := find_records(location)):
        raise MissingFileError(f"{str(location)!r} holds no leaderboard records")
    return records


def resolve_input_path(location: PathLike) -> Path:
    """Return `location` as a path. A missing ./leaderboards resolves to the reference boards."""
    path = Path(location).expanduser()
    if path.is_relative_to(DEFAULT_DIRECTORY) and not DEFAULT_DIRECTORY.exists():
        return shipped.LEADERBOARDS / path.relative_to(DEFAULT_DIRECTORY)
    return path


def resolve_output_directory(directory: PathLike) -> Path:
    """Return `directory` as a path, or raise a ValueError if it is inside the installed package."""
    path = Path(directory).expanduser()
    if path.resolve().is_relative_to(Path(shipped.__file__).resolve().parent):
        raise ValueError(f"`folder` must be outside the installed package, got {str(path)!r}")
    return path


@contextlib.contextmanager
def lock_leaderboards(directory: Path) -> Iterator[None]:
    """Lock the existing `directory`, waiting up to `_LOCK_TIMEOUT_SECONDS` for another process to release it."""
    # Unlike a run's lock, this one blocks and leaves no file. It is held only while files are written.
    lock = filelock.SoftFileLock(directory / _LOCK_FILE)
    try:
        acquired_lock = lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        message = f"another process has locked {str(directory)!r}: if none is running, delete {lock.lock_file}"
        raise DirectoryLockedError(message) from None
    with acquired_lock:
        yield


@contextlib.contextmanager
def create_directory(directory: Path) -> Iterator[None]:
    """Create `directory`. If the block raises, remove the directories that were created and are still empty."""
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for new_directory in new_directories:
                new_directory.rmdir()
        raise


def apply_changes(contents: Mapping[Path, bytes | None]) -> None:
    """Write each file, or delete it if its content is None. If one change fails, those before it are undone."""
    with contextlib.ExitStack() as undo:
        for path, content in contents.items():
            old_content = path.read_bytes() if path.exists() else None
            if content != old_content:
                undo.enter_context(create_directory(path.parent))
                _write_or_delete(path, content)
                undo.callback(_write_or_delete, path, old_content)
        undo.pop_all()


def _write_or_delete(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink()
    else:
        write_atomically(path, content)
