"""The hardware, package versions and commit that produced a result."""

import functools
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

_PACKAGES = ("nca-gym", "gymnasium", "stable-baselines3", "torch", "numpy", "numba")


@functools.cache
def get_provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}
    return {"hardware": _get_processor_name(), "versions": versions, "commit": _get_commit()}


def _get_processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")  # On Linux, `platform` knows only the architecture.
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _get_commit() -> str | None:
    """Return this package's commit, or None unless it runs from a Git clone."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
