"""The report of a finished substrate run: its charts, tables, HTML page and files."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nca_envs import Substrate
from nca_envs.frames import Frame
from nca_envs.storage import write_atomically
from nca_envs.substrate.clades import Band

from ..reports import page
from ..reports.base import BaseReport
from ..reports.frames import encode_gif
from ..reports.page import REPORT_FILE
from ..reports.tables import Table
from ..runs.results import write_result
from . import charts, lineages
from .evolution import Histogram, ViewSample
from .names import expand_abbreviations, get_metric_label
from .row import Row

WORLD_FILE = "world.safetensors"
_FRAMES_PER_SECOND = 12
# Each chart's heading and caption.
_EXPLANATIONS = {
    "keys": ("The film's colors", "Dead cells are black in all three views."),
    "diversity": (
        "Diversity",
        "A cell's phenotype is its alpha, rounded to one decimal. Its genotype is its genome, which is counted whole, "
        "by a hash, and by three of its weights.",
    ),
    "measures": ("Custom measures", "Each panel is one of the measures that the run was given."),
    "saturation": (
        "Saturation",
        "Mutations add up, so weights grow. A unit is saturated once its input is so large that its output hardly "
        "depends on it. That input is its pre-activation, whose standard deviation is shown for unit-variance noise "
        "inputs (unit_sd) and for the actual inputs (preactivation_sd). A cell's lineage depth is the number of births "
        "between its founder and it.",
    ),
    "weights": ("Weights", "Each column is the histogram of the living cells' weights in one generation."),
    "muller": (
        "Clades",
        "A Muller plot: a band's height is a clade's fraction of the living cells, and each clade lies inside its "
        "ancestor. A clade is named after its first member: n, and its number in order of birth.",
    ),
    "tree": (
        "Family tree",
        f"The ancestry of up to {lineages.TREE_CELLS} cells that live at the end. Chains of births without a fork are "
        "single lines, and the colors are those of the clades above.",
    ),
    "founders": (
        "Founders",
        "Each living cell has the color of the founder from which it descends. A star marks where that founder stood.",
    ),
    "clusters": ("Genome clusters (CNWA)", "Cells of one color have similar weights, by k-means."),
    "recovery": (
        "Recovery",
        "A copy of the last generation is wounded, and is followed beside an unwounded control. The hole is the disc "
        "that the wound erased. A region's living fraction is its living cells over all its cells.",
    ),
}


def format_metric(value: float | str | None) -> str:
    """Format `value` for a table cell."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def _make_metric_table(title: str, metrics: Mapping[str, float | str | None]) -> Table:
    rows = [[name, format_metric(value)] for name, value in metrics.items()]
    return Table(title, ["measure", "value"], rows)


