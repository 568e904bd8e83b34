"""`verify`, which compares each record with a replay of its agents and with their files."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nca_envs import ENV_IDS
from nca_policies.serialization.agent_file import list_pretrained

from .. import user_code
from ..evaluation.agents import BASELINES
from ..runs.run_directory import PathLike
from . import building, migration, paths, protocol
from .choices import DEFAULT_DIRECTORY
from .entries import Entry, LongEpisodes, ScoredRun, count_terminated, get_fault, read_entry
from .scoring import score_run
from .submissions import Submission, find_problems, get_claims

# The score and the episodes are rounded separately.
_ROUNDING_TOLERANCE = 2 * 10**-protocol.DECIMALS
# The tolerance of the episodes' standard deviation, as a multiple of that of their mean.
_STD_TOLERANCE_FACTOR = 10


@dataclass
class Verdict:
    """The result of verifying one record.

    Attributes:
        path: the path of the record.
        problems: why it failed. It passed if there are none.
        remarks: notes on a record that passed, such as why it is not ranked.
    """

    path: Path
    problems: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


@dataclass
class Verification:
    """The result of `verify`. It is truthy if everything passed.

    Attributes:
        verdicts: one for each record.
        table_problems: a message for each directory in `where` whose tables do not match its records.
    """

    verdicts: list[Verdict]
    table_problems: list[str]

    @property
    def failed(self) -> list[Verdict]:
        """The verdicts of the records that failed."""
        return [verdict for verdict in self.verdicts if verdict.problems]

    def __bool__(self) -> bool:
        return not self.failed and not self.table_problems


def verify(
    where: PathLike | Sequence[PathLike] = DEFAULT_DIRECTORY,
    *,
    code: str | Collection[str] = (),
    on_verdict: Callable[[Verdict], object] = lambda verdict: None,
) -> Verification:
    """Replay entries, and compare their records with the replay, with their agents' files and with the tables.

    Args:
        where: records, board directories or leaderboards directories. A missing ./leaderboards means the reference
            boards.
        code: the module:name of each external agent or rule that may be imported. An entry that needs others fails.
        on_verdict: called with each record's verdict as soon as it is known.

    Returns:
        The verdicts and table problems. A record that fails raises no exception.

    Raises:
        ValueError: if a path in `where` contains no records.
    """
    locations = list(map(paths.resolve_input_path, [where] if isinstance(where, str | os.PathLike) else where))
    if not locations:
        raise ValueError(f"`where` must name at least one record or directory, got {where!r}")
    entry_paths = [path for location in locations for path in paths.require_records(location)]
    trusted = [code] if isinstance(code, str) else code

    verification = Verification([], [])
    for path in entry_paths:
        verdict = Verdict(path)
        try:
            _verify_entry(read_entry(path), verdict, trusted)
        except ValueError as error:
            verdict.problems.append(str(error))
        verification.verdicts.append(verdict)
        on_verdict(verdict)
    for directory in filter(Path.is_dir, locations):
        check = building.check_board_page if any(directory.glob("*.json")) else building.check_all_pages
        try:
            check(directory)
        except ValueError as error:
            verification.table_problems.append(str(error))
    return verification


def _verify_entry(entry: Entry, verdict: Verdict, code: Collection[str]) -> None:
    """Add the problems and remarks of `entry` to `verdict`."""
    sources = [(run["agent"], _resolve_source(run, entry, verdict.path, code)) for run in entry["runs"]]
    submissions = [Submission.load(name, source, entry["rule"]) for name, source in sources]
    claims = [migration.select_recorded_claims(entry, get_claims(entry, run)) for run in entry["runs"]]
    verdict.problems += find_problems(submissions, entry["env"], claims)
    for run, submission in zip(entry["runs"], submissions, strict=True):
        verdict.problems += _check_weights(run, submission)
        verdict.problems += _check_metric_consistency(run, entry["env"])
    if verdict.problems:
        return  # The replay takes most of the time.

    for run, submission in zip(entry["runs"], submissions, strict=True):
        options = {key: key in run for key in ("failures", "long_episodes")}
        replayed, fault = score_run(submission, entry, run["long_range"], **options)
        verdict.problems += _compare_with_replay(run, replayed, protocol.get_tolerance(entry["env"]))
        if fault and not get_fault(entry):
            verdict.problems.append(f"{run['agent']} cannot be ranked: {fault}")
    if recorded_fault := get_fault(entry):
        verdict.remarks.append(f"not ranked: {recorded_fault}")


def _resolve_source(run: ScoredRun, entry: Entry, record_path: Path, code: Collection[str]) -> str:
    """Return the source of the agent of `run`. A record alone cannot import code or read another directory."""
    name = run["agent"]
    for reference in (entry["rule"], name if user_code.is_reference(name) else None):
        if reference and reference not in code:
            raise ValueError(f"it runs the code {reference!r}: if you trust that, pass it as `code`")
    if name in list_pretrained():  # By its path, because a directory of that name would take precedence.
        return str(migration.locate_shipped_weights(entry, run))
    if name in (*BASELINES, *code):
        return name
    if Path(name).name != name:
        raise ValueError(f"its weights must be in the record's directory, got {name!r}")
    return str(record_path.absolute().with_name(name))


def _check_weights(run: ScoredRun, submission: Submission) -> Iterator[str]:
    """Yield a problem if the agent's weights are not those that were entered. Earlier releases recorded no hash."""
    if run.get("weights_sha256", submission.weights_sha256) != submission.weights_sha256:
        yield f"the weights of {run['agent']} have SHA-256 {submission.weights_sha256}, not {run['weights_sha256']}"


