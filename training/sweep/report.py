"""The report of a finished sweep: rows, histories, agents, a summary table, comparisons and plots."""

import ast
import contextlib
import functools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nca_envs.checks import check_choice, check_int
from nca_envs.errors import ArgumentTypeError
from nca_envs.interfaces import Agent
from nca_envs.storage import write_atomically

from ..reports import page
from ..reports.base import BaseReport
from ..reports.spreadsheet import encode_csv, format_setting
from ..reports.tables import Table
from ..substrate.names import expand_abbreviations
from .charts import Curve, draw_curves, draw_final_values
from .histories import History
from .intervals import Estimate, estimate_difference, estimate_mean
from .plan import Plan
from .results import SweepResults
from .values import SUBSTRATE

ROWS_FILE = "runs.csv"
PLOT_FILE = "plot.png"
CURVES_FILE = "curves.png"
_DEFAULT_MEASURES = ("score", "return", "gep")
# The history keys of the metrics that SB3 names differently.
_HISTORY_KEYS = {"return": "eval/mean_reward", "length": "eval/mean_ep_length"}
# The curves of runs that were not evaluated during training.
_TRAINING_KEYS = ("loss", "ep_rew_mean")
_MAX_CONDITIONS = 12
_MAX_PLOT_COLUMNS = 3

# Run indices, grouped by the values of some settings.
Groups = dict[tuple[Any, ...], list[int]]


class SummaryTable(NamedTuple):
    """A table whose statistics are numbers. `pandas.DataFrame(table.rows, columns=table.header)` accepts it."""

    title: str
    header: list[str]
    rows: list[list[Any]]

    def to_text(self) -> Table:
        """Return the table with its cells as text, and the statistics rounded to four digits."""
        run_count_index = self.header.index("runs")
        rows = [
            [
                *map(format_setting, row[: run_count_index + 1]),
                *("" if math.isnan(value) else f"{value:.4g}" for value in row[run_count_index + 1 :]),
            ]
            for row in self.rows
        ]
        return Table(self.title, self.header, rows)


