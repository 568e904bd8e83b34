"""The film of a grid env's first episode, and its curve of score against steps, as parts of a page."""

from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from nca_envs.frames import Frame, enlarge_frame

from . import page
from .frames import add_caption

# The animation repeats its last frame this many times.
_FINAL_FRAME_REPEATS = 16


def render_sections(result: dict[str, Any], film: list[Frame]) -> Iterator[str]:
    """Yield the HTML of the film and the curve, if `result` has a `score_curve`."""
    if "score_curve" not in result:
        return
    curve = result["score_curve"]
    yield page.render_heading("Score against steps")
    if film:
        pairs = zip(film, curve["steps"], strict=True)
        frames = [add_caption(enlarge_frame(frame), f"step {step}") for frame, step in pairs]
        yield page.render_animation(frames + frames[-1:] * _FINAL_FRAME_REPEATS, "The first episode")
    yield page.render_paragraph(f"Mean and 10th to 90th percentile band of {curve['episodes']} of the env's episodes.")
    yield page.render_chart(_plot_curve(curve), "Score against steps")


def _plot_curve(curve: dict[str, Any]) -> Figure:
    figure = Figure((7, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="steps", ylabel="score")
    axes.fill_between(curve["steps"], curve["low"], curve["high"], alpha=0.2, lw=0)
    axes.plot(curve["steps"], curve["mean"])
    for (name, step), line_style in zip(curve["events"].items(), ("--", ":"), strict=False):
        axes.axvline(step, color="dimgray", linestyle=line_style, lw=1, label=name)
    if curve["events"]:
        axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    return figure
