"""`run_study`: the substrate's sweeps over mutation rate and genome width, and the paper's long runs."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from nca_envs import Substrate
from nca_envs.checks import check_choice, check_int
from nca_envs.storage import write_atomically
from nca_envs.substrate.measurements import predicted_sd

from ..reports import page
from ..reports.base import BaseReport
from ..reports.spreadsheet import encode_csv
from ..reports.tables import Table
from ..runs.run_directory import PathLike, check_unused, create_run_directory, to_path
from ..substrate import study_charts
from ..substrate.names import expand_abbreviations
from ..substrate.report import format_metric
from ..substrate.settings import (
    DEFAULT_GENERATIONS,
    LONG_RUNS,
    MAX_GENERATIONS,
    RULE_SETTINGS,
    check_settings,
    get_world_kwargs,
    reject_options,
)
from ..substrate.study_charts import Rows, compute_mean
from .plan import Plan
from .results import SweepResults
from .running import check_succeeded, execute_jobs
from .values import SUBSTRATE
from .workers import open_worker_pool


class _Study(NamedTuple):
    defaults: dict[str, Any]
    varied: dict[str, list[Any]]
    condition_header: str  # The header of the table's first column.
    plot_fn: Callable[[list[Rows]], Figure] | None


MUTATE_PROBS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.8)
# Small worlds do not go extinct with this preset.
_SMALL_WORLD_PRESET = "f0.08-t0.5-i0.1-b8"
_STUDIES = {
    "trade-off": _Study(
        {"preset": _SMALL_WORLD_PRESET, "height": 50, "generations": 300},
        {"mutate_prob": list(MUTATE_PROBS)},
        "mutate_prob",
        study_charts.plot_trade_off,
    ),
    "long-runs": _Study({"generations": DEFAULT_GENERATIONS}, {"preset": list(LONG_RUNS)}, "run", None),
    "genome-width": _Study(
        {"preset": _SMALL_WORLD_PRESET, "height": 100, "generations": 500},
        {"channels": [2, 4, 8], "hidden": [1, 2, 4, 8, 16, 32]},
        "channels, hidden",
        study_charts.plot_genome_width,
    ),
}
_INTEGER_METRICS = ("alive", "ghc", "rwsp")
_TABLE_METRICS = ("alive", "gep", "gcvp", "clogv", "ghc", "rwsp", "unit_sd", "predicted_sd", "saturated")
# Below this number of cell updates, starting worker processes takes about as long as the study.
_MIN_PARALLEL_CELL_UPDATES = 2 * 10**8


@dataclass(repr=False)
class StudyReport(BaseReport):
    """The result of `run_study`. It renders as HTML in a notebook.

    Attributes:
        name: "trade-off", "long-runs" or "genome-width".
        conditions: for each combination of the varied settings, a row for each seed.
    """

    name: str
    conditions: dict[str, Rows]

    @property
    def rows(self) -> Rows:
        """A dict for each run, with its settings and the metrics of its last generation, for `pandas.DataFrame`."""
        return [row for rows in self.conditions.values() for row in rows]

    @property
    def table(self) -> Table:
        first = next(iter(self.conditions.values()))
        title = f"Means of {len(first)} seeds at generation {first[0]['generation']:,}"
        header = [_STUDIES[self.name].condition_header, "extinct", *map(expand_abbreviations, _TABLE_METRICS)]
        return Table(title, header, [[name, *_summarize_rows(rows)] for name, rows in self.conditions.items()])

    def plot(self) -> Figure | None:
        """Return the study's plot, or None for "long-runs"."""
        plot_fn = _STUDIES[self.name].plot_fn
        return None if plot_fn is None else plot_fn(list(self.conditions.values()))

    def write(self, folder: Path) -> None:
        """Write the rows, any plot and the HTML report to the directory `folder`, which the caller has locked."""
        write_atomically(folder / "runs.csv", encode_csv(self.rows))
        if self._plot_png is not None:
            write_atomically(folder / f"{self.name}.png", self._plot_png)
        write_atomically(folder / page.REPORT_FILE, self._render_page())

    @property
    def title(self) -> str:
        return f"Substrate study: {self.name}"

    @functools.cached_property
    def _plot_png(self) -> bytes | None:
        figure = self.plot()
        return None if figure is None else page.encode_figure(figure)

    def _render_sections(self) -> list[str]:
        if self._plot_png is None:
            return [page.render_table(self.table)]
        description = f"Diversity and saturation against {_STUDIES[self.name].condition_header}"
        return [page.render_image("png", self._plot_png, description), page.render_table(self.table)]

    def __repr__(self) -> str:
        return f"<Substrate study {self.name}: {len(self.rows):,} runs>"


