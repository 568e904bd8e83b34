"""A training run's history as a chart."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from . import page

_METRIC_TITLES = {
    "loss": "loss",
    "residual": "error / empty-grid error",
    "accuracy": "accuracy",
    "ep_rew_mean": "return",
}


def render_history(title: str, history: Sequence[Mapping[str, float]]) -> str:
    """Return an HTML fragment with one panel for each metric of `_METRIC_TITLES` in `history`."""
    keys = [key for key in _METRIC_TITLES if any(key in row for row in history)]
    if not keys:
        return page.render_paragraph(title)
    figure = Figure((4 * len(keys), 2.8), layout="constrained")
    for panel_number, key in enumerate(keys, 1):
        steps, values = zip(*((row["step"], row[key]) for row in history if key in row), strict=True)
        axes = figure.add_subplot(1, len(keys), panel_number, xlabel="step", title=_METRIC_TITLES[key])
        axes.plot(steps, values, lw=0.8)
        axes.grid(alpha=0.3)
        if key in ("loss", "residual") and min(values) > 0:
            axes.set_yscale("log")
    return page.render_paragraph(title) + page.render_chart(figure, "Training history")
