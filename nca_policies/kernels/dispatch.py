"""Dispatch between a fused kernel and its reference implementation in torch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .backend import Backend, as_array, needs_reference_backward, select_backend
from .blocks import Float32Array


def allocate(*shape: int) -> Float32Array:
    return np.empty(shape, np.float32)


def check_shapes(**expected: tuple[np.ndarray, tuple[int, ...]]) -> None:
    """Raise a ValueError unless each `name=(array, shape)` matches. The kernels check no bounds."""
    for name, (array, shape) in expected.items():
        if array.shape != shape:
            raise ValueError(f"`{name}` must have shape {shape}, got {array.shape}")


def check_indices(name: str, indices: np.ndarray, minimum: int, maximum: int) -> None:
    if indices.size and not minimum <= indices.min() <= indices.max() <= maximum:
        raise ValueError(f"`{name}` must be from {minimum} to {maximum}, got {indices.min()} to {indices.max()}")


def _to_kernel_args(arguments: Sequence[object]) -> list[object]:
    return [as_array(argument) if isinstance(argument, Tensor) else argument for argument in arguments]


def _compute_reference_gradients(
    reference: Callable[..., Tensor], arguments: Sequence[Any], needs_grad: Sequence[bool], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `reference`. They are differentiable, as TRPO requires."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views give separate gradients to a tensor that is passed twice.
        arguments = [arg.view_as(arg) if need else arg for arg, need in zip(arguments, needs_grad, strict=True)]
        inputs = [arg for arg, need in zip(arguments, needs_grad, strict=True) if need]
        gradients = iter(torch.autograd.grad(reference(*arguments), inputs, grad, create_graph=create_graph))
    return tuple(next(gradients) if need else None for need in needs_grad)


def with_kernel(
    forward: Callable[..., Sequence[Float32Array]], backward: Callable[..., Sequence[Float32Array | None]]
) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Decorate a reference implementation so that the Numba backend runs `forward` and `backward` on arrays instead.

    `forward(*args)` returns `(output, *saved)`. `backward(grad, *args, *saved)` returns a gradient for each tensor
    argument; tensors precede other arguments. The decorated function remains available as `.reference`.
    """

    def decorate(reference: Callable[..., Tensor]) -> Callable[..., Tensor]:
        class Kernel(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: Any) -> Tensor:
                tensors = [arg for arg in args if isinstance(arg, Tensor)]
                ctx.save_for_backward(*tensors)
                ctx.options = args[len(tensors) :]
                out, *ctx.saved_arrays = forward(*_to_kernel_args(args))
                return torch.from_numpy(out)

            @staticmethod
            def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
                args = (*ctx.saved_tensors, *ctx.options)
                if needs_reference_backward(grad):
                    return _compute_reference_gradients(reference, args, ctx.needs_input_grad, grad)
                arrays = backward(as_array(grad), *_to_kernel_args(args), *ctx.saved_arrays)
                grads = [None if array is None else torch.from_numpy(array) for array in arrays]
                return *grads, *[None] * len(ctx.options)

        @functools.wraps(reference)
        def primitive(*args: Any) -> Tensor:
            if select_backend(*args) is not Backend.NUMBA:
                return reference(*args)
            if torch.is_grad_enabled():
                return Kernel.apply(*args)
            return torch.from_numpy(forward(*_to_kernel_args(args))[0])

        primitive.reference = reference  # type: ignore[attr-defined]
        return primitive

    return decorate