def run_study(
    name: str,
    *,
    seeds: int = 5,
    workers: int | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    **settings: Any,
) -> StudyReport:
    """Reproduce one of the substrate's published studies, as a sweep.

    Example:
        ```python
        study = run_study("trade-off", seeds=2)
        study.plot()
        ```

    Args:
        name: "trade-off", which varies `mutate_prob` on 50×50 worlds for 300 generations; "long-runs", the paper's
            24 presets on 200×200 worlds for 1,000; or "genome-width", which varies `hidden` and `channels` on 100×100
            worlds for 500.
        seeds: the number of consecutive seeds for each condition, starting at `seed`.
        workers: as for `run_sweep`. By default, a short study runs in this process.
        out: a new or empty directory for runs.csv and report.html. If None, nothing is written.
        progress: show a progress bar.
        **settings: `height`, `width`, `generations` and `seed`. All but the long runs also take a `preset`, and the
            keyword arguments of `Substrate` that override it.

    Returns:
        The report, with its `rows` and its `table` of means.

    Raises:
        ValueError: for an invalid setting or one that the study controls, before anything is written.
    """
    directory = to_path(out)
    check_unused(directory)
    study = _STUDIES[check_choice("the study `name`", name, _STUDIES)]
    plan = _make_study_plan(study, seeds, settings)
    runs = plan.runs()
    worlds = [_resolve_world_settings(run) for run in runs[:: plan.seeds]]
    cell_updates = worlds[0]["height"] * worlds[0]["width"] * runs[0]["generations"] * len(runs)
    if workers is None and cell_updates < _MIN_PARALLEL_CELL_UPDATES:
        workers = 0

    with (
        open_worker_pool(workers) as run_jobs,
        contextlib.nullcontext() if directory is None else create_run_directory(directory),
    ):
        results = SweepResults(None)
        execute_jobs(plan, {}, results, run_jobs, progress)
        check_succeeded(results)
        report = StudyReport(name, {})
        for run_index, run in enumerate(runs):
            world = worlds[run_index // plan.seeds] | {"seed": run["seed"]}
            births = world["inherit_prob"] * run["generations"]
            genome_kwargs = {key: world[key] for key in ("channels", "mutation_size")}
            predicted = float(predicted_sd(world["mutate_prob"], births, **genome_kwargs))
            row = world | results.finished[run_index].metrics | {"predicted_sd": predicted}
            report.conditions.setdefault(", ".join(str(run[key]) for key in study.varied), []).append(row)
        if directory is not None:
            report.write(directory)
    return report


def _make_study_plan(study: _Study, seeds: int, settings: dict[str, Any]) -> Plan:
    check_settings(settings)
    overrides = {key: value for key, value in settings.items() if value is not None or key in RULE_SETTINGS}
    reject_options(overrides, study.varied, "the study varies it")
    if "preset" in study.varied:
        reject_options(overrides, RULE_SETTINGS, "the long runs have the paper's settings")
    fixed = study.defaults | overrides
    check_int("generations", fixed["generations"], 1, MAX_GENERATIONS)
    seed = check_int("seed", fixed.pop("seed", 0), 0, 2**64)
    grid = {key: [value] for key, value in fixed.items()} | study.varied | {"samples": [1]}
    return Plan(SUBSTRATE, grid, seed, check_int("seeds", seeds, 1, 10_000))


def _resolve_world_settings(run: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `run` with the defaults of `Substrate`, whose constructor also validates them."""
    world_kwargs = get_world_kwargs(run)
    return world_kwargs | Substrate(**world_kwargs).settings


def _summarize_rows(rows: Rows) -> list[str]:
    """Return the number of extinct worlds and the mean of each of `_TABLE_METRICS`, as text."""
    texts = [str(sum(row["alive"] == 0 for row in rows))]
    for key in _TABLE_METRICS:
        mean = compute_mean(rows, key)
        texts.append(format_metric(None if math.isnan(mean) else round(mean) if key in _INTEGER_METRICS else mean))
    return texts
