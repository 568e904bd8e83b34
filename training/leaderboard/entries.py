"""A leaderboard entry, and the JSON record that holds it."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

import msgspec

from nca_envs.checks import check_choice

from ..evaluation.agents import BASELINES
from ..runs.cost import Parent
from ..runs.results import add_format_header, read_json
from . import migration
from .choices import LearnedFrom
from .protocol import BOARDS, PROTOCOL

FORMAT = "nca-leaderboard-entry"

# NaN fails both bounds.
FiniteFloat = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_LIST_LENGTH = msgspec.Meta(min_length=1, max_length=1000)


class Locality(TypedDict):
    """An entry's perception radius, and the locality violation for which it is not ranked, if any."""

    radius: int
    fault: str | None


class LongEpisodes(TypedDict):
    """Each tenfold episode's score and length, and their time limit."""

    scores: Annotated[list[Annotated[float, msgspec.Meta(ge=0, le=1)]], _LIST_LENGTH]
    lengths: Annotated[list[int], _LIST_LENGTH]
    steps: int


class ScoredRun(TypedDict):
    """One training seed of an entry: its agent, training cost and metrics."""

    agent: str
    weights_sha256: NotRequired[str | None]
    parents: NotRequired[list[Parent]]
    seed: int | None
    env_steps: FiniteFloat | None
    seconds: FiniteFloat | None
    threads: NotRequired[int | None]
    hardware: str | None
    versions: dict | None
    commit: str | None
    command: str | None
    score: FiniteFloat
    disc: NotRequired[FiniteFloat]
    held_out: NotRequired[FiniteFloat]
    recovery: NotRequired[FiniteFloat]
    failures: NotRequired[FiniteFloat]
    task_metrics: NotRequired[dict[str, FiniteFloat]]
    long_episodes: NotRequired[LongEpisodes]
    episodes: Annotated[list[FiniteFloat], _LIST_LENGTH]
    long_range: list[list[int]]


class Entry(TypedDict):
    """One method on one board. `version` is the format version of the file that it was read from."""

    version: NotRequired[int]
    protocol: int
    env: str
    name: str
    method: str
    learned_from: LearnedFrom | None
    notes: str
    morphogen: bool
    rule: str | None
    trained_on: list[str] | None
    locality: Locality | None
    scored_with: NotRequired[dict]
    runs: Annotated[list[ScoredRun], _LIST_LENGTH]


def is_baseline(entry: Entry) -> bool:
    """Return whether all runs of `entry` are the do-nothing or random baselines."""
    return all(run["agent"] in BASELINES for run in entry["runs"])


def get_fault(entry: Entry) -> str | None:
    """Return the locality violation for which `entry` is not ranked, or None if it is ranked."""
    return entry["locality"]["fault"] if entry["locality"] else None


def count_terminated(long_episodes: LongEpisodes) -> int:
    """Return the number of `long_episodes` that terminated before their time limit."""
    return sum(length < long_episodes["steps"] for length in long_episodes["lengths"])


def encode_entry(entry: Entry) -> bytes:
    """Return the JSON record of `entry`, or raise a ValueError if `read_entry` would reject it."""
    _check_entry(entry)
    content = {key: value for key, value in entry.items() if key != "version"}
    text = json.dumps(add_format_header(FORMAT, content), indent=2, allow_nan=False)
    # Put each list of numbers on one line. No string can match, since JSON escapes its newlines.
    text = re.sub(r"\[\n[-\d\s.,e\[\]]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    return (text + "\n").encode()


def read_entry(path: str | os.PathLike[str]) -> Entry:
    """Read a record of any version.

    Args:
        path: the record's JSON file.

    Returns:
        The entry, with the keys of the current version.

    Raises:
        ValueError: if the file is not a valid record, or comes from a later release.
    """
    entry: Any = migration.upgrade_entry(read_json(Path(path), FORMAT))
    try:
        _check_entry(entry)
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not a valid record: {error}") from error
    return entry


def _check_entry(entry: Any) -> None:
    check_choice("protocol", entry.get("protocol"), (PROTOCOL,))
    check_choice("env", entry.get("env"), BOARDS)
    try:
        msgspec.convert(entry, Entry)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
