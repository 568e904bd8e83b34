"""Decorators and random number helpers for the Numba kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from .dispatchers import create_dispatcher, create_kernel

_OPTIONS: dict[str, bool | str] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compiled(function: Callable[..., Any]) -> Dispatcher:
    """Make `function` a kernel: called from Python, compiled at its first call, and cached on disk.

    The kernel is recompiled when its file, the file of one of its helpers, or a constant that it uses changes.
    It releases the GIL, and follows NumPy on division by zero.
    """
    return create_kernel(function, **_OPTIONS, nogil=True)


def helper(function: Callable[..., Any]) -> Dispatcher:
    """Make `function` callable from kernels and other helpers. It cannot be called from Python."""
    return create_dispatcher(function, **_OPTIONS, no_cpython_wrapper=True)


def inlined(function: Callable[..., Any]) -> Dispatcher:
    """Make a `helper` that is always inlined, which avoids reference counting of its array arguments."""
    return create_dispatcher(function, **_OPTIONS, no_cpython_wrapper=True, forceinline=True)


@helper
def split_range(part: int, parts: int, count: int) -> tuple[int, int]:
    """Return the start and stop of chunk `part`, when `count` items are split into `parts` chunks."""
    return count * part // parts, count * (part + 1) // parts


@helper
def generate_random_bits(key: int | np.uint64, counter: int) -> np.uint64:
    """Return output `counter` of the SplitMix64 stream `key`. It is stateless, so call order does not matter."""
    bits = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def sample_bernoulli(bits: np.uint64, probability: float) -> bool:
    """Return True with `probability`, using the upper half of `bits`."""
    return bool(np.int64(bits >> np.uint64(32)) < probability * 2**32)


@helper
def sample_uniform(bits: np.uint64) -> float:
    """Return a uniform sample from [0, 1), using the lower half of `bits`."""
    return np.int64(bits & np.uint64(2**32 - 1)) / 2**32
