"""The panels of a sweep's plots: final values and learning curves, with confidence intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from .intervals import estimate_mean

# In characters.
_MAX_LABEL_LENGTH = 48
_MAX_UNROTATED_LENGTH = 40
_MAX_CURVE_POINTS = 100
# With more runs in a panel, only the means and their intervals are drawn.
_MAX_RUN_CURVES = 24
# The ten distinct hues, and then their light variants.
_COLORS = [colormaps["tab20"](index) for index in (*range(0, 20, 2), *range(1, 20, 2))]


class Curve(NamedTuple):
    """One run's finite values of a metric, and their steps."""

    steps: np.ndarray
    values: np.ndarray
    is_complete: bool  # Whether the last value is from the run's last row.

    def downsample(self) -> Self:
        """Return a curve of at most 100 points, each the mean of consecutive values. This smooths a noisy loss."""
        starts = np.arange(0, len(self.steps), math.ceil(len(self.steps) / _MAX_CURVE_POINTS))
        sizes = np.diff(starts, append=len(self.steps))
        steps, values = np.add.reduceat([self.steps, self.values], starts, axis=1) / sizes
        return self._replace(steps=steps, values=values)

    def interpolate(self, steps: np.ndarray) -> np.ndarray:
        """Return the values at `steps`, or NaN outside the curve. A run that ended earlier keeps its last value."""
        right = self.values[-1] if self.is_complete else np.nan
        return np.interp(steps, self.steps, self.values, left=np.nan, right=right)


def draw_final_values(axes: Axes, groups: Mapping[str, Sequence[float]]) -> None:
    """Draw a point for each value, and each group's mean with its interval."""
    rng = np.random.default_rng(0)
    for index, values in enumerate(groups.values()):
        if not values:
            continue
        dot_size = 4 if len(values) > 30 else 24
        jitter = rng.uniform(-0.3, -0.08, len(values))
        axes.scatter(index + jitter, values, dot_size, color=_get_color(index), alpha=0.6, lw=0)
        mean, low, high = estimate_mean(values)
        axes.errorbar(index + 0.1, mean, [[mean - low], [high - mean]], fmt="D", color=_get_color(index), capsize=4)
    labels = list(map(_shorten_label, groups))
    needs_rotation = sum(map(len, labels)) > _MAX_UNROTATED_LENGTH
    text_kwargs: dict[str, Any] = {"rotation": 30, "ha": "right"} if needs_rotation else {}
    axes.set_xticks(range(len(groups)), labels, parse_math=False, **text_kwargs)
    axes.set_xlim(-0.5, len(groups) - 0.5)
    axes.grid(axis="y", alpha=0.3)


def draw_curves(axes: Axes, groups: Mapping[str, Sequence[Curve]], legend_title: str) -> None:
    """Draw each group's mean curve with its pointwise interval and, if there are few runs, each run's curve."""
    has_run_curves = sum(map(len, groups.values())) <= _MAX_RUN_CURVES
    bands = []
    lines = {}
    for index, (label, curves) in enumerate(groups.items()):
        if not curves:
            continue
        color = _get_color(index)
        steps = np.unique(np.concatenate([curve.steps for curve in curves]))
        steps = steps[np.linspace(0, len(steps) - 1, min(len(steps), _MAX_CURVE_POINTS)).round().astype(int)]
        values = np.array([curve.interpolate(steps) for curve in curves])
        means, lows, highs = np.transpose([estimate_mean(column[np.isfinite(column)]) for column in values.T])
        (lines[label],) = axes.plot(steps, means, color=color, lw=2, marker="o" if len(steps) == 1 else "")
        if has_run_curves and len(curves) > 1:
            axes.plot(steps, values.T, color=color, lw=0.6, alpha=0.5)
        for curve in curves:
            axes.update_datalim(np.column_stack([curve.steps, curve.values]))
        bands.append((steps, lows, highs, color))
    # The interval of a few runs can be far wider than their range, and would flatten the curves.
    axes.autoscale_view()
    bottom, top = axes.get_ylim()
    for steps, lows, highs, color in bands:
        axes.fill_between(steps, lows, highs, color=color, alpha=0.15, lw=0)
    axes.set_ylim(bottom, top)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if legend_title:
        labels = list(map(_shorten_label, lines))
        legend = axes.legend(lines.values(), labels, title=legend_title, fontsize=8, title_fontsize=8)
        for text in legend.get_texts():
            text.set_parse_math(False)


def _get_color(index: int) -> tuple[float, ...]:
    return _COLORS[index % len(_COLORS)]


def _shorten_label(label: str) -> str:
    """Keep the end of a path or module:name, which is the most specific part."""
    return label if len(label) <= _MAX_LABEL_LENGTH else "…" + label[-_MAX_LABEL_LENGTH:]
