"""The progress bar that long jobs show on standard error, unless `progress=False`."""

import sys

from tqdm import tqdm

# Seconds between redraws. A log file keeps every redraw, so its interval is longer.
_INTERACTIVE_INTERVAL = 0.5
_LOG_FILE_INTERVAL = 10.0


def make_progress_bar(label: str, total: int, *, shown: bool, done: int = 0) -> tqdm:
    """Return a bar that starts at `done` of `total`, and is disabled unless `shown`."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = _INTERACTIVE_INTERVAL if is_interactive else _LOG_FILE_INTERVAL
    return tqdm(desc=label, total=total, initial=done, disable=not shown, mininterval=interval, dynamic_ncols=True)
