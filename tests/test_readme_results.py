"""The README's results table matches the leaderboards' records."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import nca_envs  # noqa: F401

ROOT = Path(__file__).parents[1]
RESULTS_SECTION = (ROOT / "README.md").read_text("utf-8").split("## Results")[1].split("\n## ")[0]
ROWS = [line.strip("| ").split(" | ") for line in RESULTS_SECTION.splitlines() if line.startswith("|")][2:]


def test_readme_table_has_one_to_eight_rows():
    assert 1 <= len(ROWS) <= 8


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[1].split("`")[1])
def test_readme_row_matches_record(row):
    _, link, seed_count, score, failure_rate = row
    entry = json.loads((ROOT / re.search(r"\((.*)\)", link)[1]).read_bytes())
    runs = entry["runs"]
    threshold = gym.spec(entry["env"]).reward_threshold
    failures = [run["failures"] if threshold is None else np.mean(np.less(run["episodes"], threshold)) for run in runs]
    decimal_count = len(score.partition(".")[2])
    assert int(seed_count) == len(runs)
    assert score == f"{np.mean([run['score'] for run in runs]):.{decimal_count}f}"
    assert failure_rate == f"{np.mean(failures):.1%}"
