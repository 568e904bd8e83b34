"""`run_sweep`: custom objects, failed runs, resuming, stored versions and worker processes."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nca_envs import Substrate
from nca_training import SweepFailedError, evaluate, run_sweep, train
from nca_training.sweep import workers
from nca_training.sweep.plan import make_plan
from tests.training.own_parts import Patch, top_third
from tests.training.test_sweep import read_rows

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUIET = {"workers": 0, "progress": False}
WORLD = {"height": 12, "generations": 30, "founders": 0.3}
RULE = {"target": Image.new("RGB", (4, 4), "red"), "target_size": 4, "updates": 2, "rollout": (4, 6)}
SMALL = "sweep substrate --grid height=12 generations=30 founders=0.3 --workers 0"


def count_alive_cells(**settings):
    world = Substrate(12, 12, founders=0.3, **{"seed": 0} | settings)
    world.step(30)
    return world.alive.sum()


def read_strict_json_lines(directory):
    lines = Path(directory, "finished.jsonl").read_text().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_run_sweep_without_out_writes_and_prints_nothing(nca, capsys):
    sweep = run_sweep("substrate", WORLD | {"budget": (4, None), "inherit_prob": np.array([0.25, 0.5])}, **QUIET)
    expected = [count_alive_cells(budget=budget, inherit_prob=rate) for budget in (4, None) for rate in (0.25, 0.5)]
    assert [row["alive"] for row in sweep.rows] == expected
    assert len(set(expected)) == 4
    assert "phenotype entropy (GEP)" in sweep._repr_html_()
    assert not list(Path().iterdir())
    assert capsys.readouterr() == ("", "")


def test_sweep_budget_none_is_unlimited(nca):
    nca(f"{SMALL} --grid budget=none,4 --out s")
    assert [int(row["alive"]) for row in read_rows("s")] == [
        count_alive_cells(budget=None),
        count_alive_cells(budget=4),
    ]


def test_run_sweep_with_custom_objects_matches_train(nca):
    losses = [lambda states, targets, p=p: (states[:, :4] - targets).abs().pow(p).mean((1, 2, 3)) for p in (1, 2)]
    custom_settings = RULE | {"rule": Patch, "damage": top_third}
    sweep = run_sweep("regenerate", custom_settings | {"loss": losses}, seed=3, episodes=2, out="s", **QUIET)
    agent = train("regenerate", **custom_settings, loss=losses[1], seed=3, progress=False).agent
    assert agent.weight.any()
    torch.testing.assert_close(sweep.agent(1, rule=Patch).weight, agent.weight)
    expected = evaluate(agent, episodes=2, seed=500_000, families=(), progress=False).result["mean_return"]
    assert sweep.rows[1]["return"] == pytest.approx(expected, rel=1e-4)
    assert sweep.rows[0]["rule"] == "tests.training.own_parts:Patch"
    assert sweep.rows[0]["loss"] != sweep.rows[1]["loss"]

    with pytest.raises(ValueError, match="must include target again"):
        run_sweep(resume="s", **QUIET)
    assert run_sweep(grid=custom_settings | {"loss": losses}, resume="s", **QUIET).rows == sweep.rows


@pytest.mark.slow
def test_run_sweep_in_script_needs_no_main_guard(tmp_path):
    script = """
from nca_training import run_sweep
print("started")
def loss(states, targets):
    print("from the loss")
    return (states[:, :4] - targets).square().mean((1, 2, 3))
