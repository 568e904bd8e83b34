"""`evaluate`, and the report that it returns."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nca_envs.checks import MAX_SEED, check_choice, check_int
from nca_envs.episode_env import get_time_limit
from nca_envs.frames import Frame
from nca_envs.grid.task import DamageType, Task

from ..browser.live_page import make_live_page
from ..reports import page
from ..reports import recovery as recovery_report
from ..reports import score_curve as score_curve_report
from ..reports.base import BaseReport
from ..reports.page import REPORT_FILE
from ..reports.tables import Table
from ..runs.progress import make_progress_bar
from ..runs.results import add_format_header
from ..runs.run_directory import PathLike, check_unused, save_result, to_path
from . import (
    EPISODES,
    EPISODES_PER_FAMILY,
    EVALUATION_SEED,
    FAILURE_STEPS,
    LONG_EPISODES,
    STABILITY_STEPS,
    agents,
    returns,
)
from .env_description import describe_env, make_env_table
from .long_episodes import has_long_episodes, measure_long_episodes
from .migration import migrate_result
from .probes import run_probes
from .recovery import RecoveryEvaluator
from .score_curve import ScoreRecorder

_MAX_EPISODES = 100_000
# The episode count of the score curve of an env that is scored by its damage families.
_CURVE_EPISODES = 8


@dataclass(repr=False)
class Report(BaseReport):
    """The output of `evaluate`. A notebook displays it inline.

    Attributes:
        result: all metrics, as the JSON data of result.json.
        films: the frames after damage of each family's first episode, and of the "worst" and a "typical" episode.
        episode_film: on a grid env, the frames of its first episode, at the steps of `result["score_curve"]`.
        live_page: an HTML document that runs the agent, if it is a supported rule.
        attention: for a BraiNCA policy, an image of its attention weights.
    """

    result: dict[str, Any]
    films: dict[str, list[Frame]] = field(default_factory=dict)
    live_page: str | None = None
    attention: Frame | None = None
    episode_film: list[Frame] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.result = migrate_result(self.result)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One dict per damage family or, on an env without those, per episode. `pandas.DataFrame` accepts it."""
        if "families" in self.result:
            return [
                {"family": family}
                | summary.get("metrics", {})
                | {key: value for key, value in summary.items() if not isinstance(value, list | dict)}
                for family, summary in self.result["families"].items()
            ]
        columns = self.result["per_episode"]
        return [
            {"seed": self.result["seed"] + i} | {key: values[i] for key, values in columns.items()}
            for i in range(self.result["episodes"])
        ]

    @property
    def title(self) -> str:
        return f"{self.result['agent']} on {self.result['env']}"

    @property
    def method(self) -> str:
        return f"{self.result['episodes']} episodes from seed {self.result['seed']}, with deterministic actions."

    @property
    def tables(self) -> list[Table]:
        return [*self._make_episode_tables(), *recovery_report.make_tables(self.result), make_env_table(self.result)]

    def _make_episode_tables(self) -> list[Table]:
        if "per_episode" not in self.result:
            return []
        edges_cut = self.result.get("edges_cut", {}).get("per_episode", {})
        columns = self.result["per_episode"] | {f"{key}, all edges cut": values for key, values in edges_cut.items()}
        defined = {key: [value for value in values if value is not None] for key, values in columns.items()}
        rows = [
            [key, *(f"{statistic(values):.4g}" if values else "-" for statistic in (np.mean, np.std, np.min, np.max))]
            for key, values in defined.items()
        ]
        tables = [Table("Episodes", ["", "mean", "std", "min", "max"], rows)]
        if "long_episodes" in self.result:
            tables.append(_make_long_episode_table(self.result["long_episodes"], self.result["seed"]))
        return tables

    def save(self, out: PathLike) -> Path:
        """Write result.json and a self-contained report.html to a new or empty directory. Return the page's path."""
        return save_result(out, self.result, REPORT_FILE, self._render_page)

    def _render_sections(self) -> list[str]:
        sections = [page.render_paragraph(self.method)]
        sections += map(page.render_table, self._make_episode_tables())
        recovery_sections = list(recovery_report.render_sections(self.result, self.films))
        curve_sections = list(score_curve_report.render_sections(self.result, self.episode_film))
        # The measurement that gives the score comes first.
        is_recovery = "families" in self.result
        sections += recovery_sections + curve_sections if is_recovery else curve_sections + recovery_sections
        sections.append(page.render_table(make_env_table(self.result)))
        if self.attention is not None:
            title = "Attention weights at the start of the first episode"
            sections += [page.render_heading(title), page.render_animation([self.attention], title)]
        if self.live_page is not None:
            title = "Live simulation"
            sections += [page.render_heading(title), page.render_iframe(self.live_page, title)]
        return sections

    def __repr__(self) -> str:
        key = next(key for key in ("score", "mean_return") if key in self.result)
        return f"<Report of {self.title}: {key} {self.result[key]}>"


