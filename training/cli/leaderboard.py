"""`nca leaderboard`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import Positional, arg

from .. import leaderboard
from ..leaderboard.choices import DEFAULT_DIRECTORY, LearnedFrom
from .base import Command


@dataclass(frozen=True)
class Add(Command):
    """Score agents and add them as an entry. Example: nca leaderboard add runs/seed0 runs/seed1 --name mine"""

    agents: Positional[tuple[str, ...]]
    """One agent per training seed, in any form that `nca evaluate` accepts, trained on the leaderboard's env."""
    name: str | None = None
    """The entry's name. Default: the recipe's name."""
    env: str | None = None
    """The leaderboard's env id. Default: the one in the agents' records."""
    method: str | None = None
    """The training method, such as PPO."""
    notes: str = ""
    """Text for the table."""
    morphogen: bool = False
    """The agents observe coordinates, and are ranked separately."""
    radius: int | None = None
    """The rule's perception radius in cells. Default: its radius attribute, or 1."""
    rule: str | None = None
    """module:Class, if the files contain a custom rule."""
    learned_from: LearnedFrom | None = None
    """The training signal. This and the next six options are for agents whose files do not record them."""
    trained_on: tuple[str, ...] | None = None
    """The damage families used in training."""
    command: str | None = None
    """The command that trains one run."""
    env_steps: int | None = None
    """The env steps used to train one run."""
    seconds: float | None = None
    """The training time of one run."""
    hardware: str | None = None
    """The hardware used for training."""
    commit: str | None = None
    """The commit of the training code."""
    replace: bool = False
    """Overwrite an entry of the same name."""
    folder: Path = DEFAULT_DIRECTORY
    """The leaderboards directory. Its tables also rank the reference entries."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from .terminal import print_note

        added = leaderboard.add(**vars(self), on_score=lambda agent, score: print_note(f"{agent}: {score}"))
        print(f"Added {added.path}" + (f", not ranked: {added.fault}" if added.fault else ""))


@dataclass(frozen=True)
class Build(Command):
    """Write the tables from the records. Example: nca leaderboard build --check"""

    folder: Positional[Path] = DEFAULT_DIRECTORY
    check: bool = False
    """Write nothing, and fail if a table is out of date. Without ./leaderboards, check the reference leaderboards."""

    def run(self, explicit_options: frozenset[str]) -> None:
        pages = leaderboard.build(self.folder, check=self.check)
        if not self.check:
            print(*pages, sep="\n")


@dataclass(frozen=True)
class Verify(Command):
    """Replay entries, and fail if a metric differs. Example: nca leaderboard verify leaderboards/grow-v0"""

    places: Positional[tuple[Path, ...]] = (DEFAULT_DIRECTORY,)
    """Records, or directories of one or all leaderboards. Without ./leaderboards, the reference leaderboards."""
    code: tuple[str, ...] = ()
    """The module:name of each custom agent or rule that may be imported."""

    def run(self, explicit_options: frozenset[str]) -> None:
        verification = leaderboard.verify(self.places, code=self.code, on_verdict=_print_verdict)
        if verification.failed:
            raise ValueError(f"{len(verification.failed)} of {len(verification.verdicts)} records failed verification")
        if verification.table_problems:
            raise ValueError("; ".join(verification.table_problems))


def _print_verdict(verdict: "leaderboard.Verdict") -> None:
    if verdict.problems:
        print(f"FAILED {verdict.path}: {'; '.join(verdict.problems)}", flush=True)
    else:
        print(f"ok {verdict.path}" + (f" ({'; '.join(verdict.remarks)})" if verdict.remarks else ""), flush=True)


@dataclass(frozen=True)
class Leaderboard(Command):
    """Add, tabulate and verify ranked results. Example: nca leaderboard verify"""

    action: Annotated[Add | Build | Verify, arg(name="")]

    def run(self, explicit_options: frozenset[str]) -> None:
        self.action.run(explicit_options)