def _check_metric_consistency(run: ScoredRun, env_id: str) -> Iterator[str]:
    """Yield a problem for each metric that is impossible or inconsistent, regardless of the replay tolerance."""
    metrics: dict[str, Any] = dict(run)
    highest = max(*run["episodes"], *(metrics[key] for key in ("score", *protocol.METRIC_COLUMNS) if key in metrics))
    if env_id in ENV_IDS and highest > 1:  # The lander's return has no upper bound.
        yield f"{run['agent']} has a metric of {highest}, but a perfect score is 1"
    mean = np.mean(run["episodes"])
    if abs(run["score"] - mean) > _ROUNDING_TOLERANCE:
        yield f"{run['agent']} has score {run['score']}, but the mean of its episodes is {mean:.5f}"


def _compare_with_replay(run: ScoredRun, replayed: dict[str, Any], tolerance: float) -> Iterator[str]:
    recorded: dict[str, Any] = dict(run)
    for key in ("score", *protocol.METRIC_COLUMNS):
        allowed = protocol.FAILURE_TOLERANCE if key == "failures" else tolerance
        if (key in recorded) != (key in replayed) or abs(recorded.get(key, 0) - replayed.get(key, 0)) > allowed:
            yield f"{run['agent']} has {key} {replayed.get(key)}, not {recorded.get(key)}"
    for name, value in run.get("task_metrics", {}).items():
        # A metric may be a count of episodes, such as those solved exactly.
        actual = replayed.get("task_metrics", {}).get(name)
        if actual is None or abs(actual - value) > protocol.FAILURE_TOLERANCE * max(1, abs(value)):
            yield f"{run['agent']} has {name} {actual}, not {value}"
    if "long_episodes" in run:
        yield from _compare_long_episodes(run["agent"], run["long_episodes"], replayed.get("long_episodes"))
    # One episode may differ on another processor, but their count and standard deviation may not.
    std_differs = abs(np.std(run["episodes"]) - np.std(replayed["episodes"])) > _STD_TOLERANCE_FACTOR * tolerance
    if len(run["episodes"]) != len(replayed["episodes"]) or std_differs:
        yield f"the episodes of {run['agent']} are not those recorded"


def _compare_long_episodes(agent: str, recorded: LongEpisodes, replayed: LongEpisodes | None) -> Iterator[str]:
    """On another processor, one episode may end differently, and change the mean score by as much as its weight."""
    count = len(recorded["scores"])
    shape = (recorded["steps"], count, len(recorded["lengths"]))
    if replayed is None or shape != (replayed["steps"], len(replayed["scores"]), len(replayed["lengths"])):
        yield f"the long_episodes of {agent} are not those of the board's protocol"
        return
    difference = abs(count_terminated(recorded) - count_terminated(replayed))
    if difference > 1:
        yield f"{agent} terminates in {count_terminated(replayed)} long episodes, not {count_terminated(recorded)}"
    recorded_score, score = np.mean(recorded["scores"]), np.mean(replayed["scores"])
    if abs(recorded_score - score) > protocol.FAILURE_TOLERANCE + difference / count:
        yield f"{agent} has a long score of {score:.5f}, not {recorded_score:.5f}"
