"""Tests of the GPU kernels that need no GPU. `python -m benchmarks.timings.gpu` runs the others on one."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from nca_envs import GrowingPhysics, Physics
from nca_policies import GrowingRule
from nca_policies.kernels.backend import Backend
from nca_policies.rules import gpu_rollout
from nca_policies.rules.rollout import Rollout
from tests.policies.triton_cases import CASES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only")

# The most shared memory that a program may take on sm_86 and sm_89, which have the least of all GPUs since sm_80.
SHARED_BYTES = 99 * 1024


@pytest.fixture(scope="module")
def interpreted():
    process = subprocess.run(
        [sys.executable, "-m", "tests.policies.triton_cases"],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_kernels_match_oracle(interpreted, case):
    assert interpreted[case]["by_kernels"]
    assert interpreted[case]["difference"] < 2e-5
    assert (interpreted[case]["largest_state"] == 32) == ("clamp" in case)


@pytest.mark.slow
def test_population_matches_each_rule(interpreted):
    assert interpreted["population"] < 2e-5


@pytest.mark.slow
def test_self_check_accepts_kernels_under_tf32(interpreted):
    assert interpreted["self-check"]["correct"] == [None, None]


@pytest.mark.slow
@pytest.mark.parametrize("defect", ["forward filter", "backward filter"])
def test_self_check_rejects_defective_kernels_under_tf32(interpreted, defect):
    assert "results differ" in interpreted["self-check"][defect]


def record_launches(monkeypatch, rule, physics):
    """Return each kernel of a rollout and its backward pass, with the arguments and options of its last launch."""
    from nca_policies.kernels.gpu import kernels

    recorded = {}

    class Recorder:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *arguments, **options: recorded.update({self.kernel: (arguments, options)})

    for name in ("step_forward", "step_backward", "compute_grid_gradient", "compute_weight_gradients"):
        monkeypatch.setattr(kernels, name, Recorder(getattr(kernels, name)))
    inputs = torch.zeros(2, rule.input_channels, 9, 9)
    grid = torch.zeros(2, rule.channels - rule.input_channels, 9, 9, requires_grad=True)
    gpu_rollout.run(rule, Rollout(grid, inputs, 2, physics, None, None, None)).sum().backward()
    return recorded


def compile_for(capability, kernel, arguments, options):
    """Compile `kernel` through Triton's launch path, with a mock driver that reports `capability`."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        return kernel.warmup(*arguments, grid=(1,), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "inputs", "perception", "physics"),
    [
        (80, 2, "sobel", GrowingPhysics(torus=True, state_noise=0.1)),
        (80, 0, "patch", Physics()),
        (90, 0, "sobel", GrowingPhysics()),
    ],
    ids=["sm_80, with every option", "sm_80, nine filters and no alive mask", "sm_90"],
)
def test_kernels_compile_with_launch_arguments(monkeypatch, capability, inputs, perception, physics):
    rule = GrowingRule(16, perception=perception)
    rule.input_channels = inputs
    launched = record_launches(monkeypatch, rule, physics)
    assert len(launched) == 4
    for kernel, (arguments, options) in launched.items():
        compiled = compile_for(capability, kernel, arguments, options)
        assert f"sm_{capability}" in compiled.asm["ptx"]
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        assert compiled.metadata.shared <= SHARED_BYTES


def mock_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))


def mock_missing_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)


def keep_real_kernels(monkeypatch):
    """The real kernels fail here, since there is no driver or they receive CPU memory."""


def mock_wrong_states(monkeypatch):
    monkeypatch.setattr(gpu_rollout, "run", lambda rule, rollout: rollout.run_reference(rule).flip(-1))


def mock_wrong_gradients(monkeypatch):
    def run(rule, rollout):
        final = rollout.run_reference(rule)
        return final + 0.5 * (final - final.detach())

    monkeypatch.setattr(gpu_rollout, "run", run)


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (mock_old_gpu, "this GPU is sm_75"),
        (mock_missing_triton, "Triton is not installed"),
        (keep_real_kernels, "the kernels failed with"),
        (mock_wrong_states, "results differ"),
        (mock_wrong_gradients, "results differ"),
    ],
)
def test_rollout_on_unusable_device_falls_back_and_warns_once(monkeypatch, inject_fault, message):
    rule = GrowingRule(6, hidden=8)
    torch.nn.init.normal_(rule.out.weight, std=0.1)
    grid = torch.rand(2, 6, 5, 7)
    fire = torch.rand(3, 2, 1, 5, 7) < 0.5
    expected = rule.rollout(grid, 3, fire=fire)

    monkeypatch.setattr(gpu_rollout, "select_backend", lambda *tensors: Backend.TRITON)
    monkeypatch.setattr(gpu_rollout, "_self_check_results", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    gpu_rollout._warn_once.cache_clear()
    inject_fault(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [rule.rollout(grid, 3, fire=fire) for _ in range(2)]
        GrowingRule(7).rollout(torch.rand(1, 7, 4, 4), 1)
    assert len(caught) == 1
    assert message in str(caught[0].message)
    assert caught[0].filename == __file__
    assert all(torch.equal(result, expected) for result in results)
