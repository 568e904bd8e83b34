"""Creating the Numba dispatchers of kernels and helpers.

They ignore `NUMBA_DISABLE_JIT`: the vector intrinsics have no Python form, and interpreted arithmetic would round
differently from the compiled code that defines each env id. The variable still applies to all other Numba functions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from numba import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.registry import CPUDispatcher

from .cache import KernelCache
from .interrupts import defer_interrupts


def create_dispatcher(function: Callable[..., Any], **options: bool | str) -> Dispatcher:
    """Return `numba.njit(function, **options)`, as it is without `NUMBA_DISABLE_JIT`."""
    return CPUDispatcher(function, locals={}, targetoptions={"nopython": True, "boundscheck": None, **options})


def create_kernel(function: Callable[..., Any], **options: bool | str) -> Dispatcher:
    """Return a dispatcher that is called from Python, and keeps its machine code in a `KernelCache`."""
    kernel = create_dispatcher(function, **options)
    kernel._cache = KernelCache(kernel)  # type: ignore[attr-defined]
    kernel.compile = defer_interrupts()(_enable_jit()(kernel.compile))  # type: ignore[method-assign]
    return kernel


@contextmanager
def _enable_jit() -> Iterator[None]:
    """Clear `DISABLE_JIT` during a compilation, in which Numba applies `njit` to its own NumPy implementations."""
    with global_compiler_lock:
        was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = was_disabled
