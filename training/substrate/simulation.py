"""`run_substrate`: one run of the substrate."""

import contextlib
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nca_envs import Substrate
from nca_envs.checks import check_float, check_int
from nca_envs.substrate import measurements
from nca_envs.substrate.clades import Band, Census, compute_muller_bands
from nca_envs.substrate.genealogy import Genealogy
from nca_envs.substrate.selection import CustomRule, MutationOperator, check_custom_rule

from .. import user_code
from ..recipes.base import Kwargs
from ..runs.checkpoint import Checkpoints, check_interval, is_resumable, read_checkpoint
from ..runs.progress import make_progress_bar
from ..runs.results import add_format_header, replace_nan_with_none
from ..runs.run_directory import PathLike, check_unused, create_run_directory, lock_directory, resolve_resume, to_path
from .evolution import Evolution
from .recorder import CHECKPOINT_KIND, open_recorder
from .report import WORLD_FILE, SubstrateReport
from .row import Measures, Row, measure_world, resolve_measures
from .settings import (
    DEFAULT_GENERATIONS,
    MAX_GENERATIONS,
    WORLD_SETTINGS,
    check_settings,
    get_world_kwargs,
    reject_options,
)

_DEFAULT_DAMAGE_RADIUS = 0.15
_CLADE_COUNTS = (40, 100, 250)
_MAX_RECOVERY_GENERATIONS = 1000


def run_substrate(
    *,
    generations: int | None = None,
    genealogy: bool | None = None,
    wound: float | None = None,
    compare: Substrate | PathLike | None = None,
    survival: CustomRule | str | None = None,
    inheritance: CustomRule | str | None = None,
    mutation: MutationOperator | str | None = None,
    measures: Kwargs = (),
    out: PathLike | None = None,
    resume: Substrate | PathLike | None = None,
    progress: bool = True,
    on_generation: Callable[[Substrate, Row], None] | None = None,
    checkpoint_seconds: float = 10,
    **settings: Any,
) -> SubstrateReport:
    """Run the self-replicating substrate, and measure it.

    Example:
        ```python
        report = run_substrate(preset="no-budget", height=64, generations=200)
        report.result["final"]["gep"]
        ```

    Args:
        generations: the number of generations, by default 1,000. The run stops early on extinction.
        genealogy: record every birth, for the Newick file, the Muller plot and the coloring scores. The default is
            True for a new world, and unchanged for a resumed one.
        wound: the radius of the damage to a copy of the final world, as a fraction of the shorter side. By default
            0.15; 0 for none.
        compare: a world, its file or its run directory, to compare the final world with.
        survival, inheritance, mutation: custom rules as in `Substrate`, or their module:name. They are not stored, so
            pass them again to resume.
        measures: further metrics, as a dict from each name to a `DiversityMeasure` or a function `(world) -> float`.
            Pass them again to resume an interrupted run.
        out: a new or empty directory for the report, world, logs and checkpoints. With None, nothing is written.
        resume: the directory of an interrupted run, to finish in place. Or a world, its file or the directory of its
            finished run, a copy of which runs for `generations` more.
        progress: show a progress bar.
        on_generation: called with the world and its metrics, at the start and after each generation.
        checkpoint_seconds: the interval between checkpoints.
        **settings: a `preset`, by default "budget-4", and kwargs of `Substrate` that override it. By default `height`
            is 200, `width` equals `height` and `seed` is 0. `budget=None` removes the age limit.

    Returns:
        The report, with the final `world`, the `result` and the `history`.

    Raises:
        ValueError: if a setting is invalid or would have no effect, or if another process has locked the directory.
    """
    check_settings(settings)
    check_interval(checkpoint_seconds)
    if resume is not None:
        reject_options(settings, WORLD_SETTINGS, "a resumed world keeps its settings")
    rules = {"survival": survival, "inheritance": inheritance, "mutation": mutation}
    rules = {name: check_custom_rule(name, user_code.resolve(rule)) for name, rule in rules.items()}
    measure_functions = resolve_measures(measures)
    directory = to_path(out)
    resume_path = None if isinstance(resume, Substrate) else to_path(resume)

    with contextlib.ExitStack() as stack:
        if resume_path is not None and is_resumable(resume_path):
            directory = stack.enter_context(lock_directory(resolve_resume(out, resume_path)))
            evolution = Evolution.from_checkpoint(read_checkpoint(directory, CHECKPOINT_KIND))
            _check_unchanged(evolution, generations=generations, genealogy=genealogy, wound=wound, compare=compare)
            for name, rule in rules.items():
                if rule is not None and name not in evolution.world.own_rules:
                    raise ValueError(f"this run began without a custom {name} rule, so `{name}` must be None")
            if measure_functions.keys() != set(evolution.measure_names):
                raise ValueError(
                    f"this run began with the `measures` {evolution.measure_names} and must resume with them, "
                    f"got {list(measure_functions)}"
                )
            _set_rules(evolution.world, rules)
        else:
            check_unused(directory)
            generations = DEFAULT_GENERATIONS if generations is None else generations
            evolution = Evolution(
                generations=check_int("generations", generations, 1, MAX_GENERATIONS),
                wound=check_float("wound", _DEFAULT_DAMAGE_RADIUS if wound is None else wound, 0, 0.5),
                other=None if compare is None else _load_world_copy(compare).document(),
                world=_make_initial_world(resume, genealogy, settings),
                measure_names=list(measure_functions),
            )
            _set_rules(evolution.world, rules)
            measure_world(evolution.world, measure_functions)  # Raises for an invalid measure before any write.
            if directory is not None:
                stack.enter_context(create_run_directory(directory))

        if directory is None:
            _run_generations(evolution, measure_functions, None, on_generation, progress)
            return _build_report(evolution)
        checkpoints = Checkpoints(directory, checkpoint_seconds)
        with open_recorder(evolution, directory, checkpoints) as record:
            _run_generations(evolution, measure_functions, record, on_generation, progress)
        report = _build_report(evolution)
        report.write(directory)
        checkpoints.finish()
        return report


