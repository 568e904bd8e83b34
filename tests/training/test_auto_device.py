"""`device="auto"` on a GPU that torch reports as available, which is mocked."""

from unittest import mock

import gymnasium as gym
import pytest
import torch

from nca_policies import GrowingRule
from nca_policies.kernels import backend
from nca_training import train
from nca_training.recipes import RECIPES
from nca_training.runs.devices import select_training_device
from nca_training.trainers import pool_setup
from nca_training.trainers.backpropagation import PoolTrainer
from tests.training.own_parts import Convolution
from tests.training.test_pool import Copy, FromNoise, compute_mean_loss

GIB = 2**30


@pytest.fixture
def gpu(monkeypatch):
    """A usable GPU with 8 GiB free. Its tensors are on the CPU."""
    gpu = mock.Mock()
    gpu.current_device.return_value = 0
    gpu.mem_get_info.return_value = 8 * GIB, 80 * GIB
    gpu.memory_reserved.return_value = gpu.memory_allocated.return_value = 0
    gpu.runs_on_triton.return_value = True
    cpu_zeros = torch.zeros

    def make_zeros(*shape, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            gpu.allocate()
            device = "cpu"
        return cpu_zeros(*shape, device=device, **kwargs)

    monkeypatch.setattr(torch, "zeros", make_zeros)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("current_device", "mem_get_info", "memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpu, name))
    return gpu


@pytest.fixture
def select_device(gpu, monkeypatch):
    monkeypatch.setattr(GrowingRule, "to", lambda self, device: self)
    monkeypatch.setattr(GrowingRule, "runs_on_triton", lambda self, rollout: gpu.runs_on_triton())
    monkeypatch.setattr(backend, "_transformed", lambda: True)  # A GPU does not have the CPU's kernels.
    task = gym.make("NCA/Regrow-v0").unwrapped.task
    return lambda batch_size=8: select_training_device(
        GrowingRule(), task, batch_size=batch_size, pool_size=64, max_steps=96
    )


def test_select_training_device_takes_usable_gpu(select_device):
    assert select_device() == torch.device("cuda:0")


def test_select_training_device_needs_more_memory_without_kernels(gpu, select_device):
    assert select_device(batch_size=16).type == "cuda"
    gpu.runs_on_triton.return_value = False
    assert select_device(batch_size=1).type == "cuda"
    with pytest.warns(RuntimeWarning, match="8,192 MiB free"):
        assert select_device(batch_size=16).type == "cpu"


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        ("regenerate3d", {}, True),
        ("maze", {"batch_size": 2}, True),
        ("texture", {"batch_size": 2}, True),
        ("grow", {"rule": "brainca"}, True),
        ("grow", {"task": Copy, "loss": "nca_training:DefaultLoss"}, True),
        ("grow", {"task": FromNoise}, False),
        ("grow", {"task": Copy, "loss": compute_mean_loss}, False),
        ("grow", {"task": Copy, "rule": Convolution}, False),
        ("grow", {"target_size": 6, "objective": "any-rotation"}, False),
    ],
)
def test_auto_device_considers_gpu_only_for_built_in_code(monkeypatch, recipe, settings, expected):
    select = mock.Mock(return_value=torch.device("cpu"))
    monkeypatch.setattr(pool_setup, "select_training_device", select)
    PoolTrainer(RECIPES[recipe].settings.changed(settings | {"pool_size": 4}))
    assert select.called == expected


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("current_device", RuntimeError("The NVIDIA driver on your system is too old")),
        ("current_device", torch.cuda.DeferredCudaCallError("CUDA call failed lazily")),
        ("allocate", torch.AcceleratorError("no kernel image is available")),
        ("allocate", torch.AcceleratorError("device is busy or unavailable")),
        ("runs_on_triton", torch.OutOfMemoryError("CUDA out of memory")),
    ],
)
def test_select_training_device_skips_failing_gpu(gpu, select_device, call, error):
    getattr(gpu, call).side_effect = error
    with pytest.warns(RuntimeWarning, match=str(error)):
        assert select_device().type == "cpu"


def test_select_training_device_skips_gpu_too_small_for_batch(select_device):
    with pytest.warns(RuntimeWarning, match="8,192 MiB free"):
        assert select_device(batch_size=1024).type == "cpu"


def test_select_training_device_counts_cached_memory_as_free(gpu, select_device):
    gpu.mem_get_info.return_value = 0, 80 * GIB
    gpu.memory_reserved.return_value = 8 * GIB
    assert select_device().type == "cuda"


def test_train_falls_back_to_cpu_on_old_gpu(gpu):
    gpu.allocate.side_effect = torch.AcceleratorError("no kernel image is available")
    with pytest.warns(RuntimeWarning, match="selects the CPU"):
        run = train("regenerate", target_size=6, rollout=(4, 6), batch_size=2, pool_size=4, updates=1, progress=False)
    assert run.done == 1
