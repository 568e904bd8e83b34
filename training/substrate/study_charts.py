"""The charts of the substrate's studies. Each takes a study's conditions, with a row for each seed."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from .charts import PAGE_WIDTH
from .names import PREDICTED_DRIFT, expand_abbreviations, get_metric_label

Rows = list[dict[str, Any]]


def compute_mean(rows: Rows, key: str) -> float:
    """Return the mean of `key` over `rows`, ignoring NaN. An extinct world has zero diversity and NaN weights."""
    values = [row[key] for row in rows if not math.isnan(row[key])]
    return float(np.mean(values)) if values else math.nan


def _compute_means(conditions: list[Rows], key: str) -> list[float]:
    return [compute_mean(rows, key) for rows in conditions]


def _collect_values(conditions: list[Rows], key: str) -> list[float]:
    return [row[key] for rows in conditions for row in rows]


def plot_trade_off(conditions: list[Rows]) -> Figure:
    """Draw diversity and saturation against the mutation rate."""
    rates = [rows[0]["mutate_prob"] for rows in conditions]
    figure = Figure((PAGE_WIDTH, 3.5), layout="constrained")
    diversity_axes, drift_axes, saturation_axes = figure.subplots(1, 3)

    run_rates = _collect_values(conditions, "mutate_prob")
    ghc, gep = _collect_values(conditions, "ghc"), _collect_values(conditions, "gep")
    points = diversity_axes.scatter(ghc, gep, c=run_rates, norm="log", s=14)
    diversity_axes.plot(_compute_means(conditions, "ghc"), _compute_means(conditions, "gep"), "k-", lw=1)
    diversity_axes.set(xlabel=expand_abbreviations("distinct ghc"), ylabel=expand_abbreviations("gep"))
    diversity_axes.set_title("each run, and the means")
    colorbar = figure.colorbar(points, ticks=rates, format="%g")
    colorbar.minorticks_off()
    colorbar.ax.set_title("mutation\nrate", fontsize=9)

    for key in ("unit_sd", "preactivation_sd"):
        drift_axes.plot(rates, _compute_means(conditions, key), "o-", label=get_metric_label(key))
    drift_axes.plot(rates, _compute_means(conditions, "predicted_sd"), "k--", label=PREDICTED_DRIFT)
    drift_axes.set(xlabel="mutation rate", ylabel="standard deviation", title="hidden units' pre-activation")
    drift_axes.set_ylim(0, 1.4 * drift_axes.get_ylim()[1])  # Room for the legend.
    drift_axes.legend(fontsize=8, loc="upper left")

    saturation_axes.plot(rates, _compute_means(conditions, "saturated"), "o-")
    saturation_axes.set(xlabel="mutation rate", ylabel=get_metric_label("saturated"), title="saturation", ylim=(0, 1))
    return figure


def plot_genome_width(conditions: list[Rows]) -> Figure:
    """Draw diversity and saturation against the hidden width, with a line of means for each number of channels."""
    keys = ("alive", "gep", "ghc", "saturated")
    figure = Figure((PAGE_WIDTH, 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys)), keys, strict=True):
        for channels in dict.fromkeys(_collect_values(conditions, "channels")):
            line = [rows for rows in conditions if rows[0]["channels"] == channels]
            widths = [rows[0]["hidden"] for rows in line]
            (mean_line,) = axes.plot(widths, _compute_means(line, key), label=f"{channels} channels")
            axes.scatter(_collect_values(line, "hidden"), _collect_values(line, key), s=8, color=mean_line.get_color())
        axes.set(xlabel="hidden units", ylabel=get_metric_label(key), xscale="log")
        axes.set_xticks(widths, map(str, widths))
        axes.minorticks_off()
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    figure.axes[0].legend(fontsize=8, loc="lower right")
    return figure
