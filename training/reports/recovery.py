"""A recovery result as tables and as a page."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nca_envs.frames import Frame, enlarge_frame
from nca_envs.grid.episodes import GENERIC_METRICS

from . import page
from .frames import add_caption, tile_frames
from .tables import Table

_COLUMNS = {
    "score": ("score", ".3f"),
    "recovery": ("recovery", ".3f"),
    "hidden_recovery": ("hidden", ".2f"),
    "steps_to_50": ("to 50%", ""),
    "steps_to_90": ("to 90%", ""),
    "peak_error": ("peak", ".1e"),
    "minimum_error": ("minimum", ".1e"),
    "final_error": ("final", ".1e"),
    "residual": ("residual", ".1%"),
}
_LONG_HORIZON_COLUMNS = {
    "failures": ("failed", ".1%"),
    "overgrown": ("overgrown", ".1%"),
    "late_residual": ("median residual", ".2%"),
    "worst_late_residual": ("worst residual", ".2%"),
}
_FAILURE_LEGEND = "An episode fails if its residual exceeds {failure_residual:.0%}."
_OVERGROWTH_LEGEND = (
    "An episode is overgrown if the count of mature cells that are not adjacent to the target exceeds "
    "{overgrown_above:.0%} of the target's cell count."
)
_LEGEND = (
    "Score is the env's own, at the end of the episode. Recovery is the fraction of the post-damage error that is "
    "removed by the end; hidden is the same for the hidden channels, relative to an undamaged control. The steps to "
    "50% and 90% recovery are medians. Peak, minimum and final are the objective's errors after damage. Residual is "
    "the final error divided by an empty grid's error."
)


def _format_value(value: Any, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)


def _format_row(summary: dict[str, Any], columns: dict[str, tuple[str, str]]) -> list[str]:
    """Return a summary's episode count, followed by its formatted metrics."""
    cells = [_format_value(summary[key], format_spec) for key, (_, format_spec) in columns.items()]
    return [str(len(summary["scores"])), *cells]


def _make_header(columns: dict[str, tuple[str, str]]) -> list[str]:
    return ["episodes", *(title for title, _ in columns.values())]