def _label_metrics(metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    return {get_metric_label(key): value for key, value in metrics.items()}


def _describe_extinction(world: Substrate) -> str:
    """Return when `world` was found extinct, and the settings under which its cells die."""
    threshold, budget = world.settings["threshold"], world.settings["budget"]
    causes = [f"its alpha, rounded to one decimal, does not exceed the threshold of {threshold:g}"]
    if budget:
        causes.append(f"its age reaches the budget of {budget}")
    if "survival" in world.own_rules:
        causes.append("the custom survival rule rejects it")
    return (
        f"No cell is alive at generation {world.generation:,}, so the run stopped there. Dead cells are black, and so "
        f"is the film's last frame. A cell dies if {', or if '.join(causes)}. The risk of extinction is higher in a "
        "small world with few founders."
    )


@dataclass(repr=False)
class SubstrateReport(BaseReport):
    """The result of `run_substrate`. It renders as HTML in a notebook.

    Attributes:
        world: the world at its last generation.
        result: the contents of result.json: `settings` and `final`, and any `colours`, `wound`, `comparison` and
            `measures`, which lists the names of the custom measures.
        history: the metrics of about 400 evenly spaced generations, as records for `pandas.DataFrame`.
        bands: the bands of the Muller plot, if there is a genealogy.
        sights: the rendered views of about 50 evenly spaced generations.
        histograms: the weight histograms of about 100 evenly spaced generations.
    """

    world: Substrate
    result: dict[str, Any]
    history: list[Row]
    bands: list[Band]
    sights: list[ViewSample]
    histograms: list[Histogram] = field(default_factory=list)

    @property
    def title(self) -> str:
        height, width = self.world.shape
        return f"Substrate, {height}×{width}"

    @property
    def frames(self) -> list[Frame]:
        """The frames of the run's animation, each with the three views side by side."""
        extinct_generation = None if self.world.alive.any() else self.world.generation
        return [sample.render(is_extinct=sample.generation == extinct_generation) for sample in self.sights]

    def charts(self) -> dict[str, Figure]:
        """Return the page's charts by name. The genealogy and recovery charts require those measurements."""
        world = self.world
        figures = {
            "keys": charts.plot_color_keys(world),
            "diversity": charts.plot_diversity(self.history),
            "saturation": charts.plot_saturation(self.history, world),
        }
        if "measures" in self.result:
            figures["measures"] = charts.plot_measures(self.history, self.result["measures"])
        if self.histograms:
            figures["weights"] = charts.plot_weights(self.histograms)
        if self.bands:
            figures["muller"] = lineages.plot_muller(self.history, self.bands)
        if self.bands and world.alive.any():
            figures["tree"] = lineages.plot_tree(world, self.bands)
            figures["founders"] = lineages.plot_founders(world)
        figures["clusters"] = charts.plot_clusters(world)
        if "wound" in self.result:
            figures["recovery"] = charts.plot_recovery(self.result["wound"]["series"])
        return figures

    @property
    def tables(self) -> list[Table]:
        result = self.result
        final = {key: value for key, value in result["final"].items() if not key.startswith("ctfp")}
        tables = [_make_metric_table("The last generation", _label_metrics(final))]
        if "colours" in result:
            header = ["coloring", "classes", "a pair shares a genotype", "a pair shares a founder"]
            scores = result["colours"]
            rows = [[expand_abbreviations(name), *map(format_metric, row.values())] for name, row in scores.items()]
            tables.append(Table("Colorings against the genealogy", header, rows))
        if "wound" in result:
            times = {
                f"generations to recover: {get_metric_label(name)}": "never" if time is None else time
                for name, time in result["wound"]["recovery_time"].items()
            }
            refill = {f"refill: {get_metric_label(name)}": value for name, value in result["wound"]["refill"].items()}
            tables.append(_make_metric_table("After a wound", times | refill))
        if "comparison" in result:
            tables.append(_make_metric_table("Beside the other world", _label_metrics(result["comparison"])))
        return tables

    def write(self, folder: Path) -> None:
        """Write the world, genealogy, result, animation and page to `folder`, the run's locked directory."""
        if self.world.genealogy:
            write_atomically(folder / "genealogy.nwk", self.world.genealogy.newick(collapse=True).encode())
        self.world.save(folder / WORLD_FILE)
        write_result(folder, self.result)
        write_atomically(folder / "views.gif", self._animation)
        write_atomically(folder / REPORT_FILE, self._render_page())

    @functools.cached_property
    def _animation(self) -> bytes:
        return encode_gif(self.frames, _FRAMES_PER_SECOND)

    def _render_sections(self) -> list[str]:
        settings = [f"{name} {value}" for name, value in self.world.settings.items()]
        settings += [f"custom {name} rule" for name in self.world.own_rules]
        parts = [page.render_paragraph(", ".join(settings))]
        if not self.world.alive.any():
            parts.append(page.render_heading("This world is extinct"))
            parts.append(page.render_paragraph(_describe_extinction(self.world)))
        alt_text = expand_abbreviations("Cells colored by phenotype, by ghc and by rwsp")
        parts.append(page.render_image("gif", self._animation, alt_text))
        for name, figure in self.charts().items():
            title, explanation = _EXPLANATIONS[name]
            parts += [page.render_heading(title), page.render_paragraph(explanation), page.render_chart(figure, title)]
        return [*parts, *map(page.render_table, self.tables)]

    def __repr__(self) -> str:
        return f"<{self.title}: {self.result['final']['alive']:,} alive at generation {self.world.generation:,}>"
