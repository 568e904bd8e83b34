"""Backend selection for the primitives. Every fast path calls `select_backend`."""

import enum

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


class Backend(enum.Enum):
    REFERENCE = "reference"
    """The reference implementation in torch, for any device, dtype and transform."""
    NUMBA = "numba"
    """The fused kernels, for float32 on the CPU."""
    TRITON = "triton"
    """For float32 on an NVIDIA GPU. Only Growing NCA's rollout has Triton kernels; all else uses the reference."""


def select_backend(*arguments: object) -> Backend:
    """Return the fastest backend that supports all tensors among `arguments`."""
    if _transformed():
        return Backend.REFERENCE
    backends = {_get_tensor_backend(argument) for argument in arguments if isinstance(argument, Tensor)}
    return backends.pop() if len(backends) == 1 else Backend.REFERENCE


def _get_tensor_backend(tensor: Tensor) -> Backend:
    if type(tensor) not in (Tensor, nn.Parameter) or (tensor.dtype is not torch.float32 and tensor.is_floating_point()):
        return Backend.REFERENCE
    if tensor.is_cpu:
        return Backend.NUMBA
    is_nvidia = tensor.is_cuda and torch.version.hip is None
    return Backend.TRITON if is_nvidia and not torch.is_autocast_enabled("cuda") else Backend.REFERENCE


def _transformed() -> bool:
    """Return whether torch is tracing or transforming operations, which would skip those inside a kernel."""
    return (
        torch.compiler.is_compiling()  # torch.compile and torch.export
        or torch.jit.is_tracing()  # torch.jit.trace and the ONNX export that is built on it
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()  # torch.func
        or torch._C._len_torch_dispatch_stack() > 0  # make_fx, fake tensors and FLOP counters
        or forward_ad._current_level >= 0
    )


def needs_reference_backward(grad: Tensor) -> bool:
    """Return whether a kernel's backward pass must run in torch: for a second derivative or a batched `grad`."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return torch.is_grad_enabled() or select_backend(grad) is Backend.REFERENCE or is_batched(grad)


def as_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous NumPy array, copying it only if necessary."""
    if tensor.requires_grad and torch.is_grad_enabled():
        tensor = tensor.detach()
    return tensor.contiguous().numpy()