def _get_summaries(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the summaries of the damage families, followed by those of the env's other damage types."""
    return result.get("families", {}) | result.get("env_damage", {})


def _make_damage_table(result: dict[str, Any]) -> Table:
    summaries = _get_summaries(result)
    all_names = (name for summary in summaries.values() for name in summary.get("metrics", ()))
    metric_names = [name for name in dict.fromkeys(all_names) if name not in GENERIC_METRICS]
    header = [*_make_header(_COLUMNS), *metric_names]
    rows = [
        [
            name,
            summary["role"],
            *_format_row(summary, _COLUMNS),
            *(_format_value(summary["metrics"][key], ".3g") for key in metric_names),
        ]
        for name, summary in summaries.items()
    ]
    rows += [[name, "does not fit this target", *["-"] * len(header)] for name in result.get("undrawable", ())]
    return Table("Damage families", ["family", "role", *header], rows)


def make_tables(result: dict[str, Any]) -> list[Table]:
    """Return the tables of the damage types, of any probes, of failures, and of the overall metrics."""
    if "steps_to_heal" not in result:
        return []
    header = _make_header(_COLUMNS)
    tables = [_make_damage_table(result)]
    if "probes" in result:
        rows = [[condition, *_format_row(summary, _COLUMNS)] for condition, summary in result["probes"].items()]
        tables.append(Table("Probes with disc damage", ["", *header], rows))
    if result.get("failure_steps"):
        probes = result.get("probes", {})
        summaries = _get_summaries(result) | {f"disc, {name}": summary for name, summary in probes.items()}
        rows = [[name, *_format_row(summary, _LONG_HORIZON_COLUMNS)] for name, summary in summaries.items()]
        title = f"{result['failure_steps']:,} steps after damage"
        tables.append(Table(title, ["", *_make_header(_LONG_HORIZON_COLUMNS)], rows))
    if "turned_seeds" in result:
        rotations = result["turned_seeds"]
        rows = [
            [str(angle), str(len(residuals)), f"{np.mean(residuals):.1%}", f"{max(residuals):.1%}"]
            for angle, residuals in zip(rotations["angles"], rotations["residuals"], strict=True)
        ]
        tables.append(Table("Growth from a rotated seed", ["degrees", "episodes", "mean residual", "worst"], rows))
    if "families" in result:
        tables.append(Table("Overall", ["metric", "episodes", "value"], _make_overall_rows(result)))
    return tables


def _make_overall_rows(result: dict[str, Any]) -> list[list[str]]:
    families = result["families"].values()
    total_count = str(sum(len(summary["scores"]) for summary in families))
    held_out_count = str(sum(len(summary["scores"]) for summary in families if summary["role"] == "held out"))
    rows = [
        ["mean score, all families", total_count, _format_value(result["score"], ".3f")],
        ["mean score, held-out families", held_out_count, _format_value(result["held_out_score"], ".3f")],
        ["score with the env's damage", str(len(result["env_scores"])), _format_value(result["env_score"], ".3f")],
        ["mean final error, all families", total_count, _format_value(result["mean_final_error"], ".2e")],
        ["empty-grid error", "", _format_value(result["empty_error"], ".2e")],
    ]
    if steps := result.get("failure_steps"):
        rows.append([f"failure rate at {steps:,} steps", total_count, _format_value(result["failures"], ".1%")])
    if "probes" in result:
        stability = result["stability"]
        repeated_errors = " ".join(f"{error:.1e}" for error in result["repeated_wound_errors"])
        episode_count = len(result["probes"].get("as trained", {}).get("scores", ()))
        rows.append(["error after each repeated damage", str(episode_count), repeated_errors])
        stability_label = f"error after {stability['steps'][-1]:,} steps without damage"
        rows.append([stability_label, str(len(stability["errors"])), f"{stability['final_error']:.2e}"])
    return rows


def _make_legend(result: dict[str, Any]) -> str:
    sentences = [_LEGEND]
    if result.get("failure_steps"):
        sentences.append(_FAILURE_LEGEND if result["failure_residual"] else "The task's objective defines failure.")
        if any(summary["overgrown"] is not None for summary in _get_summaries(result).values()):
            sentences.append(_OVERGROWTH_LEGEND)
    return " ".join(sentences).format_map(result)


def render_sections(result: dict[str, Any], films: dict[str, list[Frame]]) -> Iterator[str]:
    """Yield the HTML of the recovery measurements, if there are any: the animations, the tables and the charts."""
    if "steps_to_heal" not in result:
        return
    families = _get_summaries(result)
    damage_step, recovery_steps = result["steps_before_wound"], result["steps_to_heal"]
    if "families" not in result:
        yield page.render_heading("Recovery from damage")
    yield page.render_paragraph(f"{damage_step} steps before damage, then {recovery_steps} recovery steps.")
    if families:
        yield page.render_animation(_tile_films({name: films[name] for name in families}), "Recovery by family")
    if "filmed" in result:
        title = "The worst episode beside a typical one"
        yield page.render_heading(title)
        yield page.render_animation(_tile_worst_and_typical(result["filmed"], films), title)
    yield from map(page.render_table, make_tables(result))
    yield page.render_paragraph(_make_legend(result))
    if families:
        yield page.render_heading("Recovery curves")
        episode_count = len(next(iter(families.values()))["scores"])
        yield page.render_paragraph(
            f"Median and 10th to 90th percentile band of {episode_count} episodes. The dashed line is the recovery of "
            "the hidden channels."
        )
        yield page.render_chart(_plot_curves(families), "Recovery against steps after damage")
    if "probes" in result:
        yield page.render_heading("Stability without damage")
        yield page.render_chart(_plot_stability(result), "Error against steps")


def _tile_worst_and_typical(filmed: dict[str, Any], films: dict[str, list[Frame]]) -> list[Frame]:
    frames = []
    for index, step in enumerate(filmed["steps"]):
        tiles = []
        for name in ("worst", "typical"):
            episode = filmed[name]
            label = f"{name}: {episode['family']}, seed {episode['seed']}"
            tile = add_caption(enlarge_frame(films[name][index], 280), label)
            tiles.append(add_caption(tile, f"final residual {episode['late_residual']:.1%}"))
        frames.append(add_caption(tile_frames(tiles, 2), f"{step} steps after damage"))
    return frames[:1] * 8 + frames


def _tile_films(films: dict[str, list[Frame]]) -> list[Frame]:
    length = len(next(iter(films.values())))
    column_count = min(len(films), 4)
    steps = [0] * 8 + list(range(0, length, math.ceil(length / 70)))
    return [
        tile_frames([add_caption(enlarge_frame(film[step], 200), name) for name, film in films.items()], column_count)
        for step in steps
    ]


def _plot_curves(families: dict[str, dict[str, Any]]) -> Figure:
    columns = min(len(families), 4)
    rows = math.ceil(len(families) / columns)
    figure = Figure((1.2 + 2.4 * max(columns, 1.6), 0.5 + 2.2 * rows), layout="constrained")
    lowest = (min(summary["curve_low"] + summary.get("hidden_curve", [])) for summary in families.values())
    y_min = max(-2, min(0, *lowest))
    for panel_number, (name, summary) in enumerate(families.items(), 1):
        axes = figure.add_subplot(rows, columns, panel_number, ylim=(y_min - 0.03, 1.03))
        color = "tab:orange" if summary["role"] == "held out" else "tab:blue"
        low, high = summary["curve_low"], summary["curve_high"]
        steps = summary.get("curve_steps", range(len(low)))
        axes.fill_between(steps, low, high, color=color, alpha=0.2, lw=0)
        axes.plot(steps, summary["curve_median"], color=color)
        if summary.get("hidden_curve"):
            axes.plot(summary["hidden_curve_steps"], summary["hidden_curve"], color="dimgray", linestyle="--", lw=1)
        axes.set_title(f"{name} ({summary['role']})", fontsize=10, parse_math=False)
        axes.grid(alpha=0.3)
    figure.supxlabel("steps after damage", fontsize=10)
    figure.supylabel("recovery", fontsize=10)
    return figure


def _plot_stability(result: dict[str, Any]) -> Figure:
    figure = Figure((7, 3), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", xlabel="steps", ylabel="error (one line per seed)")
    axes.axhline(result["empty_error"], color="grey", linestyle="--", label="empty grid")
    for errors in result["stability"]["errors"]:
        axes.plot(result["stability"]["steps"], errors, color="tab:blue", alpha=0.7)
    axes.legend()
    return figure
