"""Running a kernel on several threads."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numba
import numpy as np
from numba import prange
from numba.core.dispatcher import Dispatcher

from . import compiled
from .dispatchers import create_kernel

# Numba's workqueue threading layer is not thread-safe, and its OpenMP layer is not fork-safe.
_pool_lock = threading.Lock()
_pool_owner_pid = os.getpid()
# The minimum work, in multiply-adds, that amortizes waking a thread.
_WORK_PER_THREAD = 1_000_000
# The cost of starting a thread, relative to waking one.
_START_COST_IN_WAKEUPS = 4
_thread_state = threading.local()


def choose_thread_count(item_count: int, work_per_item: int) -> int:
    """Return the thread count, at least 1, for `item_count` items of about `work_per_item` multiply-adds each."""
    useful_threads = min(item_count, item_count * work_per_item // _WORK_PER_THREAD)
    if useful_threads <= 1 or os.getpid() != _pool_owner_pid or getattr(_thread_state, "in_parallel_job", False):
        return 1
    return min(useful_threads, _get_max_threads())


def run_parallel(job: Callable[[int], None], item_count: int, work_per_item: int) -> None:
    """Call `job(item)` for each item in `range(item_count)`, on a thread count chosen from `work_per_item`.

    `job` should spend most of its time in kernels, which release the GIL.
    """
    thread_count = choose_thread_count(item_count, work_per_item // _START_COST_IN_WAKEUPS)
    pending_items = iter(range(item_count))  # Shared between the threads, for load balancing.

    def run_jobs() -> None:
        _thread_state.in_parallel_job = thread_count > 1
        try:
            for item in pending_items:
                job(item)
        finally:
            _thread_state.in_parallel_job = False

    if thread_count == 1:
        run_jobs()
        return
    # The executor exists for one call, so there is no pool to survive a fork or to shut down.
    with ThreadPoolExecutor(thread_count - 1) as pool:
        futures = [pool.submit(run_jobs) for _ in range(thread_count - 1)]
        run_jobs()
    for future in futures:
        future.result()


def threaded(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function(part, parts, *args)` to `run(parts, *args)`, which calls it for each part in parallel.

    `args` must be arrays and scalars, because Numba cannot pass a nested tuple to its threads. `function` may already
    be `compiled`.
    """
    kernel = function if isinstance(function, Dispatcher) else compiled(function)
    function = kernel.py_func

    def run_parts(parts: int, args: tuple) -> None:
        for part in prange(parts):
            kernel(np.intp(part), parts, *args)

    # Numba names machine code after its function and caches it beside its file, so both are taken from `function`.
    run_parts.__code__ = run_parts.__code__.replace(co_filename=function.__code__.co_filename)
    run_parts.__module__ = function.__module__
    run_parts.__qualname__ = f"{function.__qualname__}_threads"
    parallel_kernel = create_kernel(run_parts, parallel=True, nogil=True, no_cfunc_wrapper=True)

    def run(parts: int, *args: object) -> None:
        if parts == 1:
            kernel(0, 1, *args)
            return
        with _pool_lock, _limit_threads():
            parallel_kernel(parts, args)

    return run


def _get_max_threads() -> int:
    """Return `NUMBA_NUM_THREADS`, capped by torch's thread count if torch is imported."""
    if multiprocessing.parent_process() and "NUMBA_NUM_THREADS" not in os.environ:
        return 1  # The other worker processes use the other cores.
    torch = sys.modules.get("torch")
    return min(numba.config.NUMBA_NUM_THREADS, torch.get_num_threads()) if torch else numba.config.NUMBA_NUM_THREADS


@contextmanager
def _limit_threads() -> Iterator[None]:
    """Limit Numba to the available threads, and restore its thread count and torch's on exit.

    The two can share one OpenMP runtime. It then reuses teams of one size, and each setting changes the other.
    """
    torch = sys.modules.get("torch")
    torch_threads = torch.get_num_threads() if torch else None
    max_threads = _get_max_threads()
    numba_threads = numba.get_num_threads()
    if numba_threads > max_threads:
        numba.set_num_threads(max_threads)
    try:
        yield
    finally:
        if numba_threads > max_threads:
            numba.set_num_threads(numba_threads)
        if torch and torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
