"""The 2-D Sobel filters on selected cells, in fewer operations than `kernels.filters` needs."""

import numpy as np
import torch
from torch import Tensor

from nca_envs.jit import compiled
from nca_envs.jit.simd import LANES, load_partial, store_partial

from .blocks import Float32Array, Int32Array
from .dispatch import allocate, check_indices, check_shapes, with_kernel

_SOBEL_X = torch.outer(torch.tensor([1.0, 2.0, 1.0]), torch.tensor([-1.0, 0.0, 1.0])) / 8
_FILTERS = torch.stack([torch.eye(9)[4], _SOBEL_X.flatten(), _SOBEL_X.T.flatten()])


@compiled
def _gather_sobel(states: Float32Array, patches: Int32Array, out: Float32Array) -> None:
    size = states.shape[1]
    for col in range(0, size, LANES):
        n = size - col
        for cell in range(len(patches)):
            diag = load_partial(states, patches[cell, 8], col, n) - load_partial(states, patches[cell, 0], col, n)
            antidiag = load_partial(states, patches[cell, 2], col, n) - load_partial(states, patches[cell, 6], col, n)
            sobel_x = load_partial(states, patches[cell, 5], col, n) - load_partial(states, patches[cell, 3], col, n)
            sobel_y = load_partial(states, patches[cell, 7], col, n) - load_partial(states, patches[cell, 1], col, n)
            store_partial(out, cell, col, n, load_partial(states, patches[cell, 4], col, n))
            store_partial(out, cell, size + col, n, (diag + antidiag + 2 * sobel_x) * 0.125)
            store_partial(out, cell, 2 * size + col, n, (diag - antidiag + 2 * sobel_y) * 0.125)


@compiled
def _scatter_sobel(dout: Float32Array, patches: Int32Array, filters: Float32Array, dstates: Float32Array) -> None:
    size = dstates.shape[1]
    for col in range(0, size, LANES):
        n = size - col
        for cell in range(len(patches)):
            center = load_partial(dout, cell, col, n)
            dx = load_partial(dout, cell, size + col, n)
            dy = load_partial(dout, cell, 2 * size + col, n)
            for k in range(9):
                grad = filters[0, k] * center + filters[1, k] * dx + filters[2, k] * dy
                store_partial(dstates, patches[cell, k], col, n, load_partial(dstates, patches[cell, k], col, n) + grad)


def _forward(states: Float32Array, patches: Int32Array) -> tuple[Float32Array]:
    check_shapes(patches=(patches, (len(patches), 9)))
    check_indices("patches", patches, 0, len(states) - 1)
    out = allocate(len(patches), 3 * states.shape[1])
    _gather_sobel(states, patches, out)
    return (out,)


def _backward(dout: Float32Array, states: Float32Array, patches: Int32Array) -> tuple[Float32Array, None]:
    dstates = np.zeros_like(states)
    _scatter_sobel(dout, patches, _FILTERS.numpy(), dstates)
    return dstates, None


@with_kernel(_forward, _backward)
def perceive(states: Tensor, patches: Tensor) -> Tensor:
    """Return (N, 3C): each cell's channels, their Sobel x-gradients, then their y-gradients.

    `patches` (N, 9) gives the rows of `states` (M, C) in each cell's 3×3 neighborhood, row by row.
    """
    # Explicit sums avoid copying a filter tensor to the device at every step.
    top_left, top, top_right, left, center, right, bottom_left, bottom, bottom_right = states[patches].unbind(1)
    sobel_x = (top_right - top_left + 2 * (right - left) + bottom_right - bottom_left) / 8
    sobel_y = (bottom_left - top_left + 2 * (bottom - top) + bottom_right - top_right) / 8
    return torch.cat([center, sobel_x, sobel_y], 1)
