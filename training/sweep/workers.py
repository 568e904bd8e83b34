"""Execution of a sweep's jobs in this process, in local worker processes or on a Dask cluster."""

import contextlib
import functools
import itertools
import multiprocessing
import queue
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future

import loky
from gymnasium.vector.utils import CloudpickleWrapper

from nca_envs.checks import check_int
from nca_envs.errors import MissingDependencyError

from .jobs import Job, RunResult, describe_failure, run_job
from .worker import initialize_worker

# Takes jobs by run index, and yields each index with its result in order of completion.
JobRunner = Callable[[Mapping[int, Job]], Iterator[tuple[int, RunResult]]]
_SubmitFn = Callable[[Job], Future[RunResult]]
# On Windows, Ctrl-C does not interrupt a blocking wait.
_POLL_SECONDS = 0.2


@contextlib.contextmanager
def open_worker_pool(workers: int | None, scheduler: str | None = None) -> Iterator[JobRunner]:
    """Yield a `JobRunner` for the `workers` and `scheduler` of `run_sweep`. On exit, running jobs are terminated."""
    if scheduler is not None:
        if workers is not None:
            raise ValueError(f"`workers` counts local processes and must be unset with `scheduler`, got {workers!r}")
        try:
            from distributed import Client
        except ImportError as error:
            raise MissingDependencyError("`scheduler` requires Dask: pip install 'dask[distributed]'") from error
        with Client(scheduler, timeout=10, set_as_default=False) as client:
            executor = client.get_executor(pure=False)
            yield lambda jobs: _iter_results(lambda job: executor.submit(_wrap_job(job)), jobs, len(jobs))
        return
    worker_count = loky.cpu_count() if workers is None else check_int("workers", workers, 0, 1024)
    if worker_count == 0:
        yield lambda jobs: ((run, run_job(job)) for run, job in jobs.items())
        return
    with _open_local_pool() as submit:
        yield lambda jobs: _iter_results(submit, jobs, worker_count)


def _wrap_job(job: Job) -> Callable[[], RunResult]:
    """Return a call that is cloudpickled, since workers cannot import the functions of a script or notebook."""
    return CloudpickleWrapper(functools.partial(run_job, job))  # type: ignore[type-var]


def _iter_results(submit: _SubmitFn, jobs: Mapping[int, Job], max_running: int) -> Iterator[tuple[int, RunResult]]:
    completed: queue.SimpleQueue[Future[RunResult]] = queue.SimpleQueue()
    pending = iter(jobs.items())
    running: dict[Future[RunResult], int] = {}
    for _ in jobs:
        for run, job in itertools.islice(pending, max_running - len(running)):
            running[submitted := submit(job)] = run
            submitted.add_done_callback(completed.put)
        future = None
        while future is None:
            with contextlib.suppress(queue.Empty):
                future = completed.get(timeout=_POLL_SECONDS)
        if future.cancelled():
            raise ConnectionError("the scheduler canceled this sweep's runs")
        error = future.exception()
        yield running.pop(future), future.result() if error is None else describe_failure(error)


@contextlib.contextmanager
def _open_local_pool() -> Iterator[_SubmitFn]:
    """Yield a function that submits a job to an idle worker process, or else to a new one.

    Each process has its own executor, because a crash fails all jobs of an executor. Unlike `multiprocessing`, loky
    does not run the user's script again in each process.
    """
    idle_executors: list[loky.ProcessPoolExecutor] = []

    def submit(job: Job) -> Future[RunResult]:
        if idle_executors:
            executor = idle_executors.pop()
        else:
            executor = loky.ProcessPoolExecutor(1, initializer=initialize_worker, initargs=(reader, sys.path))
            stack.callback(executor.shutdown, kill_workers=True)
        try:
            future = executor.submit(run_job, job)
        except loky.BrokenProcessPool:  # Discard an executor whose process has crashed.
            return submit(job)
        future.add_done_callback(lambda _: idle_executors.append(executor))
        return future

    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer, contextlib.ExitStack() as stack:
        yield submit
