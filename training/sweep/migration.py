"""Migration of stored sweeps of version 1.

Version 1 wrote NaN where version 2 writes null, which `json` reads, and had no `objects`, which `Plan` defaults to [].
"""

from .jobs import RunResult
from .plan import Plan
from .values import SUBSTRATE


def migrate_results(version: int, plan: Plan, finished: dict[int, RunResult]) -> None:
    """Mark version 1 runs with `budget=None` as failed, so that they are rerun: they used the preset's budget."""
    if version == 1 and plan.run == SUBSTRATE:
        for run, settings in enumerate(plan.runs()):
            if run in finished and settings.get("budget", 0) is None:
                finished[run] = finished[run]._replace(error="it ran with the preset's budget")
