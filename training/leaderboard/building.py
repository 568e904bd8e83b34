"""Keeping a folder's tables in step with its records."""

from collections.abc import Mapping
from pathlib import Path

from .. import shipped
from ..runs.run_directory import PathLike
from . import paths, tables
from .choices import DEFAULT_DIRECTORY
from .entries import Entry, read_entry
from .protocol import BOARDS

Entries = Mapping[Path, Entry]
Pages = dict[Path, str]


def build(folder: PathLike = DEFAULT_DIRECTORY, *, check: bool = False) -> list[Path]:
    """Write a table for each board that has a record in the folder, and an index.

    Args:
        folder: a leaderboards folder. The reference entries that it lacks are ranked beside its own.
        check: write nothing, and only compare the tables with the records. Where the current folder has no
            leaderboards/, that name then stands for the reference boards.

    Returns:
        The pages' paths.

    Raises:
        ValueError: if a record is invalid, a page of someone else's is in the way, or a checked table is out of date.
    """
    folder = paths.for_reading(folder) if check else paths.for_writing(folder)
    if not folder.is_dir():
        raise ValueError(f"{str(folder)!r} is no folder of leaderboards")
    if check:
        return check_folder(folder)
    with paths.lock_leaderboards(folder):
        pages = page_files(folder, read_entries(folder))
        paths.change_all(pages)
    return list(pages)


def read_entries(place: Path) -> dict[Path, Entry]:
    """Return the entries in a leaderboards folder or in one board's, by the paths of their records."""
    return {path: read_entry(path) for path in paths.paths_in(place)}


def page_files(folder: Path, entries: Entries) -> dict[Path, bytes]:
    """Return the content of each page that these entries make, unless that would overwrite someone else's file."""
    pages = _pages(folder, entries)
    for path in pages:
        if path.exists() and tables.MARK.encode() not in path.read_bytes():
            raise ValueError(f"{str(path)!r} was not made by this command, which would overwrite it: move it first")
    return {path: text.encode() for path, text in pages.items()}


def check_folder(folder: Path) -> list[Path]:
    """Return the paths of a leaderboards folder's pages, or raise a ValueError if one does not match the records."""
    entries = read_entries(folder)
    pages = _pages(folder, entries)
    for path, text in pages.items():
        _check_page(path, text)
    for env_id in BOARDS:
        path = paths.get_board_directory(folder, env_id) / paths.PAGE
        if path.is_file() and path not in pages and tables.MARK.encode() in path.read_bytes():
            raise ValueError(f"{str(path)!r} does not match the records, of which that board has none: delete it")
    return list(pages)


def check_board(home: Path) -> None:
    """Raise a ValueError if the page in one board's folder does not match the records beside it."""
    entries = read_entries(home)
    env_id = next(iter(entries.values()))["env"]
    page = home / paths.PAGE
    has_our_page = page.is_file() and tables.MARK.encode() in page.read_bytes()
    if not has_our_page and home.resolve().name != paths.get_board_directory(Path(), env_id).name:
        return  # These are loose records, and no board.
    _check_page(page, tables.board_page(env_id, _rows(env_id, entries)))


def _check_page(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text("utf-8", errors="replace") != text:
        raise ValueError(f"{str(path)!r} does not match the records: run `nca leaderboard build`")


def _pages(folder: Path, entries: Entries) -> Pages:
    for path, entry in entries.items():
        home = paths.get_board_directory(folder, entry["env"])
        if path.parent != home:
            raise ValueError(f"the record {str(path)!r} belongs in {str(home)!r}")
    used = {entry["env"] for entry in entries.values()}
    boards = {env_id: _rows(env_id, entries) for env_id in BOARDS if env_id in used}
    pages = {
        paths.get_board_directory(folder, env_id) / paths.PAGE: tables.board_page(env_id, rows)
        for env_id, rows in boards.items()
    }
    return pages | {folder / paths.PAGE: tables.index_page(boards)}


def _rows(env_id: str, entries: Entries) -> list[tables.Row]:
    """Return one board's entries, and then the reference entries that are not among them."""
    own = {path.name: entries[path] for path in sorted(entries) if entries[path]["env"] == env_id}
    rows = [tables.Row(entry, name) for name, entry in own.items()]
    for path in paths.records_in(paths.get_board_directory(shipped.LEADERBOARDS, env_id)):
        reference = read_entry(path)
        if path.name not in own or _agents(own[path.name]) != _agents(reference):
            rows.append(tables.Row(reference, record_name=None))
    return rows


def _agents(entry: Entry) -> list[str]:
    return [run["agent"] for run in entry["runs"]]
