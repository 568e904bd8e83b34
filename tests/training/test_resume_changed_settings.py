"""Resuming a run or a sweep rejects a changed object, and accepts an equal one that was constructed again."""

import argparse
import functools
import importlib
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import nca_envs
from nca_policies import GrowingRule, load
from nca_training import Callback, SweepFailedError, run_sweep, train
from nca_training.runs.hashing import find_changed_path, hash_setting

TARGETS = Path(nca_envs.__file__).parent / "morphogenesis" / "targets"
SMALL = {"target_size": 8, "updates": 2, "rollout": (2, 3), "pool_size": 4}
SWEEP_OPTIONS = {"episodes": 1, "workers": 0, "progress": False}


class Interrupt(Callback):
    def on_progress(self, run, status):
        raise KeyboardInterrupt


def compute_loss(states, targets, scale=1.0):
    return scale * (states[:, :4] - targets).square().mean((1, 2, 3))


def make_closure(scale):
    return lambda states, targets: compute_loss(states, targets, scale)


class ScaledLoss:
    def __init__(self, scale):
        self.scale = scale
        self.call_count = 0
        self.logger = logging.getLogger(__name__)

    def __call__(self, states, targets):
        self.call_count += 1
        return compute_loss(states, targets, self.scale)


def define_loss(source):
    """Return the `loss` that `source` defines, as a notebook cell would."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["loss"]


def make_linear(value):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, value)
    return layer


def interrupt_run(recipe="grow", **settings):
    with pytest.raises(KeyboardInterrupt):
        train(recipe, out="run", callbacks=[Interrupt()], progress=False, **SMALL | settings)


def copy_goal_images():
    return tuple(
        shutil.copy(TARGETS / f"{name}.png", f"{name}-copy.png") for name in ("gecko", "starfish", "clownfish")
    )


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


VALUE_FACTORIES = {
    "partial keyword": lambda x: functools.partial(compute_loss, scale=x),
    "partial argument": lambda x: functools.partial(compute_loss, np.full(5000, x)),
    "partial function": lambda x: functools.partial(compute_loss, scale=[np.sin, np.cos][x - 1]),
    "closure": make_closure,
    "decorated closure": lambda x: torch.enable_grad()(make_closure(x)),
    "default": lambda x: lambda states, targets, scale=x: scale,
    "attribute": ScaledLoss,
    "bound method": lambda x: ScaledLoss(x).__call__,
    "array": lambda x: np.eye(100) * x,
    "tensor": lambda x: torch.full((3,), x, dtype=torch.bfloat16),
    "image": lambda x: Image.new("RGB", (4, 4), (x, 0, 0)),
    "module weights": make_linear,
    "nested container": lambda x: ("disc", {"sizes": {x}}),
    "code": lambda x: define_loss(f"loss = lambda a, b: a ** {x}"),
    "global": lambda x: define_loss(f"SCALE = {x}\ndef helper(): return SCALE\ndef loss(): return helper()"),
    "configuration field": lambda x: define_loss(f"config = dict(scale={x})\ndef loss(): return config['scale']"),
    "class attribute": lambda x: define_loss(f"class loss:\n    scale = {x}"),
    "method": lambda x: define_loss(f"class loss:\n    def __call__(self): return {x}"),
}


@pytest.mark.parametrize("make_value", VALUE_FACTORIES.values(), ids=VALUE_FACTORIES)
def test_hash_setting_follows_content_and_not_identity(make_value):
    expected = hash_setting("loss", make_value(1))
    assert hash_setting("loss", make_value(1)) == expected
    assert find_changed_path(expected, hash_setting("loss", make_value(2))) is not None


def test_hash_setting_ignores_comments_and_docstrings():
    edited = define_loss('\n\ndef loss(a):\n    """Docstring."""\n    # Comment.\n    return a + 1')
    assert hash_setting("loss", edited) == hash_setting("loss", define_loss("def loss(a): return a + 1"))


def test_hash_setting_ignores_unused_command_line_arguments():
    def make_loss(args):
        return lambda: args.scale

    first, second = (make_loss(argparse.Namespace(scale=1, resume=resume)) for resume in (None, "run"))
    assert hash_setting("loss", first) == hash_setting("loss", second)


def test_hash_setting_is_equal_in_another_process():
    source = (
        "import dataclasses\n@dataclasses.dataclass\nclass Loss:\n    names: object\n"
        "    def __call__(self, x): return x in {'a', 'b', 'c'}\nloss = Loss({'d', 'e', 'f'})"
    )
    Path("hashed_module.py").write_text(source)
    importlib.invalidate_caches()
    script = "from nca_training.runs.hashing import hash_setting; print(hash_setting('loss', 'hashed_module:loss'))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.strip() == str(hash_setting("loss", "hashed_module:loss"))


@pytest.mark.parametrize(
    ("name", "make_value", "expected_path"),
    [
        ("loss", VALUE_FACTORIES["partial keyword"], r"loss.keywords\['scale'\]"),
        ("loss", make_closure, "loss.scale"),
        ("start", lambda x: np.full((16, 16, 16), 1 / x, np.float32), "start"),
    ],
)
def test_resume_refuses_a_changed_object_and_keeps_the_checkpoint(name, make_value, expected_path):
    interrupt_run(grid_size=16, **{name: make_value(1)})
    with pytest.raises(ValueError, match=f"^{expected_path} has changed"):
        train("grow", resume="run", progress=False, **{name: make_value(2)})
    assert train("grow", resume="run", progress=False, **{name: make_value(1)}).done == 2


@pytest.mark.parametrize("index", range(3))
def test_resume_refuses_a_changed_goal_image(index):
    paths = copy_goal_images()
    interrupt_run("morph", target=paths, target_size=16)
    shutil.copy(TARGETS / "jellyfish.png", paths[index])
    with pytest.raises(ValueError, match="has changed since this run began"):
        train("morph", resume="run", progress=False)


def test_resume_accepts_state_that_training_changed():
    loss = ScaledLoss(1)
    interrupt_run(loss=loss)
    assert train("grow", resume="run", loss=loss, progress=False).done == 2


def test_resume_accepts_new_random_weights_but_not_another_architecture():
    interrupt_run(rule=GrowingRule(hidden=8))
    with pytest.raises(ValueError, match=r"^rule.* has changed"):
        train("grow", resume="run", rule=GrowingRule(hidden=8, perception="patch"), progress=False)
    assert train("grow", resume="run", rule=GrowingRule(hidden=8), progress=False).done == 2


def test_resume_refuses_another_parent():
    interrupt_run(rule=load("grow-bptt"), target_size=24)
    with pytest.raises(ValueError, match=r"^rule.* has changed"):
        train("grow", resume="run", rule=load("persist-bptt"), progress=False)


@pytest.mark.parametrize("argument", ["resume", "out"])
def test_sweep_refuses_a_changed_object(argument):
    loss = ScaledLoss(1)
    rows = run_sweep("grow", SMALL | {"loss": loss}, out="sweep", **SWEEP_OPTIONS).rows
    with pytest.raises(ValueError, match=r"^loss\.scale has changed"):
        run_sweep("grow", SMALL | {"loss": ScaledLoss(2)}, **{argument: "sweep"}, **SWEEP_OPTIONS)
    for equal_loss in (loss, ScaledLoss(1)):
        assert run_sweep("grow", SMALL | {"loss": equal_loss}, **{argument: "sweep"}, **SWEEP_OPTIONS).rows == rows


def test_sweep_refuses_a_changed_goal_image():
    paths = copy_goal_images()
    run_sweep("morph", SMALL | {"target": paths, "target_size": 16}, out="sweep", **SWEEP_OPTIONS)
    shutil.copy(TARGETS / "jellyfish.png", paths[0])
    with pytest.raises(ValueError, match=r"gecko-copy\.png' has changed"):
        run_sweep(resume="sweep", workers=0, progress=False)


def test_sweep_accepts_a_changed_value_whose_runs_all_failed():
    with pytest.raises(SweepFailedError):
        run_sweep("grow", SMALL | {"loss": [make_closure(1), make_closure(None)]}, out="sweep", **SWEEP_OPTIONS)
    report = run_sweep(grid={"loss": [make_closure(1), make_closure(2)]}, resume="sweep", **SWEEP_OPTIONS)
    assert not any(row["error"] for row in report.rows)
