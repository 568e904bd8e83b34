"""Deferral of Ctrl-C while a kernel is compiled or loaded.

LLVM calls back into Python during both, and an exception in such a callback is printed and discarded.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer the first SIGINT until the block exits. A second SIGINT is handled immediately."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous_handler):
        yield
        return
    pending = False

    def record_interrupt(*_: object) -> None:
        nonlocal pending
        pending = True
        signal.signal(signal.SIGINT, previous_handler)

    signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        if pending:
            signal.raise_signal(signal.SIGINT)