sweep = run_sweep("grow", {"loss": loss, "target_size": 6, "updates": 1}, episodes=1, progress=False)
print(sweep.rows[0]["loss"], sweep.agent(0).record.training["done"])
"""
    (tmp_path / "script.py").write_text(script)
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["started", "__main__:loss", "1"]
    assert "from the loss" in process.stderr


def test_sweep_keeps_traceback_until_run_succeeds(nca):
    Path("flaky.py").write_text(
        "import os\n"
        "def loss(states, targets):\n"
        "    if not os.path.exists('fixed'):\n"
        "        raise ValueError('not fixed yet')\n"
        "    return (states[:, :4] - targets).square().mean((1, 2, 3))\n"
    )
    grid = {"loss": "flaky:loss", "target_size": 6, "updates": 1}
    with pytest.raises(SweepFailedError, match=r'flaky\.py", line 4') as raised:
        run_sweep("grow", grid, **QUIET)
    assert raised.value.report.rows[0]["error"] == "ValueError: not fixed yet"

    with pytest.raises(SystemExit, match=r"not fixed yet. Its traceback is in s.errors.0\.txt"):
        nca("sweep grow --grid loss=flaky:loss target_size=6 updates=1 --episodes 1 --workers 0 --out s")
    assert 'flaky.py", line 4' in Path("s/errors/0.txt").read_text()
    Path("fixed").touch()
    nca("sweep --resume s --grid loss=flaky:loss --workers 0")
    assert not read_rows("s")[0]["error"]
    assert not Path("s/errors/0.txt").exists()

    for option, message in {
        "--episodes 32": r"episodes\W? must be 1 ",
        "--evaluation-seed 5": r"evaluation.seed\W? must be 500000 ",
    }.items():
        with pytest.raises(SystemExit, match=message):
            nca(f"sweep --resume s --grid loss=flaky:loss {option}")


def test_run_sweep_with_unknown_measure_keeps_rows():
    with pytest.raises(SweepFailedError, match="'entropy'") as raised:
        run_sweep("substrate", WORLD, measure="entropy", **QUIET)
    assert raised.value.report.rows[0]["alive"] == count_alive_cells(budget=4)


def test_sweep_resume_rejects_changed_arguments(nca):
    nca(f"{SMALL} --seed 2 --out s")
    for options, message in {
        "--seed 0": r"seed\W? must be 2 ",
        "--seeds 2": r"seeds\W? must be 1 ",
        "--episodes 32": "trains no agent",
        "--grid height=13": r"height in \S+ must be \[12\]",
        "--grid budget=4": r"budget in \S+ must be unset",
        "grow": "must be 'substrate' to resume this sweep, got 'grow'",
        "--out other": "must be unset or the same directory",
    }.items():
        with pytest.raises(SystemExit, match=message):
            nca(f"sweep --resume s {options}")
    nca(f"{SMALL} --seed 2 --resume s")
    assert int(read_rows("s")[0]["alive"]) == count_alive_cells(budget=4, seed=2)
    assert len(read_strict_json_lines("s")) == 1


def test_sweep_version_1_drops_nan_and_reruns_unlimited_budgets(nca):
    shutil.copytree(FIXTURES / "sweep-v1-budgets", "s")
    before = [json.loads(line) for line in Path("s/finished.jsonl").read_text().splitlines()]
    assert b"NaN" in Path("s/finished.jsonl").read_bytes()
    for runs in ([0, 1, 1], [0, 1]):  # The second resume has no runs left.
        nca("sweep --resume s --workers 0")
        assert [line["run"] for line in read_strict_json_lines("s")] == runs
    extinct, unlimited = read_rows("s")
    assert (extinct["alive"], extinct["unit_sd"]) == ("0", "")
    assert not unlimited["error"]
    assert int(unlimited["alive"]) == count_alive_cells(budget=None) != before[1]["figures"]["alive"]


def test_sweep_version_2_opens(nca):
    shutil.copytree(FIXTURES / "sweep-v2", "s")
    extinct, unlimited = run_sweep(resume="s", **QUIET).rows
    assert np.isnan(extinct["unit_sd"])
    assert unlimited["alive"] == count_alive_cells(budget=None)
    assert len(read_strict_json_lines("s")) == 2


def test_make_plan_prefers_image_next_to_file(nca):
    Path("study").mkdir()
    Path("study/sweep.toml").write_text("run = 'grow'\n[grid]\ntarget = ['both.png', 'here.png', 'gecko']")
    for name in ("study/both.png", "both.png", "here.png", "study/gecko"):
        Path(name).touch()
    assert list(make_plan("study/sweep.toml", {}).find_image_files().values()) == [
        Path("study/both.png"),
        Path("here.png"),
    ]


def test_iter_results_polls_for_keyboard_interrupt():
    """A signal delivered to another thread does not interrupt a blocking wait, and on Windows no signal does."""
    pending_future = Future()
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    timeout_timer = threading.Timer(20, pending_future.set_result, [None])
    timeout_timer.start()
    with pytest.raises(KeyboardInterrupt):
        next(workers._iter_results(lambda job: pending_future, {0: None}, 1))
    timeout_timer.cancel()
    assert not pending_future.done()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "marker_file"),
    [
        ("sweep substrate --grid height=8 budget=0 generations=1e11", "sweep.json"),
        ("substrate --height 8 --budget 0 --founders 0.5 --generations 100000000000", "checkpoint.safetensors"),
    ],
)
def test_directory_lock_rejects_second_process(nca, line, marker_file):
    with subprocess.Popen([sys.executable, "-m", "nca_training", *line.split(), "--out", "busy"]) as first:
        try:
            while first.poll() is None and not Path("busy", marker_file).exists():
                time.sleep(0.01)
            with pytest.raises(SystemExit, match="another process is using 'busy'"):
                nca(f"{line.split()[0]} --resume busy")
            with pytest.raises(SystemExit, match=r"another process is using|already holds"):
                nca(f"{line} --out busy")
            assert first.poll() is None
        finally:
            first.kill()
