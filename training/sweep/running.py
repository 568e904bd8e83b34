"""`run_sweep`, which runs a grid of settings and seeds."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from nca_envs.errors import ArgumentTypeError

from ..runs.progress import make_progress_bar
from ..runs.run_directory import PathLike, resolve_resume, to_path
from .jobs import Job
from .plan import Plan, make_plan, make_resumed_plan
from .report import SweepReport
from .results import SweepResults, open_results, read_stored_sweep
from .values import SUBSTRATE
from .workers import JobRunner, open_worker_pool

if TYPE_CHECKING:
    from ..runs.run import Callback


class SweepFailedError(ValueError):
    """A sweep finished, but some runs failed or none has the metric `measure`. `report` contains all runs."""

    report: SweepReport


def run_sweep(
    source: PathLike | None = None,
    grid: Mapping[str, object] | None = None,
    *,
    seeds: int | None = None,
    seed: int | None = None,
    episodes: int | None = None,
    evaluation_seed: int | None = None,
    measure: str | None = None,
    callbacks: Sequence["Callback"] = (),
    workers: int | None = None,
    scheduler: str | None = None,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    progress: bool = True,
) -> SweepReport:
    """Train agents, or run the substrate, for every combination of the values in `grid` and every seed.

    Example:
        ```python
        sweep = run_sweep("regenerate", {"loss": [None, my_loss], "updates": 2000}, seeds=3)
        pandas.DataFrame(sweep.rows)
        ```

    Args:
        source: a recipe's name, "substrate", a TOML file, or a preset, such as "lander-conditions".
        grid: maps settings of `train` or `Substrate` to a list of values or to one fixed value, overriding the file's.
            Custom functions, classes, instances and images are accepted as in `train`. For a tuple-valued setting,
            such as `rollout`, a tuple is one value.
        seeds: the number of consecutive seeds. By default the file's value, or 1.
        seed: the first seed. By default 0.
        episodes: the number of evaluation episodes for each trained agent. By default 32.
        evaluation_seed: the seed of the first of those episodes. By default 500,000, which leaderboards never use.
        measure: the metric to summarize and plot. By default "score", "return" or "gep".
        callbacks: `Callback` instances for each call of `train`. A worker process gets its own copies, which report
            back through `run.log_evaluation`. They are not stored, and apply only to the runs of this call.
        workers: the number of processes; by default one per core. 0 runs serially in this process, for debugging.
        scheduler: the address of a Dask scheduler to use instead of local processes.
        out: a new or empty directory, or this sweep's directory to resume it. If None, nothing is written.
        resume: the directory of a sweep whose failed and missing runs are to be run. Pass only the settings that were
            custom objects or code in `grid` again, unchanged.
        progress: show a progress bar.

    Returns:
        The report, with a row and a history for each run.

    Raises:
        ValueError: for an invalid setting, before anything is written, or if another process has locked the directory.
        SweepFailedError: after all runs have finished, if any failed. Its `report` contains all rows.
    """
    counts = {"seeds": seeds, "seed": seed, "episodes": episodes, "evaluation_seed": evaluation_seed}
    directory = to_path(out)
    if resume is not None:
        directory = resolve_resume(out, resume)
        plan = make_resumed_plan(read_stored_sweep(directory).plan, source, grid or {}, **counts)
    elif source is not None:
        plan = make_plan(source, grid or {}, **counts)
    else:
        raise ValueError("`source` must name what to sweep, such as 'substrate' or 'lander', unless `resume` is set")
    _check_callbacks(plan, callbacks)
    images = {name: path.read_bytes() for name, path in plan.find_image_files().items()}

    with open_worker_pool(workers, scheduler) as run_jobs, open_results(directory, plan, images) as results:
        execute_jobs(plan, images, results, run_jobs, progress, callbacks)
        report = SweepReport(plan, results, measure)
        if directory is not None:
            report.write(directory)
    try:
        check_succeeded(results)
        report.check_measure()
    except ValueError as cause:
        error = SweepFailedError(*cause.args)
        error.report = report
        raise error from None
    return report


def _check_callbacks(plan: Plan, callbacks: Sequence["Callback"]) -> None:
    if not callbacks:
        return
    if plan.run == SUBSTRATE:
        raise ValueError("`callbacks` must be empty for a substrate sweep; to add metrics, put measures in `grid`")
    from ..runs.run import Callback  # It imports torch, which only the workers need otherwise.

    if not isinstance(callbacks, Sequence) or not all(isinstance(callback, Callback) for callback in callbacks):
        raise ArgumentTypeError(f"`callbacks` must be a list of instances of nca_training.Callback, got {callbacks!r}")


def execute_jobs(
    plan: Plan,
    images: Mapping[str, bytes],
    results: SweepResults,
    run_jobs: JobRunner,
    progress: bool,
    callbacks: Sequence["Callback"] = (),
) -> None:
    """Run the jobs that are missing or failed in `results`. `images` has the content of each target file."""
    runs = plan.runs()
    seeds = range(plan.evaluation_seed, plan.evaluation_seed + plan.episodes)
    jobs = {}
    for run, settings in enumerate(runs):
        if run not in results.finished or results.finished[run].error:
            target = settings.get("target")
            image = images.get(target) if isinstance(target, str) else None
            jobs[run] = Job(plan.run, settings, seeds, image, callbacks, has_event_log=results.directory is not None)
    with make_progress_bar("runs", len(runs), shown=progress, done=len(runs) - len(jobs)) as bar:
        for run, result in run_jobs(jobs):
            results.add(run, result)
            bar.update()


def check_succeeded(results: SweepResults) -> None:
    """Raise a ValueError if any run failed, with the first failure's traceback or the path of its file."""
    failed = sorted(run for run, result in results.finished.items() if result.error)
    if not failed:
        return
    first_failure = results.finished[failed[0]]
    path = results.get_traceback_path(failed[0])
    traceback = f"\n\n{first_failure.traceback}" if path is None else f". Its traceback is in {path}"
    count = f"{len(failed)} of {len(results.finished)} runs failed"
    raise ValueError(f"{count}; the first, run {failed[0]}, with {first_failure.error}{traceback}")
