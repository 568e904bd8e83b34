"""The Markdown pages that are generated from entries."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from nca_envs import ENV_IDS
from nca_envs.grid.objective import FAILURE_RESIDUAL

from ..evaluation import FAILURE_STEPS, LONG_EPISODE_FACTOR, LONG_EPISODES
from .entries import Entry, count_terminated, get_fault, is_baseline
from .paths import PAGE_FILE, get_board_directory
from .protocol import METRIC_COLUMNS, PROTOCOL
from .ranking import compute_interval, compute_iqm

# This identifies the pages that `build` may overwrite, including those of earlier releases, so it must not change.
GENERATED_MARKER = "<!-- Made by `nca leaderboard build` from the JSON records. Do not edit. -->"
_MAX_LISTED_RUNS = 10

# A page's sections, in order.
_RANKED = "Ranked"
_ENV_REWARD = "Learned from the env's reward"
_COORDINATES = "With coordinates"
_COORDINATES_ENV_REWARD = "With coordinates, learned from the env's reward"
_BASELINES = "Baselines"
_NOT_RANKED = "Not ranked"
_SECTIONS = (_RANKED, _ENV_REWARD, _COORDINATES, _COORDINATES_ENV_REWARD, _BASELINES, _NOT_RANKED)

_LEARNED_FROM = {
    "gradients": "gradients",
    "shaped-reward": "a shaped reward",
    "env-reward": "the env's reward",
    "nothing": "nothing",
    None: "unknown",
}


class Row(NamedTuple):
    """An entry on a board and the file name of its record, which is None for a reference entry from the package."""

    entry: Entry
    record_name: str | None


def render_board_page(env_id: str, rows: Sequence[Row]) -> str:
    """Return the page of one board."""
    runs = [run for row in rows for run in row.entry["runs"]]
    metrics = [key for key in METRIC_COLUMNS if any(key in run for run in runs)]
    task_metrics = list(dict.fromkeys(name for run in runs for name in run.get("task_metrics", ())))
    ranked_metric = "mean final score" if env_id in ENV_IDS else "mean return"
    damage_clause = ", averaged over the eight damage families" if metrics else ""
    parts = [
        f"# {env_id}",
        f"Protocol {PROTOCOL}. Each run is scored by its {ranked_metric} on the evaluation seeds{damage_clause}. "
        "Entries are ranked by the interquartile mean (IQM) of their runs. The 95% confidence interval (CI) is a "
        "bootstrap over runs and episodes. Env steps and time are the mean cost of one training run.",
    ]
    if "failures" in metrics:
        parts.append(
            f"The failure rate is the fraction of episodes in which the error {FAILURE_STEPS} steps after damage "
            f"exceeds {FAILURE_RESIDUAL:.0%} of an empty grid's error."
        )
    if any("long_episodes" in run for run in runs):
        parts.append(
            f"Each run also plays {LONG_EPISODES} episodes that are {LONG_EPISODE_FACTOR} times as long. The long "
            "columns give their mean score, and how many terminated early because the world was lost, which is the "
            "goal of an attacker."
        )
    if task_metrics:
        parts.append("The columns after the runs are the task's own metrics, as means over the final states.")
    for section, members in _group_by_section(rows).items():
        lines = [_format_row(row, metrics, task_metrics) for row in members]
        header = [column for column in lines[0] if any(line[column] for line in lines)]
        ranks = ["" if section == _NOT_RANKED else str(rank) for rank in range(1, len(lines) + 1)]
        body = [[rank, *(line[column] for column in header)] for rank, line in zip(ranks, lines, strict=True)]
        parts += [f"## {section}", _render_table(["", *header], body)]
    return _render_page(parts)


def render_index_page(boards: Mapping[str, Sequence[Row]]) -> str:
    """Return the page that lists each board with its best entries."""
    sections = {env_id: _group_by_section(rows) for env_id, rows in boards.items()}
    header = ["env", "entries", "best entry", "IQM"]
    index_sections = [_RANKED]
    if any(_ENV_REWARD in board for board in sections.values()):
        header += ["best env-reward entry", "IQM"]
        index_sections.append(_ENV_REWARD)

    body = []
    for env_id, rows in boards.items():
        line = [f"[{env_id}]({get_board_directory(Path(), env_id).name}/{PAGE_FILE})", str(len(rows))]
        for section in index_sections:
            if section in sections[env_id]:
                leader = sections[env_id][section][0].entry
                line += [_escape_markdown(leader["name"]), _format_number(_compute_entry_iqm(leader), env_id)]
            else:
                line += ["", ""]
        body.append(line)
    introduction = "`nca leaderboard verify` replays every entry, and `nca leaderboard add` adds a new one."
    return _render_page(["# Leaderboards", introduction, _render_table(header, body)])


def _compute_entry_iqm(entry: Entry) -> float:
    return float(compute_iqm([run["score"] for run in entry["runs"]]))


def _select_section(entry: Entry) -> str:
    if get_fault(entry):
        return _NOT_RANKED
    if entry["learned_from"] == "env-reward":
        return _COORDINATES_ENV_REWARD if entry["morphogen"] else _ENV_REWARD
    return _COORDINATES if entry["morphogen"] else _RANKED


def _group_by_section(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Return the rows of each non-empty section, in descending order of IQM."""
    rows_by_section: dict[str, list[Row]] = {section: [] for section in _SECTIONS}
    for row in sorted(rows, key=lambda row: -_compute_entry_iqm(row.entry)):
        rows_by_section[_select_section(row.entry)].append(row)
    # If all trained entries used the env's reward, list the baselines after them.
    if rows_by_section[_ENV_REWARD] and all(is_baseline(row.entry) for row in rows_by_section[_RANKED]):
        rows_by_section[_BASELINES] = rows_by_section.pop(_RANKED)
    return {section: members for section, members in rows_by_section.items() if members}


