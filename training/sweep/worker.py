"""The setup of a local worker process. This module has no slow imports, so that it takes effect at once."""

import os
import signal
import sys
import threading
from multiprocessing.connection import Connection


def initialize_worker(parent_pipe: Connection, import_paths: list[str]) -> None:
    """Set `sys.path` to `import_paths`, and exit when `parent_pipe` closes, as it does if the parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    sys.path[:] = import_paths  # loky replaces "" with the parent's initial directory, not its current one.
    os.dup2(2, 1)  # Keep the runs' output out of the parent's stdout.
    sys.stdout = sys.stderr
    threading.Thread(target=_wait_and_exit, args=(parent_pipe,), daemon=True).start()


def _wait_and_exit(parent_pipe: Connection) -> None:
    try:
        parent_pipe.recv()
    finally:
        os._exit(1)
