"""`nca substrate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..substrate.settings import CODE_SETTINGS, WORLD_SETTINGS, Settings, reject_options
from .base import Command
from .output_directory import add_resume_hint, open_output_directory, quote_path

_RUN_OPTIONS = ("resume", "compare", "wound", "genealogy", "checkpoint_seconds", *CODE_SETTINGS)
_STUDY_OPTIONS = ("seeds", "workers")


@dataclass(frozen=True, kw_only=True)
class Substrate(Settings, Command):
    """Run the self-replicating substrate and write a report. Example: nca substrate --preset budget-4"""

    genealogy: bool = True
    """Record every birth, for the Newick file, the Muller plot and the scores of the colorings."""
    wound: float = 0.15
    """The radius of the damage to a copy of the final world, as a fraction of its shorter side. 0 disables it."""
    compare: Path | None = None
    """A saved world or run directory to compare the final world with."""
    resume: Path | None = None
    """A run directory or saved world. An interrupted run finishes in its directory; any other continues in --out."""
    checkpoint_seconds: float = 10
    study: Literal["trade-off", "long-runs", "genome-width"] | None = None
    """Run a study instead of one run: the mutation rate sweep, all 24 long runs, or the genome width sweep."""
    seeds: int = 5
    """For a study: the number of consecutive seeds, starting at --seed."""
    workers: int | None = None
    """For a study: the number of processes. Default: one per core if the study is long."""
    out: Path | None = None
    """A new or empty output directory. Default: a new one under runs/."""

    def run(self, explicit_options: frozenset[str]) -> None:
        # An explicit None is kept: --budget None removes the preset's budget.
        settings = {
            name: vars(self)[name]
            for name in WORLD_SETTINGS
            if name in explicit_options or vars(self)[name] is not None
        }
        if self.study is None:
            reject_options(explicit_options, _STUDY_OPTIONS, "it requires --study")
            self._run_once(settings | {name: vars(self)[name] for name in _RUN_OPTIONS if name in explicit_options})
        else:
            reject_options(
                explicit_options, _RUN_OPTIONS, "a study starts new runs of the built-in model, and measures their end"
            )
            self._run_study(self.study, settings)

    def _run_once(self, kwargs: dict[str, Any]) -> None:
        from ..runs.checkpoint import CHECKPOINT_FILE, is_resumable
        from ..substrate.report import REPORT_FILE
        from ..substrate.simulation import run_substrate
        from .terminal import print_note, print_table

        interrupted_run = self.resume if self.resume is not None and is_resumable(self.resume.expanduser()) else None
        with (
            open_output_directory(self.out or interrupted_run, "substrate") as directory,
            add_resume_hint(directory, "nca substrate", CHECKPOINT_FILE),
        ):
            pending_hints = [f"Watch with: tensorboard --logdir {quote_path(directory)}"]

            def print_hint(*_: object) -> None:
                if pending_hints:
                    print_note(pending_hints.pop())

            report = run_substrate(generations=self.generations, out=directory, on_generation=print_hint, **kwargs)
        if not report.result["final"]["alive"]:
            print_note(f"Nothing is alive at generation {report.world.generation:,}.")
        for table in report.tables:
            print_table(table)
        print_note(f"Report: {directory / REPORT_FILE}")

    def _run_study(self, name: str, settings: dict[str, Any]) -> None:
        from ..substrate.report import REPORT_FILE
        from ..sweep.studies import run_study
        from .terminal import print_note, print_table

        with open_output_directory(self.out, name) as directory:
            study = run_study(
                name, generations=self.generations, seeds=self.seeds, workers=self.workers, out=directory, **settings
            )
        print_table(study.table)
        print_note(f"Report: {directory / REPORT_FILE}")
