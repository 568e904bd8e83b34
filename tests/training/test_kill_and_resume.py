"""Runs that are stopped at random times resume to the result of an uninterrupted run.

Signals alternate between SIGKILL and SIGINT, and checkpoints are so frequent that some signals arrive during a write.
"""

import random
import signal
import subprocess
import sys
import time

import pytest

from nca_policies import load
from nca_training.runs.checkpoint import is_resumable
from tests.training.conftest import have_equal_weights

pytestmark = pytest.mark.slow

KILL_COUNT = 2
MAX_DELAY_SECONDS = 0.2


def start_command(line):
    command = [sys.executable, "-m", "nca_training", *line.split(), "--checkpoint-seconds", "0.05"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_exit(process):
    stderr = process.communicate()[1]
    assert "Traceback" not in stderr, stderr
    return process.returncode


def run_with_kills(command, options, directory):
    rng = random.Random(0)
    process = start_command(f"{command} {options} --out {directory}")
    for kill_index in range(KILL_COUNT):
        process.stderr.readline()  # The first line is printed when the run has started.
        time.sleep(rng.uniform(0, MAX_DELAY_SECONDS))
        process.send_signal((signal.SIGKILL, signal.SIGINT)[kill_index % 2])
        assert wait_for_exit(process) != 0
        assert is_resumable(directory)
        process = start_command(f"{command} --resume {directory}")
    assert wait_for_exit(process) == 0
    return directory


def run_uninterrupted(command, options, directory):
    assert wait_for_exit(start_command(f"{command} {options} --out {directory}")) == 0
    return directory


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("train regenerate", "--target-size 8 --updates 200"),
        ("train morph", "--target-size 8 --rollout 8 16 --updates 200"),
        ("train regenerate3d", "--target-size 6 --rollout 8 16 --updates 200"),
        ("train pattern", "--episodes 60 --accuracy 1"),
    ],
)
def test_killed_training_matches_uninterrupted(command, options, tmp_path):
    resumed = run_with_kills(command, options, tmp_path / "resumed")
    assert have_equal_weights(resumed, run_uninterrupted(command, options, tmp_path / "uninterrupted"))


def test_killed_substrate_matches_uninterrupted(tmp_path):
    options = "--preset no-budget --height 100 --generations 3000"
    resumed = run_with_kills("substrate", options, tmp_path / "resumed")
    uninterrupted = run_uninterrupted("substrate", options, tmp_path / "uninterrupted")
    for name in ("generations.csv", "genealogy.nwk", "result.json", "report.html"):
        assert (resumed / name).read_bytes() == (uninterrupted / name).read_bytes()


def test_killed_ppo_finishes_all_steps(tmp_path):
    resumed = run_with_kills("train attack-ppo", "--steps 8192", tmp_path / "resumed")
    assert load(resumed).record.training["done"] == 8192
