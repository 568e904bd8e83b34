"""`run.py`, with its subprocesses recorded instead of run."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Return a function that calls `main` of a copy of `run.py`, and returns the commands that it started."""
    for name in ("run.py", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text(f"{sys.version_info.major}.{sys.version_info.minor}")
    (tmp_path / ".venv").mkdir()
    main = runpy.run_path(str(tmp_path / "run.py"))["main"]

    def record_commands(*arguments):
        commands = []
        with monkeypatch.context() as patch:
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setattr(subprocess, "call", lambda command, **_: commands.append(command))
            patch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
            main(*arguments)
        return commands

    return record_commands


def get_installed_requirements(commands):
    return [command[-1] for command in commands if "pip" in command]


@pytest.mark.parametrize(
    ("command_names", "expected"),
    [
        (["demo", "demo"], ["."]),
        (["demo", "test", "demo"], [".", ".[dev]"]),
        (["lint", "demo", "docs", "test"], [".[dev]"]),
    ],
)
def test_run_script_installs_dev_extra_only_for_development_commands(run_script, command_names, expected):
    commands = [command for name in command_names for command in run_script(name)]
    assert get_installed_requirements(commands) == expected


def test_run_script_reinstalls_after_constraints_change(run_script, tmp_path):
    run_script("test")
    (tmp_path / "constraints.txt").write_text("numpy==2.5.0")
    assert get_installed_requirements(run_script("test")) == [".[dev]"]


@pytest.mark.parametrize(("arguments", "expected"), [((), "not slow"), (("-m", "slow"), "slow")])
def test_run_script_deselects_slow_tests_unless_marker_is_given(run_script, pytestconfig, arguments, expected):
    pytest_arguments = run_script("test", *arguments)[-1][3:]
    assert pytestconfig._parser.parse_known_args(pytest_arguments).markexpr == expected
