"""The charts of a substrate run's report."""

import functools
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation

from nca_envs import Substrate
from nca_envs.frames import render_labels
from nca_envs.substrate import measurements
from nca_envs.substrate.measurements.recovery import Series
from nca_envs.substrate.rendering import LABEL_COLORS, compute_weight_intensity

from .evolution import WEIGHT_EDGES, Histogram
from .names import EXTINCT_CAPTION, LIVING_FRACTION, PREDICTED_DRIFT, expand_abbreviations, get_metric_label
from .row import Row

PAGE_WIDTH = 10.8  # Inches.
_MAX_MAP_SIDE = 400
_BLACK = np.zeros(3)


def get_column(rows: list[Row], key: str) -> np.ndarray:
    """Return `row[key]` for all `rows`, as an array."""
    return np.array([row[key] for row in rows])


def _create_panels(ylabels: dict[str, str]) -> Figure:
    """Return a row of empty panels against generations, given each panel's title and y label."""
    figure = Figure((PAGE_WIDTH, 4), layout="constrained")
    for axes, (title, ylabel) in zip(figure.subplots(1, len(ylabels)), ylabels.items(), strict=True):
        axes.set(title=expand_abbreviations(title), xlabel="generation", ylabel=ylabel)
        use_integer_ticks(axes.xaxis)
    return figure


def use_integer_ticks(axis: Axis) -> None:
    """Restrict the ticks of `axis` to integers, which matters in a run of a few generations."""
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _plot_metrics(axes: Axes, rows: list[Row], *keys: str) -> None:
    for key in keys:
        axes.plot(get_column(rows, "generation"), get_column(rows, key), label=get_metric_label(key))


def _add_legend(axes: Axes, *, column_count: int = 1, title: str | None = None) -> None:
    """Add a legend below `axes`, where it covers no data."""
    # An offset in axes coordinates would shrink with the axes, and the layout would not converge.
    below_xlabel = ScaledTranslation(0, -0.45, axes.figure.dpi_scale_trans)
    axes.legend(
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=axes.transAxes + below_xlabel,
        ncols=column_count,
        title=title,
        fontsize=8,
        title_fontsize=8,
        columnspacing=1,
        frameon=False,
    )


def plot_diversity(rows: list[Row]) -> Figure:
    """Draw the count of each living phenotype, and the diversity of phenotypes and of genotypes."""
    ylabels = {"ctfp": "living cells", "phenotype diversity": "index, from 0 to 1", "genotype diversity": "count"}
    figure = _create_panels(ylabels)
    count_axes, phenotype_axes, genotype_axes = figure.axes

    for key in rows[0]:
        if key.startswith("ctfp_") and key != "ctfp_0.0":
            alpha = key.removeprefix("ctfp_")
            color = LABEL_COLORS[round(10 * float(alpha))] / 255
            count_axes.plot(get_column(rows, "generation"), get_column(rows, key), label=alpha, color=color)
    use_integer_ticks(count_axes.yaxis)
    _add_legend(count_axes, column_count=5, title="alpha")

    _plot_metrics(phenotype_axes, rows, "gep", "gcvp", "clogv")
    _add_legend(phenotype_axes)

    _plot_metrics(genotype_axes, rows, "alive", "ghc", "rwsp")
    genotype_axes.set_yscale("symlog")
    genotype_axes.set_ylim(0, max(10, 2 * get_column(rows, "alive").max()))
    _add_legend(genotype_axes)
    return figure


def plot_measures(rows: list[Row], names: list[str]) -> Figure:
    """Draw each of the metrics `names` in a panel."""
    column_count = min(len(names), 3)
    row_count = math.ceil(len(names) / column_count)
    figure = Figure((PAGE_WIDTH, 3.2 * row_count), layout="constrained")
    for plot_index, name in enumerate(names, 1):
        axes = figure.add_subplot(row_count, column_count, plot_index, title=name, xlabel="generation")
        use_integer_ticks(axes.xaxis)
        _plot_metrics(axes, rows, name)
    return figure


def plot_saturation(rows: list[Row], world: Substrate) -> Figure:
    """Draw the growth of the weights and, under the built-in mutation, the growth that drift predicts."""
    ylabels = {"hidden units' pre-activation": "standard deviation", "weights": "root mean square"}
    figure = _create_panels(ylabels | {"saturation": "fraction of hidden units"})
    drift_axes, weight_axes, saturation_axes = figure.axes
    _plot_metrics(drift_axes, rows, "unit_sd", "preactivation_sd")
    _plot_metrics(weight_axes, rows, "weight_rms")
    _plot_metrics(saturation_axes, rows, "saturated")
    saturation_axes.set_ylim(-0.02, 1.02)
    if "mutation" not in world.own_rules:
        _plot_predicted_drift(drift_axes, rows, world)
    _add_legend(drift_axes)
    return figure