class SweepReport(BaseReport):
    """The result of `run_sweep`. It renders as HTML in a notebook.

    Attributes:
        rows: a dict for each run, with its index, settings, metrics and any `error`. Objects are replaced by their
            names. `pandas.DataFrame` accepts the list.
        varied: the settings that have several values.
        measures: the metrics that at least one run has.
        measure: the metric that the table, the plots and comparisons show. It may be reassigned.
        folder: the output directory, or None.
    """

    def __init__(self, plan: Plan, journal: SweepResults, measure: str | None) -> None:
        self._plan = plan
        self._results = journal
        self.folder = journal.directory
        self.varied = plan.varied
        self.rows = [_make_row(run, settings, journal) for run, settings in enumerate(plan.to_serializable().runs())]
        metrics = (pair for _, result in sorted(journal.finished.items()) for pair in result.metrics.items())
        self.measures = list(dict.fromkeys(key for key, value in metrics if math.isfinite(value)))
        self.measure = measure or next((key for key in _DEFAULT_MEASURES if key in self.measures), "score")

    @property
    def has_measure(self) -> bool:
        """Whether any run has the metric `measure`, which `table` and `plot` require."""
        return self.measure in self.measures

    def check_measure(self) -> None:
        """Raise a ValueError unless `measure` is one of `measures`."""
        check_choice("`measure`", self.measure, self.measures)

    @functools.cached_property
    def histories(self) -> list[History]:
        """For each of `rows`, the run's `history`, without NaN values. `pandas.DataFrame` accepts each.

        A failed run's ends at the failure. It is empty if the process crashed, or if nca-gym 0.2 or earlier ran it.
        """
        return [self._results.read_history(run) for run in range(len(self.rows))]

    def agent(self, run: int, *, rule: type | None = None) -> Agent:
        """Return the agent that `run` trained. As for `load`, `rule` is the class of a custom rule or policy."""
        from nca_policies.serialization.agent_file import AGENT_FILE, load

        result = self._results.finished[check_int("run", run, 0, len(self.rows) - 1)]
        agent_path = self._results.get_agent_path(run)
        if self.folder is not None and agent_path is not None:
            return load(self.folder / agent_path, rule=rule)
        if result.agent is None:
            raise ValueError(f"`run` must be a run that trained an agent, got {run}")
        with tempfile.TemporaryDirectory() as temp_directory:
            Path(temp_directory, AGENT_FILE).write_bytes(result.agent)
            return load(temp_directory, rule=rule)

    @property
    def table(self) -> SummaryTable:
        """The mean, minimum and maximum of `measure`, for each condition or for each value of each setting.

        The interval is Student's t interval of the mean over runs. It assumes normality, so check the plot too.
        """
        self.check_measure()
        groupings = self._group_runs()
        is_by_condition = len(groupings) == 1
        table_rows = []
        for names, groups in groupings.items():
            for setting_values, runs in groups.items():
                if values := list(self._get_values(runs).values()):
                    mean, low, high = estimate_mean(values)
                    keys = setting_values if is_by_condition else (*names, *setting_values)
                    table_rows.append([*keys, len(values), mean, min(values), max(values), low, high])
        key_header = self.varied if is_by_condition else ["setting", "value"]
        header = [*key_header, "runs", "mean", "min", "max", "95% low", "95% high"]
        return SummaryTable(expand_abbreviations(self.measure), header, table_rows)

    def compare_conditions(
        self, first: Mapping[str, object], second: Mapping[str, object], *, paired: bool = False
    ) -> Estimate:
        """Return the mean of `measure` under `first` minus that under `second`, with a 95% confidence interval.

        Args:
            first, second: a value for each setting in `varied`, as in the grid or as in `rows`.
            paired: use the t interval of the differences between runs with the same seed, which is narrower if their
                results are correlated. By default the interval is Welch's, for independent runs.

        Returns:
            A named tuple `(mean, low, high)`.

        Raises:
            ValueError: if a condition is not in the sweep, or fewer than two of its runs have `measure`.
        """
        self.check_measure()
        first_values, second_values = (
            self._get_values(self._find_runs(name, condition))
            for name, condition in (("first", first), ("second", second))
        )
        if paired:
            second_by_seed = {self.rows[run]["seed"]: value for run, value in second_values.items()}
            differences = [
                value - second_by_seed[seed]
                for run, value in first_values.items()
                if (seed := self.rows[run]["seed"]) in second_by_seed
            ]
            self._check_seed_count(len(differences))
            return estimate_mean(differences)
        self._check_seed_count(min(len(first_values), len(second_values)))
        return estimate_difference(list(first_values.values()), list(second_values.values()))

    def plot(self) -> Figure:
        """Return a plot of the data that `table` summarizes, with one point for each run."""
        self.check_measure()
        groupings = self._group_runs()
        column_count = min(_MAX_PLOT_COLUMNS, len(groupings))
        row_count = math.ceil(len(groupings) / column_count)
        figure = Figure((2.5 + 3.6 * column_count, 0.5 + 3.2 * row_count), layout="constrained")
        for plot_index, (names, groups) in enumerate(groupings.items(), 1):
            self._draw_final_values(figure.add_subplot(row_count, column_count, plot_index), names, groups)
        figure.suptitle("One point per run; means with 95% intervals", fontsize=10)
        return figure

    def plot_curves(self, metric: str | None = None) -> Figure:
        """Return each condition's mean learning curve beside its final `measure`, both with 95% intervals.

        Failed runs are omitted, a run that stopped early keeps its last value, and a curve of more than 100 values is
        averaged in blocks. With more than twelve conditions, each setting has its own row of panels.

        Args:
            metric: a key of `histories`, such as "loss" or "eval/score". By default, the curve of `measure`.

        Raises:
            ValueError: if no successful run has a history with `metric`.
        """
        self.check_measure()
        key = self._find_default_curve() if metric is None else metric
        curves = {} if key is None else {run: self._read_curve(run, key) for run in self._get_successful_runs()}
        if not any(curves.values()):
            keys = dict.fromkeys(name for history in self._iter_histories() for row in history for name in row)
            raise ValueError(f"`metric` must be one of the keys of `histories`, {list(keys)}, got {metric!r}")
        groupings = self._group_runs()
        figure = Figure((11, 0.6 + 3.6 * len(groupings)), layout="constrained")
        panels = figure.subplots(len(groupings), 2, squeeze=False, width_ratios=(3, 2))
        for (curve_axes, final_axes), (names, groups) in zip(panels, groupings.items(), strict=True):
            grouped_curves = {
                _format_condition(values): [curve for run in runs if (curve := curves.get(run))]
                for values, runs in groups.items()
            }
            if key == "loss" and all(curve.values.min() > 0 for curve in curves.values() if curve):
                curve_axes.set_yscale("log")
            draw_curves(curve_axes, grouped_curves, ", ".join(names))
            curve_axes.set(xlabel=self._step_key, ylabel=expand_abbreviations(str(key)))
            self._draw_final_values(final_axes, names, groups)
        panels[0, 0].set_title("Means with 95% intervals", fontsize=10)
        panels[0, 1].set_title("Final results, with one point per run", fontsize=10)
        return figure

    def write(self, folder: Path) -> None:
        """Write the rows and any plots to the directory `folder`, which the caller has locked."""
        write_atomically(folder / ROWS_FILE, encode_csv(self.rows))
        if self.has_measure:
            write_atomically(folder / PLOT_FILE, page.encode_figure(self.plot()))
        if self.has_curves:
            write_atomically(folder / CURVES_FILE, page.encode_figure(self.plot_curves()))

    @property
    def has_curves(self) -> bool:
        """Whether `plot_curves` has a default metric to plot."""
        return self.has_measure and self._find_default_curve() is not None

    @property
    def _step_key(self) -> str:
        return "generation" if self._plan.run == SUBSTRATE else "step"

    def _get_successful_runs(self) -> list[int]:
        return [row["run"] for row in self.rows if not row["error"]]

    def _iter_histories(self) -> Iterable[History]:
        """Yield the successful runs' histories one at a time, since all of a large sweep's may not fit in memory."""
        return map(self._results.read_history, self._get_successful_runs())

    def _find_default_curve(self) -> str | None:
        """Return the history key of `measure` or, if no run has it, that of a training metric."""
        name = self.measure.removeprefix("mean_")
        keys = [_HISTORY_KEYS.get(name, f"eval/{name}"), self.measure, _HISTORY_KEYS["return"], *_TRAINING_KEYS]
        for key in [self.measure] if self._plan.run == SUBSTRATE else keys:
            if any(math.isfinite(row.get(key, math.nan)) for history in self._iter_histories() for row in history):
                return key
        return None

    def _read_curve(self, run: int, key: str) -> Curve | None:
        history = self._results.read_history(run)
        rows = [row for row in history if math.isfinite(row.get(key, math.nan))]
        if not rows:
            return None
        steps, values = np.transpose([(row[self._step_key], row[key]) for row in rows])
        return Curve(steps, values, is_complete=rows[-1] is history[-1]).downsample()

    def _get_values(self, runs: Iterable[int]) -> dict[int, float]:
        """Return the value of `measure` for each of `runs` that has a finite one."""
        values = {run: self.rows[run].get(self.measure, math.nan) for run in runs}
        return {run: value for run, value in values.items() if math.isfinite(value)}

    def _check_seed_count(self, count: int) -> None:
        if count < 2:
            raise ValueError(f"a comparison requires at least 2 `seeds` with {self.measure!r} each, got {count}")

    def _find_runs(self, parameter: str, condition: Mapping[str, object]) -> list[int]:
        if not isinstance(condition, Mapping):
            raise ArgumentTypeError(f"`{parameter}` must be a dict from settings to values, got {condition!r}")
        if not set(self.varied) <= condition.keys() <= self._plan.grid.keys():
            raise ValueError(f"`{parameter}` must have the varied settings {self.varied}, got {list(condition)}")
        labels = {name: self._plan.find_label(name, value) for name, value in condition.items()}
        return [row["run"] for row in self.rows if all(row[name] == label for name, label in labels.items())]

    def _group_runs(self) -> dict[tuple[str, ...], Groups]:
        """Group by condition or, above `_MAX_CONDITIONS` conditions, by each varied setting separately."""
        condition_count = len(self.rows) // self._plan.seeds
        name_sets = [tuple(self.varied)] if condition_count <= _MAX_CONDITIONS else [(name,) for name in self.varied]
        groupings: dict[tuple[str, ...], Groups] = {names: defaultdict(list) for names in name_sets}
        for row in self.rows:
            for names, groups in groupings.items():
                groups[tuple(row[name] for name in names)].append(row["run"])
        return groupings

    def _draw_final_values(self, axes: Axes, names: tuple[str, ...], groups: Groups) -> None:
        values = {_format_condition(key): list(self._get_values(runs).values()) for key, runs in groups.items()}
        draw_final_values(axes, values)
        axes.set(xlabel=", ".join(names), ylabel=expand_abbreviations(self.measure))

    def __repr__(self) -> str:
        failed = sum(bool(row["error"]) for row in self.rows)
        return f"<Sweep of {len(self.rows):,} runs, {failed:,} failed>"

    title = "Sweep"

    def _render_sections(self) -> list[str]:
        if not self.has_measure:
            return [page.render_paragraph(repr(self))]
        figure = self.plot_curves() if self.has_curves else self.plot()
        return [page.render_table(self.table.to_text()), page.render_chart(figure, "The measure of each run")]


def _format_condition(values: tuple[Any, ...]) -> str:
    return ", ".join(map(format_setting, values))


def _make_row(run: int, settings: dict[str, Any], results: SweepResults) -> dict[str, Any]:
    result = results.finished[run]
    row = {"run": run, **settings, **_extract_numeric_kwargs(settings), **result.metrics}
    if agent_path := results.get_agent_path(run):
        row["agent"] = agent_path
    return row | {"error": result.error or ""}


def _extract_numeric_kwargs(settings: Mapping[str, Any]) -> dict[str, float]:
    """Return a column such as rule_settings.hidden for each number among kwargs, whose labels are like "hidden=64"."""
    columns = {}
    for name, assignments in settings.items():
        for assignment in assignments if name.endswith("_settings") else ():
            key, _, text = str(assignment).partition("=")
            with contextlib.suppress(ValueError, SyntaxError):
                if isinstance(value := ast.literal_eval(text), int | float):
                    columns[f"{name}.{key}"] = value
    return columns
