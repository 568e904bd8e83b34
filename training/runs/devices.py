"""Device selection, and copies between host and device with minimal synchronization."""

import copy
import math
import warnings

import numpy as np
import torch
from torch import Tensor

from nca_envs.grid.task import Task
from nca_policies.rules import gpu_rollout
from nca_policies.rules.base import Rule
from nca_policies.rules.growing import GrowingRule
from nca_policies.rules.rollout import Rollout

# What torch raises for a GPU that is absent, busy, full, or too old for its build.
_DEVICE_ERRORS = (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError)
# Bytes for the code and workspaces of cuBLAS and cuSOLVER, which load on first use.
_LIBRARY_MEMORY = 2**30


def resolve_device(name: str) -> torch.device:
    """Return the device `name`, or raise a ValueError. "auto" gives the CPU: a trainer selects a GPU itself."""
    try:
        return torch.zeros(1, device="cpu" if name == "auto" else name).device
    except _DEVICE_ERRORS as error:
        raise ValueError(f"`device` must be a usable torch device, got {name!r}: {_get_first_line(error)}") from error


def select_training_device(rule: Rule, task: Task, *, batch_size: int, pool_size: int, max_steps: int) -> torch.device:
    """Return the current GPU if it runs `rule` and has enough free memory, and otherwise the CPU.

    `torch.cuda.is_available()` is also True for a GPU that is busy, full or too old. Such a GPU causes a warning.
    """
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # States, targets and inputs in float32: in the pool, in its bank, and in the copies that check a captured graph.
    pool_bytes = 8 * 4 * pool_size * math.prod(task.shape[1:]) * 2 * rule.channels
    try:
        gpu = torch.device("cuda", torch.cuda.current_device())
        grid = torch.zeros(1, *task.shape, device=gpu)
        rollout_bytes = batch_size * _estimate_rollout_memory(copy.deepcopy(rule).to(gpu), task, grid, max_steps)
        # The graphs keep their own memory, beside that of the eager updates.
        required_bytes = _LIBRARY_MEMORY + pool_bytes + 2 * rollout_bytes
        free_bytes = _get_free_memory(gpu)
        if free_bytes >= required_bytes:
            return gpu
        reason = f"it has {free_bytes / 2**20:,.0f} MiB free, and training needs {required_bytes / 2**20:,.0f} MiB"
    except _DEVICE_ERRORS as error:
        reason = _get_first_line(error)
    warnings.warn(f"device='auto' selects the CPU, because the GPU is unusable: {reason}", RuntimeWarning, stacklevel=2)
    return torch.device("cpu")


def _estimate_rollout_memory(rule: Rule, task: Task, grid: Tensor, steps: int) -> int:
    """Return the approximate bytes that a rollout of the single `grid` keeps for its backward pass."""
    inputs = grid.new_zeros(1, task.input_channels, *task.shape[1:])
    if isinstance(rule, GrowingRule) and rule.runs_on_triton(Rollout(grid, inputs, 1, task.physics, None, None, None)):
        return gpu_rollout.estimate_memory(rule, math.prod(task.shape[1:]), steps)
    saved_bytes = []

    def record_size(tensor: Tensor) -> None:
        saved_bytes.append(tensor.numel() * tensor.element_size())

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda packed: packed):
        rule.rollout(grid.requires_grad_(), 1, physics=task.physics, inputs=inputs, generator=torch.Generator())
    return sum(saved_bytes) * (steps + 2)


def _get_free_memory(gpu: torch.device) -> int:
    """Return the bytes that this process can allocate, including those that torch's allocator has cached."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` without synchronizing."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_host(*tensors: Tensor) -> list[np.ndarray]:
    """Copy small `tensors` to float32 arrays, with one synchronization for all of them."""
    flat = torch.cat([tensor.detach().flatten().float() for tensor in tensors]).cpu().numpy()
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]]))
    return [part.reshape(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