def _check_unchanged(evolution: Evolution, **overrides: object) -> None:
    if overrides.pop("compare") is not None:
        raise ValueError("`compare` cannot be given here: an interrupted run keeps its settings")
    stored = {
        "generations": evolution.generations,
        "genealogy": evolution.world.genealogy is not None,
        "wound": evolution.wound,
    }
    for name, value in overrides.items():
        if value is not None and value != stored[name]:
            raise ValueError(f"this run began with `{name}` {stored[name]!r} and must resume with it, got {value!r}")


def _set_rules(world: Substrate, rules: dict[str, Any]) -> None:
    for name, rule in rules.items():
        if rule is not None:
            setattr(world, name, rule)
    world.step(0)  # Raises for a missing custom rule before anything is written.


def _make_initial_world(
    resume: Substrate | PathLike | None, genealogy: bool | None, settings: dict[str, Any]
) -> Substrate:
    if resume is None:
        return Substrate(**get_world_kwargs(settings), genealogy=True if genealogy is None else genealogy)
    world = _load_world_copy(resume)
    if genealogy and world.genealogy is None:
        raise ValueError("`genealogy` cannot be enabled: the resumed world's earlier births were not recorded")
    if genealogy is not None and not genealogy:
        world.genealogy = None
    return world


def _load_world_copy(source: Substrate | PathLike) -> Substrate:
    if isinstance(source, Substrate):
        return copy.deepcopy(source)
    path = Path(source).expanduser()
    return Substrate.load(path / WORLD_FILE if path.is_dir() else path)


def _run_generations(
    evolution: Evolution,
    measures: Measures,
    record: Callable[[Row], None] | None,
    on_generation: Callable[[Substrate, Row], None] | None,
    progress: bool,
) -> None:
    completed = max(evolution.logged - 1, 0)
    with make_progress_bar("substrate", evolution.generations, shown=progress, done=completed) as bar:
        while not evolution.over:
            row = evolution.advance(measures)
            if record is not None:
                record(row)
            if on_generation is not None:
                on_generation(evolution.world, dict(row))
            bar.set_postfix_str(f"{row['alive']:,} alive", refresh=False)
            bar.update(evolution.logged - 1 - bar.n)


def _choose_bands(tree: Genealogy, censuses: list[Census]) -> list[Band]:
    """Return Muller bands, increasing the clade count until the clades shown cover most of the living cells."""
    for clades in _CLADE_COUNTS:
        bands = compute_muller_bands(tree, censuses, clades)
        _, unresolved_half = bands[0]
        if 2 * unresolved_half.mean() < 0.5:
            break
    return bands


def _build_report(evolution: Evolution) -> SubstrateReport:
    """Run the measurements that apply only to the final world, and return the report."""
    world = evolution.world
    result: dict[str, Any] = {
        "shape": world.shape,
        "settings": {"founders": None, **world.settings},  # `founders` is unknown for some worlds.
        "final": replace_nan_with_none(evolution.rows[-1]),
    }
    if world.own_rules:
        result["own_rules"] = world.own_rules
    if evolution.measure_names:
        result["measures"] = evolution.measure_names
    bands = []
    if world.genealogy:
        bands = _choose_bands(world.genealogy, evolution.censuses)
        world.genealogy.prune()
        result["colours"] = measurements.score_colours(world)
    if evolution.wound and result["final"]["alive"]:
        height, width = world.shape
        radius = evolution.wound * min(height, width)
        generations = min(evolution.generations, _MAX_RECOVERY_GENERATIONS)
        result["wound"] = measurements.wound_recovery(world, height // 2, width // 2, radius, generations)
    if evolution.other:
        result["comparison"] = measurements.compare(world, Substrate.from_document(evolution.other))
    result = add_format_header("nca-substrate-run", result)
    return SubstrateReport(world, result, evolution.rows, bands, evolution.sights, evolution.histograms)