def _make_long_episode_table(summary: dict[str, Any], first_seed: int) -> Table:
    worst = int(np.argmin(summary["scores"]))
    rows = [
        ["episodes", str(len(summary["scores"]))],
        ["terminated early", f"{summary['terminated']:.0%}"],
        ["mean score", f"{summary['score']:.4g}"],
        ["min score", f"{summary['scores'][worst]:.4g}"],
        ["seed of the min score", str(first_seed + worst)],
        ["min length", str(min(summary["lengths"]))],
    ]
    return Table(f"Episodes of {summary['steps']:,} steps", ["", "value"], rows)


def evaluate(
    agent: agents.AgentSource,
    *,
    env: agents.EnvSource | None = None,
    target: Any = None,
    rule: Any = None,
    episodes: int | None = None,
    seed: int = EVALUATION_SEED,
    families: Sequence[DamageType] | None = None,
    probes: bool = True,
    stability_steps: int = STABILITY_STEPS,
    failure_steps: int = FAILURE_STEPS,
    device: str | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    **env_kwargs: Any,
) -> Report:
    """Evaluate an agent, with deterministic actions, on the env that it was trained on or on another.

    Args:
        agent: anything with SB3's `predict`, an SB3 model, a run, a shipped name, an agent file, a run directory,
            module:object, "do-nothing" or "random".
        env: another id, a `Task`, or a Gymnasium env.
        target: another target, for a grid id.
        rule: the class, if the file holds a custom rule or policy.
        episodes: the episode count. By default, 32 per damage family, or 100 on an env without those.
        seed: episode i is reset with `seed + i`. Use a different value for tuning.
        families: the damage types to test: names of the task's families, or functions. By default, all its families.
            If empty, the env's episodes are played unchanged, and recovery is not measured.
        probes: also test other fire rates, noise, a larger grid, early, repeated and partial damage, and stability.
            For a BraiNCA policy, also play the episodes with all edges cut, as `result["edges_cut"]`. On the
            substrate and surgeon envs, also play the first 20 seeds ten times as long, as `result["long_episodes"]`.
        stability_steps: the length of the stability run.
        failure_steps: the number of steps after damage at which failure is measured. 0 disables the measurement.
        device: a torch device, such as "cuda", on which a copy of the agent acts. The env stays on the CPU.
        out: a new or empty directory for result.json and report.html. Without it, nothing is written.
        progress: show progress bars.
        **env_kwargs: overrides of the env's kwargs, such as `torus=True`.
    """
    check_unused(to_path(out))
    check_int("seed", seed, 0, MAX_SEED)
    check_int("stability_steps", stability_steps, 1, 10**7)
    check_int("failure_steps", failure_steps, 0, 10**7)
    resolved = agents.resolve_agent(agent, env=env, rule=rule, seed=seed, target=target, **env_kwargs)
    if device is not None:
        resolved = resolved.with_device(device)
    selected_families = _select_families(resolved, families)
    if episodes is None:
        episodes = EPISODES_PER_FAMILY if selected_families else EPISODES
    seeds = range(seed, seed + check_int("episodes", episodes, 1, _MAX_EPISODES))

    if selected_families:
        evaluator = RecoveryEvaluator(resolved, failure_steps)
        with make_progress_bar("episodes", len(seeds), shown=progress) as bar:
            result = evaluator.measure(seeds, selected_families, bar.update)
        if failure_steps and result["families"]:
            result["filmed"] = evaluator.record_worst_and_typical(result["families"], seeds)
        if probes and "disc" in evaluator.task.wound_families:
            result |= run_probes(evaluator, seeds, stability_steps, progress=progress)
        report = Report(result, evaluator.films)
        if evaluator.is_env_damage_known and (recorder := _make_recorder(resolved)):
            returns.play_episodes(resolved.policy, resolved.env_config, seeds[:_CURVE_EPISODES], recorder=recorder)
            _add_score_curve(report, recorder)
    else:
        report = _evaluate_episodes(resolved, seeds, probes=probes, progress=progress)
        if families is None:
            _add_env_damage(report, resolved, seeds[:EPISODES_PER_FAMILY], failure_steps)
    header = {"agent": resolved.name, "env": resolved.env_config.env_id, "episodes": len(seeds), "seed": seeds.start}
    report.result = add_format_header("nca-evaluation", header | describe_env(resolved) | report.result)
    with contextlib.suppress(ValueError):  # Most agents that are not built-in rules have no page.
        page_config = resolved.env_config.with_fallback_damage()
        report.live_page = make_live_page(resolved.policy, page_config, title=Path(resolved.name).name).html
    if out is not None:
        report.save(out)
    return report


