"""Dense layers inside a kernel, forward and backward, on one chunk of rows at a time.

Throughout the kernels, `dx` is the gradient of the loss with respect to `x`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nca_envs.jit import helper
from nca_envs.jit.activations import gelu
from nca_envs.jit.simd import LANES, Vector, clamp_min, load, select_if_positive, store

from .blocks import Float32Array, add_rows, compile_no_alloc, copy_padded, copy_transposed, make_scratch, matmul, unpad
from .dispatch import allocate


class Dense(NamedTuple):
    """A layer's weights as scratch matrices, and their accumulated gradients. `_t` marks a transpose.

    The weight's gradient is `dweight + dweight_t.T`: a kernel adds to the term whose rows are longer, to fill vectors.
    """

    weight: Float32Array
    weight_t: Float32Array
    bias: Float32Array
    dweight: Float32Array
    dweight_t: Float32Array
    dbias: Float32Array
    zero: Float32Array


@helper
def make_dense(weight: Float32Array, bias: Float32Array) -> Dense:
    """Return a layer from `nn.Linear`'s `weight` and a `bias` with one row, or one per group of input rows."""
    outputs, inputs = weight.shape
    return Dense(
        copy_padded(weight),
        copy_transposed(weight),
        copy_padded(bias),
        make_scratch(outputs, inputs),
        make_scratch(inputs, outputs),
        make_scratch(len(bias), outputs),
        make_scratch(1, max(inputs, outputs)),
    )


@compile_no_alloc
def write_gradients(layer: Dense, dweight: Float32Array, dbias: Float32Array) -> None:
    """Write the layer's accumulated gradients to `dweight` and `dbias`."""
    for row in range(dweight.shape[0]):
        for col in range(dweight.shape[1]):
            dweight[row, col] = layer.dweight[row, col] + layer.dweight_t[col, row]
    unpad(dbias, layer.dbias)


def allocate_partials(parts: int, *weights: Float32Array) -> list[Float32Array]:
    """Return a buffer for each of `weights`, with one partial gradient per thread."""
    return [allocate(parts, *weight.shape) for weight in weights]


def reduce_partials(sums: Sequence[Float32Array], *weights: Float32Array) -> list[Float32Array]:
    """Sum the buffers of `allocate_partials` over threads, in the shapes of `weights`."""
    return [partial.sum(0).reshape(weight.shape) for partial, weight in zip(sums, weights, strict=True)]


@compile_no_alloc
def apply_linear(layer: Dense, x: Float32Array, y: Float32Array) -> None:
    """`y = x @ weight.T + bias`."""
    matmul(y, layer.bias, x, layer.weight_t)


@compile_no_alloc
def reverse_linear(layer: Dense, x: Float32Array, dy: Float32Array, dx: Float32Array, dx_initial: Float32Array) -> None:
    """Accumulate the layer's gradients, and set `dx = dx_initial + dy @ weight`."""
    rows = dy[: len(x)]
    add_rows(layer.dbias, rows)
    matmul(layer.dweight_t, layer.dweight_t, x.T, rows)
    matmul(dx, dx_initial, rows, layer.weight)


@compile_no_alloc
def _apply_activation(x: Vector, use_gelu: bool) -> tuple[Vector, Vector]:
    if use_gelu:
        return gelu(x)
    return clamp_min(x, 0.0), select_if_positive(x, 1.0, 0.0)


@compile_no_alloc
def apply_hidden(
    layer: Dense, x: Float32Array, hidden: Float32Array, use_gelu: bool, first_row: int, group_size: int
) -> None:
    """Set `hidden` to the GELU (if `use_gelu`) or the ReLU of the layer's output.

    `x` starts at `first_row` of the full input, in which each bias row applies to `group_size` rows.
    """
    matmul(hidden, layer.zero, x, layer.weight_t)
    bias = layer.bias
    for row in range(len(x)):
        group = np.uintp(first_row + row) // np.uintp(group_size)
        for col in range(0, hidden.shape[1], LANES):
            store(hidden, row, col, _apply_activation(load(hidden, row, col) + load(bias, group, col), use_gelu)[0])


@compile_no_alloc
def reverse_two_layers(
    first: Dense, second: Dense, x: Float32Array, dy: Float32Array, dx: Float32Array, hidden: Float32Array,
    dhidden: Float32Array, use_gelu: bool, first_row: int, group_size: int,
) -> None:  # fmt: skip
    """The backward pass of `apply_hidden(first)` and then `apply_linear(second)`. It recomputes `hidden`."""
    rows = dy[: len(x)]
    matmul(hidden, first.zero, x, first.weight_t)
    matmul(dhidden, first.zero, rows, second.weight)
    bias = first.bias
    dbias = first.dbias
    for row in range(len(x)):
        group = np.uintp(first_row + row) // np.uintp(group_size)
        for col in range(0, hidden.shape[1], LANES):
            value, derivative = _apply_activation(load(hidden, row, col) + load(bias, group, col), use_gelu)
            gradient = derivative * load(dhidden, row, col)
            store(hidden, row, col, value)
            store(dhidden, row, col, gradient)
            store(dbias, group, col, load(dbias, group, col) + gradient)
    add_rows(second.dbias, rows)
    matmul(second.dweight, second.dweight, rows.T, hidden)
    matmul(first.dweight_t, first.dweight_t, x.T, dhidden)
    matmul(dx, first.zero, dhidden[: len(x)], first.weight)
