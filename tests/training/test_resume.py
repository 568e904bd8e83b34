"""Interrupted runs. `test_kill_and_resume.py` does the same with real signals."""

import copy
import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from nca_policies import load
from nca_training import Callback, train
from nca_training.runs.checkpoint import CHECKPOINT_FILE, Checkpoints, read_checkpoint
from tests.training.conftest import have_equal_weights

REGENERATE = "train regenerate --target-size 6 --rollout 6 10 --pool-size 8 --updates 120"
SUBSTRATE = "substrate --preset no-budget --height 20 --founders 0.2 --generations 30"
LANDER = "train lander --steps 1280 --envs 2 --n-steps 64 --batch-size 64 --epochs 1 --region-size 4 --long-range patch"


@pytest.fixture
def run_interrupted(nca, monkeypatch):
    """Return a function that runs a command with `--out cut`, and raises `error` instead of writing one checkpoint."""

    def run_command(line, checkpoint_number, error):
        write, calls = Checkpoints.write, iter(range(1, 10**6))

        def write_or_raise(self, *arguments):
            if next(calls) == checkpoint_number:
                raise error
            write(self, *arguments)

        with monkeypatch.context() as patch, pytest.raises(SystemExit) as raised:
            patch.setattr(Checkpoints, "write", write_or_raise)
            nca(f"{line} --checkpoint-seconds 0 --out cut")
        return raised.value.code

    return run_command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "checkpoint_number"), [(REGENERATE, 65), ("train pattern --long-range --episodes 12", 7)]
)
def test_resume_backpropagation_matches_uninterrupted_run(nca, run_interrupted, line, checkpoint_number):
    nca(f"{line} --out whole")
    assert run_interrupted(line, checkpoint_number, KeyboardInterrupt()) == 130
    assert not have_equal_weights("cut", "whole")
    nca(f"train {line.split()[1]} --resume cut")
    assert have_equal_weights("cut", "whole")
    assert not Path("cut", CHECKPOINT_FILE).exists()


@pytest.mark.slow
def test_resume_substrate_after_full_disk_matches_uninterrupted_run(nca, run_interrupted):
    nca(f"{SUBSTRATE} --out whole")
    message = run_interrupted(SUBSTRATE, 17, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    assert message.endswith("No space left on device. Resume with: nca substrate --resume cut")
    nca("substrate --resume cut")
    for name in ("generations.csv", "genealogy.nwk", "result.json", "views.gif", "report.html"):
        assert Path("cut", name).read_bytes() == Path("whole", name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "checkpoint_number", "total"),
    [(LANDER, 5, 1280), (LANDER, 13, 1280), ("train grow-ppo --target-size 6 --widths 8 --steps 49152", 4, 49152)],
)
def test_resume_ppo_restores_weights_optimizer_and_step(run_interrupted, line, checkpoint_number, total):
    class RecordInitialState(Callback):
        def on_progress(self, run, status):
            if not hasattr(self, "done"):  # Before the first rollout.
                self.done = run.done
                self.state = copy.deepcopy((run.trainer.agent.state_dict(), run.trainer.agent.optimizer.state_dict()))

    run_interrupted(line, checkpoint_number, KeyboardInterrupt())
    name, recorder = line.split()[1], RecordInitialState()
    checkpoint = read_checkpoint(Path("cut"), name)
    run = train(name, resume="cut", callbacks=[recorder], progress=False)
    parts = checkpoint["parts"].get("progress", checkpoint["parts"])
    stored = (parts["policy"], parts["optimizer"]) if "policy" in parts else (parts["weights"], parts["moments"])
    assert stored[1]["state"]
    torch.testing.assert_close(recorder.state[0], stored[0], rtol=0, atol=0)
    torch.testing.assert_close(recorder.state[1]["state"], stored[1]["state"], rtol=0, atol=0)
    assert 0 < checkpoint["done"] == recorder.done < total == load("cut").record.training["done"]
    steps = [row["step"] for row in run.history]
    assert steps == list(range(steps[0], total + 1, steps[0]))


@pytest.mark.slow
def test_resume_after_sigkill_matches_uninterrupted_run(nca):
    nca(f"{REGENERATE} --out whole")
    command = [sys.executable, "-m", "nca_training", *REGENERATE.split(), "--checkpoint-seconds", "0", "--out", "cut"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not Path("cut/agent.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    nca("train regenerate --resume cut")
    assert have_equal_weights("cut", "whole")


def test_resume_with_changed_settings_raises(nca, run_interrupted):
    Image.new("RGB", (4, 4), "red").save("my.png")
    damage = "--damage tests.training.own_parts:top_third"
    run_interrupted(f"{REGENERATE} --target my.png {damage}", 2, KeyboardInterrupt())
    Image.new("RGB", (4, 4), "blue").save("my.png")
    for line, pattern in {
        "train grow --resume cut": "not of 'grow'",
        "train regenerate --resume cut": "pass --damage again",
        f"train regenerate --resume cut {damage} --updates 7": "began with --updates 120",
        f"train regenerate --resume cut {damage} --updates 10000": "began with --updates 120",
        f"train regenerate --resume cut {damage}": "image of --target has changed",
        "train regenerate --resume .": "no checkpoint",
        f"{REGENERATE} --out cut": "--resume",
    }.items():
        with pytest.raises(SystemExit, match=pattern):
            nca(line)


@pytest.mark.parametrize(
    "line", [LANDER, "train grow-ppo --target-size 6 --steps 49152", "train pattern", f"{REGENERATE} --updates 900"]
)
def test_train_divergence_keeps_last_good_agent(nca, monkeypatch, line):
    steps = iter(range(10**6))
    monkeypatch.setattr(
        "nca_policies.soap._compute_direction", lambda grad, *_: grad * (0 if next(steps) < 80 else torch.nan)
    )
    with pytest.raises(SystemExit, match=r"no longer finite.*last good agent"):
        nca(f"{line} --checkpoint-seconds 0 --out run")
    assert all(weights.isfinite().all() for weights in load("run").parameters())
