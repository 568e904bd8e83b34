"""`compare_lesions`: a policy's return as a function of lesion size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from nca_envs.checks import MAX_SEED, check_choice, check_float, check_int
from nca_envs.interfaces import Agent
from nca_policies.brainca.wounds import MidFlightDamage
from nca_policies.lesions import kinds
from nca_policies.mid_flight import supports_damage, to_damageable_policy

from ..reports import page
from ..reports.base import BaseReport
from ..reports.tables import Table
from ..runs.progress import make_progress_bar
from ..runs.results import add_format_header
from ..runs.run_directory import PathLike, check_unused, save_result, to_path
from . import EVALUATION_SEED, LESION_FRACTIONS
from .agents import AgentSource, ResolvedAgent, resolve_agent
from .returns import play_episodes

PLOT_FILE = "lesions.png"
MID_FLIGHT = "a disc in mid-flight"


@dataclass(repr=False)
class LesionReport(BaseReport):
    """The output of `compare_lesions`. `result` is the content of result.json. A notebook displays it inline."""

    result: dict[str, Any]
    title = "Lesions"

    @property
    def table(self) -> Table:
        header = ["agent", "lesion", *(f"{fraction:.0%}" for fraction in self.result["shares"])]
        rows = [
            [curve["agent"], curve["lesion"], *(f"{np.mean(returns):.0f}" for returns in curve["returns"])]
            for curve in self.result["curves"]
        ]
        return Table("Mean return by lesioned fraction", header, rows)

    def plot(self) -> Figure:
        fractions = self.result["shares"]
        figure = Figure((8, 5), layout="constrained")
        axes = figure.add_subplot(xlabel="lesioned fraction", ylabel="mean return (band: interquartile range)")
        lines = []
        for curve in self.result["curves"]:
            lines += axes.plot(fractions, np.mean(curve["returns"], 1), marker="o")
            low, high = np.quantile(curve["returns"], [0.25, 0.75], 1)
            axes.fill_between(fractions, low, high, color=lines[-1].get_color(), alpha=0.15, lw=0)
        labels = [f"{curve['agent']}: {curve['lesion']}" for curve in self.result["curves"]]
        for text in axes.legend(lines, labels).get_texts():
            text.set_parse_math(False)
        axes.grid(alpha=0.3)
        return figure

    def save(self, out: PathLike) -> Path:
        """Write result.json and lesions.png to a new or empty directory. Return the plot's path."""
        return save_result(out, self.result, PLOT_FILE, lambda: page.encode_figure(self.plot()))

    def _render_sections(self) -> list[str]:
        return [page.render_table(self.table), page.render_chart(self.plot(), "Return against lesioned fraction")]


def compare_lesions(
    agents: Sequence[AgentSource],
    *,
    shares: Sequence[float] = LESION_FRACTIONS,
    only: Sequence[str] = (),
    lesions: int = 8,
    episodes: int = 8,
    seed: int = EVALUATION_SEED,
    out: PathLike | None = None,
    progress: bool = True,
) -> LesionReport:
    """Measure the return of tissues and MLPs under each applicable lesion type.

    Lesions last the whole episode, except "a disc in mid-flight", which is temporary as in `MidFlightDamage`.

    Args:
        agents: each is anything that `evaluate` takes.
        shares: the fractions of cells, units or edges to remove.
        only: the lesion types to measure, by their names in the table, such as "edges". By default, all.
        lesions: the number of random lesions per fraction.
        episodes: the number of episodes per lesion. Lesion i of every type and fraction uses the same seeds.
        seed: the seed of the first episode.
        out: a new or empty directory for result.json and lesions.png. Without it, nothing is written.
        progress: show a progress bar.
    """
    check_unused(to_path(out))
    if not agents or isinstance(agents, str):
        raise ValueError(f"`agents` must be a list of at least one agent, such as ['brainca-lander'], got {agents!r}")
    fractions = sorted({0.0, *(check_float("each of `shares`", fraction, 0, 1) for fraction in shares)})
    check_int("seed", seed, 0, MAX_SEED)
    check_int("episodes", episodes, 1, 10_000)
    check_int("lesions", lesions, 1, 1000)
    all_seeds = range(seed, seed + lesions * episodes)
    seeds_by_lesion = [all_seeds[start : start + episodes] for start in range(0, len(all_seeds), episodes)]
    resolved_agents = [resolve_agent(source) for source in agents]

    agent_types = [_list_lesion_types(resolved.policy) for resolved in resolved_agents]
    if requested_types := [only] if isinstance(only, str) else list(only):
        for name in requested_types:
            check_choice("each of `only`", name, dict.fromkeys(chain(*agent_types)))
        agent_types = [[name for name in names if name in requested_types] for names in agent_types]

    curves = []
    with make_progress_bar("lesions", sum(map(len, agent_types)), shown=progress) as bar:
        for resolved, lesion_types in zip(resolved_agents, agent_types, strict=True):
            intact_returns = play_episodes(resolved.policy, resolved.env_config, all_seeds)["return"]
            for name in lesion_types:
                returns = [np.reshape(intact_returns, (lesions, -1)).mean(1).tolist()]
                for fraction in fractions[1:]:
                    returns.append([_measure_return(resolved, name, fraction, seeds) for seeds in seeds_by_lesion])
                curves.append({"agent": resolved.name, "lesion": name, "returns": returns})
                bar.update()

    result = {"seed": seed, "episodes": episodes, "shares": fractions, "curves": curves}
    report = LesionReport(add_format_header("nca-lesions", result))
    if out is not None:
        report.save(out)
    return report


def _list_lesion_types(policy: Agent) -> list[str]:
    return [*kinds(policy), *([MID_FLIGHT] if supports_damage(policy) else [])]


def _measure_return(resolved: ResolvedAgent, lesion_type: str, fraction: float, seeds: range) -> float:
    policy, env_config = resolved.policy, resolved.env_config
    if lesion_type == MID_FLIGHT:
        policy = to_damageable_policy(policy)
        metrics = play_episodes(policy, env_config, seeds, wrap=lambda env: MidFlightDamage(env, fraction))
    else:
        policy = kinds(policy)[lesion_type](policy, fraction, np.random.default_rng(seeds.start))
        metrics = play_episodes(policy, env_config, seeds)
    return float(np.mean(metrics["return"]))