def _evaluate_episodes(resolved: agents.ResolvedAgent, seeds: range, *, probes: bool, progress: bool) -> Report:
    """Return the report of the env's unmodified episodes, their probes and, for a BraiNCA policy, its attention."""
    env_config = resolved.env_config
    policy: Any = resolved.policy

    def measure_policy(agent: Any, label: str, recorder: ScoreRecorder | None = None) -> dict[str, Any]:
        with make_progress_bar(label, len(seeds), shown=progress) as bar:
            metrics = returns.play_episodes(agent, env_config, seeds, bar.update, recorder=recorder)
        return returns.summarize_episodes(metrics, env_config)

    recorder = _make_recorder(resolved)
    report = Report(measure_policy(policy, "episodes", recorder))
    if recorder:
        _add_score_curve(report, recorder)
    if probes and has_long_episodes(resolved):
        long_seeds = seeds[:LONG_EPISODES]
        with make_progress_bar("long episodes", len(long_seeds), shown=progress) as bar:
            report.result["long_episodes"] = measure_long_episodes(resolved, long_seeds, bar.update)
    if hasattr(policy, "cell_logits"):
        from nca_policies import lesions  # These imports need SB3, which evaluating a rule does not.

        from .tissue import render_mean_attention

        report.attention = render_mean_attention(policy, env_config, seeds.start)
        if probes:
            report.result["edges_cut"] = measure_policy(lesions.edges(policy, 1, np.random.default_rng(0)), "edges cut")
    return report


def _make_recorder(resolved: agents.ResolvedAgent) -> ScoreRecorder | None:
    """Return a recorder, if the env is a grid env with a time limit."""
    task = resolved.env_config.task
    time_limit = get_time_limit(resolved.env_config.reference_env)
    return ScoreRecorder(task, time_limit) if task is not None and time_limit else None


def _add_score_curve(report: Report, recorder: ScoreRecorder) -> None:
    report.result["score_curve"] = recorder.summarize()
    report.episode_film = recorder.frames


def _add_env_damage(report: Report, resolved: agents.ResolvedAgent, seeds: range, failure_steps: int) -> None:
    """Add the recovery metrics of each of the env's damage types, if its episodes have damage."""
    task = _get_testable_task(resolved)
    if task and task.damage and task.wound_step < (get_time_limit(resolved.env_config.reference_env) or 0):
        evaluator = RecoveryEvaluator(resolved, failure_steps)
        report.result |= evaluator.measure_own_damage(seeds)
        report.films = evaluator.films


def _get_testable_task(resolved: agents.ResolvedAgent) -> Task | None:
    """Return the env's task, if damage can be tested on it. That would bypass an env's wrappers."""
    env_config = resolved.env_config
    is_testable = resolved.env_family.protocol == "recovery" and env_config.template_env is None
    return env_config.task if is_testable else None


def _select_families(resolved: agents.ResolvedAgent, families: Sequence[DamageType] | None) -> list[DamageType]:
    task = _get_testable_task(resolved)
    available = task.wound_families if task else ()
    if families is None:
        return list(available)
    items = [families] if isinstance(families, str) or callable(families) else families
    if items and not (available or (task and all(map(callable, items)))):
        env_id = resolved.env_config.env_id
        raise ValueError(f"`families` cannot be tested on {env_id} and must be empty, got {families!r}")
    return [item if callable(item) else check_choice("each of `families`", item, available) for item in items]
