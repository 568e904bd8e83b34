import csv
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
from distributed import LocalCluster
from PIL import Image

from nca_envs import Substrate
from nca_policies import load
from nca_training.reports.spreadsheet import encode_csv
from nca_training.sweep.plan import make_plan

SWEEP = "sweep substrate --grid height=40 generations=400 founders=0.1,0.3 budget=0,8 --seeds 12"


def read_rows(directory):
    with Path(directory, "runs.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wait_for_runs(directory, count):
    results_file, deadline = Path(directory, "finished.jsonl"), time.time() + 120
    while not results_file.exists() or results_file.read_bytes().count(b"\n") < count:
        assert time.time() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def local_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    subprocess.run([sys.executable, "-m", "nca_training", *SWEEP.split(), "--out", directory], check=True)
    return directory


@pytest.mark.slow
def test_sweep_rows_match_single_runs(local_directory):
    sweep_rows = read_rows(local_directory)
    world = Substrate(40, 40, founders=0.3, budget=8, seed=11)
    world.step(400)
    assert len({(row["founders"], row["budget"], row["seed"]) for row in sweep_rows}) == 48
    assert (int(sweep_rows[-1]["alive"]), float(sweep_rows[-1]["gep"])) == (world.alive.sum(), world.diversity()["gep"])
    assert (local_directory / "plot.png").exists()


@pytest.mark.slow
def test_sweep_resumes_after_kill_without_repeating_runs(nca, local_directory):
    with subprocess.Popen([sys.executable, "-m", "nca_training", *SWEEP.split(), "--out", "cut"]) as process:
        wait_for_runs("cut", 4)
        process.kill()
    with Path("cut/finished.jsonl").open("a") as results_file:
        results_file.write('{"run": 47, "figu')
    assert not Path("cut/runs.csv").exists()
    nca("sweep --resume cut")
    assert read_rows("cut") == read_rows(local_directory)
    assert Path("cut/finished.jsonl").read_text().count("\n") == 48
    with pytest.raises(SystemExit, match="other settings"):
        nca(f"{SWEEP} --seed 1 --out cut")


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_workers_exit_with_stopped_parent(tmp_path, stop_signal):
    script = """
import signal, time
from nca_training.sweep import workers
signal.signal(signal.SIGINT, signal.default_int_handler)
def run_job(job):
    print("running", flush=True)
    time.sleep(600)
workers.run_job = run_job
with workers.open_worker_pool(1) as run_jobs:
    list(run_jobs({0: None, 1: None}))
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert "running\n" in process.stderr
        process.send_signal(stop_signal)
        process.communicate(timeout=60)  # The worker shares stderr, so this also waits for its exit.
    assert process.returncode == -stop_signal


@pytest.mark.slow
def test_sweep_on_dask_matches_local_after_worker_kill(nca, local_directory):
    cluster_kwargs = {
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **cluster_kwargs) as cluster:
        done_at_kill = []

        def kill_worker():
            wait_for_runs("dask", 6)
            os.kill(cluster.workers[0].pid, signal.SIGKILL)
            done_at_kill.append(Path("dask/finished.jsonl").read_bytes().count(b"\n"))

        (kill_thread := threading.Thread(target=kill_worker)).start()
        nca(f"{SWEEP} --scheduler {cluster.scheduler_address} --out dask")
        kill_thread.join()
    assert read_rows("dask") == read_rows(local_directory)
    assert done_at_kill[0] < 40


@pytest.mark.slow
def test_recipe_sweep_continues_after_failed_and_crashed_runs(nca):
    Image.new("RGB", (4, 4), "red").save("=red.png")
    Path("fatal.py").write_text("import os\nos._exit(9)")
    with pytest.raises(SystemExit, match="2 of 3 runs failed"):
        nca("sweep grow --grid target==red.png target_size=4 updates=3 rule=growing,no,fatal:Rule --episodes 2 --out s")
    succeeded, failed, crashed = read_rows("s")
    assert "'no'" in failed["error"]
    assert "EXIT(9)" in crashed["error"]
    assert not succeeded["error"]
    assert succeeded["target"] == "'=red.png"
    assert load(Path("s", succeeded["agent"])).record.training["done"] == 3
    assert (
        float(succeeded["score"])
        == nca(f"evaluate s/{succeeded['agent']} --episodes 2 --seed 500000 --no-probes --json")["env_score"]
    )
    with pytest.raises(SystemExit, match="code is imported only"):
        nca("sweep --resume s")
    assert load(Path("s", succeeded["agent"])).record.training["recipe"]["target"] == "=red.png"
    assert tempfile.gettempdir().encode() not in Path("s", succeeded["agent"]).read_bytes()


def test_make_plan_reads_presets_and_windows_encoded_file(tmp_path):
    assert [len(make_plan(name, {}).runs()) for name in ("substrate-paper", "lander-conditions")] == [1680, 12]
    text = 'run = "regenerate"\nseeds = 2\n[settings]\nrollout = [8, 12]\n[grid]\ntarget-size = [8, 1e1, "none"]\n'
    (tmp_path / "my sweep.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    plan = make_plan(tmp_path / "my sweep.toml", {"damage": ["disc edge", "disc"]})
    assert plan.grid == {"rollout": [(8, 12)], "target_size": [8, 10, None], "damage": [("disc", "edge"), ("disc",)]}
    assert len(plan.runs()) == 12


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("run = 'substrate'\n[grid]\nfounder = [0.1]", "'founder'"),
        ("run = 'substrate'\n[grid]\nbudget = [4.5]", "whole"),
        ("run = 'substrate'\n[grid]\nfounders = ['0,1']", "founders"),
        ("run = 'substrate'\n[grid]\nfounders = [0.1, 0.10]", "only once"),
        ("run = 'substrate'\n[gird]", "'gird'"),
        ("run = 'substrate'\nseeds = 1000000", "seeds"),
        ("run = 'grow'\n[settings]\nrule = 'this:s'", "code is imported only"),
        ("run = 'substrate'\n[settings]\nmutate_prob = 'none'", "cannot be none"),
        ("run = 'grow'\n[settings]\nrule_settings = {perception = 'this:s'}", "code is imported only"),
        ("run = substrate", "line 1"),
        ("", "`run` must be"),
    ],
)
def test_make_plan_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_plan(tmp_path / "sweep.toml", {})


def test_as_csv_escapes_formulas_and_keeps_numbers():
    assert (
        encode_csv([{"a": "=1+1", "b": -1.5, "c": ' @x,"y"', "d": float("nan")}]).splitlines()[1]
        == b'\'=1+1,-1.5,"\' @x,""y""",'
    )
