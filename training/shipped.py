"""Paths of the data that ships with the suite, in a clone or in an installed wheel.

Attributes:
    LEADERBOARDS: The directory of reference boards. Treat it as read-only: when installed, pip manages it.
    ZOO: The directory of RL Baselines3 Zoo hyperparameters, with one file per algorithm.
"""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def _find_data_directory(name: str) -> Path:
    """Return the directory `name`, which is inside this package in a wheel and next to it in a clone."""
    installed = _PACKAGE / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


LEADERBOARDS = _find_data_directory("leaderboards")
ZOO = _find_data_directory("zoo")