def _plot_predicted_drift(drift_axes: Axes, rows: list[Row], world: Substrate) -> None:
    generations = get_column(rows, "generation")
    layout = world.layout
    predict_drift = functools.partial(
        measurements.predicted_sd, world.mutate_prob, channels=layout.channels, mutation_size=world.mutation_size
    )
    has_paper_settings = (layout.channels, world.mutation_size) == (2, 1)
    label = PREDICTED_DRIFT if has_paper_settings else "drift predicted from\ninheritance rate · generations"
    drift_axes.plot(generations, predict_drift(world.inherit_prob * generations), "k--", label=label)
    if "births" in rows[0]:
        drift = predict_drift(get_column(rows, "births"))
        initial_variance = measurements.founder_variance(layout.hidden, layout.channels)
        label = f"drift predicted from {get_metric_label('births')}"
        drift_axes.plot(generations, np.sqrt(initial_variance + drift**2), "k:", label=label)


def plot_weights(histograms: list[Histogram]) -> Figure:
    """Draw the histogram of the living cells' weights against generations."""
    fractions = np.array([histogram.fractions for histogram in histograms]).T
    densities = np.ma.masked_equal(fractions / np.diff(WEIGHT_EDGES)[:, None], 0)
    generations = np.array([histogram.generation for histogram in histograms])
    midpoints = (generations[1:] + generations[:-1]) / 2
    generation_edges = np.concatenate([generations[:1] - 0.5, midpoints, generations[-1:] + 0.5])
    figure = Figure((PAGE_WIDTH, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel="generation", ylabel="weight")
    use_integer_ticks(axes.xaxis)
    mesh = axes.pcolormesh(generation_edges, WEIGHT_EDGES, densities, norm=LogNorm(1e-4, 1), cmap="magma_r")
    figure.colorbar(mesh, label="density of weights", extend="both")
    max_weight = np.abs(WEIGHT_EDGES[1:][fractions.any(1)]).max(initial=1)
    axes.set_ylim(-1.15 * max_weight, 1.15 * max_weight)
    return figure


def plot_class_map(classes: np.ndarray, palette: np.ndarray, key: dict[str, np.ndarray], title: str) -> Figure:
    """Draw `palette[classes]` (H, W), with black for class −1, and a legend of the names and colors in `key`."""
    height, width = classes.shape
    stride = math.ceil(max(classes.shape) / _MAX_MAP_SIDE)
    image = np.vstack([palette, _BLACK])[classes[::stride, ::stride]]
    figure = Figure((7.2, 4.4), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    axes.imshow(image, extent=(0, width, height, 0), interpolation="nearest")
    if (classes < 0).all():
        axes.text(width / 2, height / 2, EXTINCT_CAPTION, color="white", ha="center", va="center")
    handles = [Patch(color=(r, g, b), label=name) for name, (r, g, b) in (key | {"dead": _BLACK}).items()]
    figure.legend(handles=handles, title=title, loc="outside right upper", fontsize=9, frameon=False)
    return figure


def plot_clusters(world: Substrate) -> Figure:
    """Draw the world with a color for each cluster of genomes."""
    cluster_map = measurements.cnwa(world)
    counts = np.bincount(cluster_map[cluster_map >= 0])
    palette = render_labels(np.arange(len(counts)) + 3) / 255
    key = {f"{index + 1}: {counts[index] / counts.sum():.1%}": palette[index] for index in np.flatnonzero(counts)}
    return plot_class_map(cluster_map, palette, key, "cluster: fraction of living cells")


def plot_color_keys(world: Substrate) -> Figure:
    """Draw the color keys of the animation's three views."""
    figure = Figure((PAGE_WIDTH, 1.3), layout="constrained")
    phenotypes, hashes, triples = figure.subplots(1, 3)

    labels = [0, *range(world.lowest_label, len(LABEL_COLORS))]
    phenotypes.imshow(LABEL_COLORS[None, labels], aspect="auto")
    phenotypes.set_xticks(range(len(labels)), [f"{label / 10:g}" if label else "dead" for label in labels], size=8)
    phenotypes.set(title="phenotype", xlabel="alpha", yticks=[])

    hashes.set_title(expand_abbreviations("ghc"))
    hashes.text(0.5, 0.5, "Each genome has a random color.\nA one-color region is a clone.", ha="center", va="center")
    hashes.set_axis_off()

    tenths = np.arange(-20, 21)
    ramps = compute_weight_intensity(tenths)[None, :, None] * np.eye(3, dtype=np.uint8)[:, None]
    triples.imshow(ramps, aspect="auto", extent=(-2.05, 2.05, 2.5, -0.5))
    triples.set_yticks(range(3), [f"gene {locus}" for locus in world.loci], size=8)
    triples.set(title=expand_abbreviations("rwsp"), xlabel="three weights, whose colors are added")
    return figure


def plot_recovery(series: Series) -> Figure:
    """Draw the metrics of a damaged world and of its undamaged control."""
    figure = Figure((PAGE_WIDTH, 2.8), layout="constrained")
    for axes, (key, twins) in zip(figure.subplots(1, len(series)), series.items(), strict=True):
        for name, values in twins.items():
            axes.plot(values, label=name, lw=1)
        region, metric = key.split()
        axes.set_title(f"in the {region}", fontsize=10)
        axes.set_xlabel("generations since the wound")
        axes.set_ylabel(LIVING_FRACTION if metric == "alive" else get_metric_label(metric))
        use_integer_ticks(axes.xaxis)
    figure.axes[-1].legend(fontsize=8)
    return figure
