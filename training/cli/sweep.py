"""`nca sweep`."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro
from tyro.conf import Positional

from ..evaluation import TUNING_SEED
from .base import Command
from .output_directory import add_resume_hint, open_output_directory, quote_path

if TYPE_CHECKING:
    from ..sweep.report import SweepReport


@dataclass(frozen=True)
class Sweep(Command):
    """Run a grid of settings and seeds. Example: nca sweep substrate --grid founders=0.02,0.2 budget=4,8 --seeds 3"""

    source: Positional[str | None] = None
    """A recipe, substrate, a TOML file, or a preset: substrate-paper or lander-conditions."""
    grid: Annotated[tuple[tuple[str, ...], ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=A,B ...")] = ()
    """The values of each setting. A single value fixes the setting."""
    seeds: int | None = None
    """The number of consecutive seeds, starting at --seed. Default: the TOML file's, or 1."""
    seed: int = 0
    episodes: int = 32
    """The number of evaluation episodes per trained agent."""
    evaluation_seed: int = TUNING_SEED
    """The seed of the first evaluation episode. The default differs from the leaderboards', since a sweep tunes."""
    measure: str | None = None
    """The column to summarize and plot. Default: score, return or gep (the phenotype entropy)."""
    workers: int | None = None
    """The number of local processes. Default: one per core. 0 runs sequentially in this process."""
    scheduler: str | None = None
    """The address of a Dask scheduler to use instead of local processes."""
    out: Path | None = None
    """A new or empty directory, or this sweep's directory to resume it. Default: a new one under runs/."""
    resume: Path | None = None
    """The directory of a sweep to resume with its original settings."""

    def run(self, explicit_options: frozenset[str]) -> None:
        from ..sweep.results import PLAN_FILE
        from ..sweep.running import SweepFailedError, run_sweep

        names = {"seeds", "measure", "workers", "scheduler", "resume"}
        # These are passed only if explicit, so that a resumed sweep can distinguish them from defaults.
        names |= explicit_options & {"seed", "episodes", "evaluation_seed"}
        kwargs = {name: getattr(self, name) for name in names}
        with (
            open_output_directory(self.out or self.resume, "sweep") as directory,
            add_resume_hint(directory, "nca sweep", PLAN_FILE),
        ):
            try:
                report = run_sweep(self.source, self._parse_grid(), out=directory, **kwargs)
            except SweepFailedError as error:
                _print_report(error.report, directory)
                raise
        _print_report(report, directory)

    def _parse_grid(self) -> dict[str, list[str]]:
        """Return the values of each setting in --grid."""
        grid = {}
        for assignment in itertools.chain(*self.grid):
            name, equals, value_list = assignment.partition("=")
            if not equals or name in grid:
                raise ValueError(f"--grid must list each setting once, as name=value,value, got {assignment!r}")
            grid[name] = value_list.split(",")
        return grid


def _print_report(report: "SweepReport", directory: Path) -> None:
    from ..sweep.report import CURVES_FILE, PLOT_FILE, ROWS_FILE
    from ..sweep.results import LOG_DIRECTORY
    from .terminal import print_note, print_table

    print_note(f"Rows: {directory / ROWS_FILE}")
    if report.has_measure:
        print_table(report.table.to_text())
        print_note(f"Plot: {directory / PLOT_FILE}")
    if report.has_curves:
        print_note(f"Curves: {directory / CURVES_FILE}")
        print_note(f"Logs: tensorboard --logdir {quote_path(directory / LOG_DIRECTORY)}")