def _format_row(row: Row, metrics: Sequence[str], task_metrics: Sequence[str]) -> dict[str, str]:
    """Return the text of each column for `row`. The caller omits columns that are empty in all rows."""
    entry = row.entry
    env_id = entry["env"]
    runs = entry["runs"]
    name = _escape_markdown(entry["name"])
    scores = [_format_number(run["score"], env_id) for run in runs]
    steps = _average_over_runs(entry, "env_steps")
    seconds = _average_over_runs(entry, "seconds")
    fault = get_fault(entry)
    return {
        "entry": f"[{name}]({quote(row.record_name)})" if row.record_name else f"{name} (reference)",
        "method": _escape_markdown(entry["method"]),
        "learned from": _LEARNED_FROM[entry["learned_from"]],
        "IQM": f"**{_format_number(_compute_entry_iqm(entry), env_id)}**",
        "95% CI": " to ".join(
            _format_number(end, env_id) for end in compute_interval([run["episodes"] for run in runs])
        ),
        "runs": ", ".join(scores) if len(runs) <= _MAX_LISTED_RUNS else f"{len(runs)} runs",
        **{METRIC_COLUMNS[key]: _format_metric(entry, key) for key in metrics},
        **{_escape_markdown(name): _format_task_metric(entry, name) for name in task_metrics},
        **_format_long_episodes(entry),
        "trained on": _escape_markdown(", ".join(entry["trained_on"] or ())) if metrics else "",
        "radius": _format_radius(entry),
        "env steps": f"{steps:,.0f}" if steps else "",
        "time": f"{seconds / 60:.1f} min" if seconds else "",
        "notes": _escape_markdown(f"Not local: {fault}. {entry['notes']}" if fault else entry["notes"]),
    }


def _format_metric(entry: Entry, key: str) -> str:
    mean = _average_over_runs(entry, key)
    return f"{mean:.1%}" if key == "failures" and mean is not None else _format_number(mean, entry["env"])


def _format_long_episodes(entry: Entry) -> dict[str, str]:
    results = [run["long_episodes"] for run in entry["runs"] if "long_episodes" in run]
    if len(results) < len(entry["runs"]):
        return {"long score": "", "long, terminated": ""}
    scores = np.concatenate([result["scores"] for result in results])
    return {
        "long score": _format_number(scores.mean(), entry["env"]),
        "long, terminated": f"{sum(map(count_terminated, results))} of {len(scores)}",
    }


def _format_task_metric(entry: Entry, name: str) -> str:
    values = [run["task_metrics"][name] for run in entry["runs"] if name in run.get("task_metrics", ())]
    return f"{np.mean(values):z.3f}" if len(values) == len(entry["runs"]) else ""


def _average_over_runs(entry: Entry, key: str) -> float | None:
    values = [run.get(key) for run in entry["runs"]]
    return None if None in values else float(np.array(values).mean())


def _format_radius(entry: Entry) -> str:
    if entry["locality"] is None:
        return ""
    radius = entry["locality"]["radius"]
    links = np.mean([len(run["long_range"]) for run in entry["runs"]])
    return f"{radius} + {links:.0f} links" if links else str(radius)


def _format_number(value: float | None, env_id: str) -> str:
    return "" if value is None else format(value, "z.3f" if env_id in ENV_IDS else "z.1f")


def _escape_markdown(text: str) -> str:
    """Return user-supplied `text` on one line, with Markdown and HTML syntax escaped."""
    one_line = " ".join(text.encode(errors="replace").decode().split())
    escaped = re.sub(r"[\\`*_\[\]|~$@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", one_line)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _render_table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _render_page(parts: Sequence[str]) -> str:
    return "\n\n".join([GENERATED_MARKER, *parts]) + "\n"
