"""`apply_mlp` with separate weights for each group of consecutive rows, without gradients.

Group g consists of the rows from `row_starts[g]` to `row_starts[g + 1]`. Its result equals, bit for bit, that of the
ungrouped primitive, whose reference implementation therefore also defines this kernel.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from nca_envs.interfaces import IndexArray
from nca_envs.jit import split_range
from nca_envs.jit.threads import choose_thread_count, threaded

from .backend import as_array
from .blocks import CHUNK, Float32Array, allocate_aligned, make_scratch, round_up_to_lanes, unpad
from .dense import Dense, apply_hidden, apply_linear
from .dispatch import allocate, check_shapes


class GroupedLayer(NamedTuple):
    """One dense layer per group, as scratch matrices, so that a rollout transposes and pads its weights only once."""

    weight_t: Float32Array  # (G, inputs, padded outputs)
    bias: Float32Array  # (G, 1, padded outputs)
    output_count: int


def make_grouped_layer(weight: Tensor, bias: Tensor) -> GroupedLayer:
    """Return the layers of `weight` (G, outputs, inputs) and `bias` (G, outputs)."""
    group_count, output_count, input_count = weight.shape
    arrays = []
    for row_count, values in ((input_count, weight.detach().numpy().mT), (1, bias.detach().numpy()[:, None])):
        array = allocate_aligned(group_count * row_count, round_up_to_lanes(output_count))
        array = array.reshape(group_count, row_count, -1)
        array[:, :, :output_count] = values
        array[:, :, output_count:] = 0
        arrays.append(array)
    return GroupedLayer(arrays[0], arrays[1], output_count)


@threaded
def _apply_layers(
    part: int, parts: int, x: Float32Array, row_starts: IndexArray, w1_t: Float32Array, b1: Float32Array,
    w2_t: Float32Array, b2: Float32Array, y: Float32Array,
) -> None:  # fmt: skip
    hidden = make_scratch(CHUNK, w1_t.shape[2])
    out = make_scratch(CHUNK, w2_t.shape[2])
    zero = make_scratch(1, w1_t.shape[2])  # It also stands in for the fields that only a backward pass reads.
    first, last = split_range(part, parts, len(x))
    for group in range(len(w1_t)):
        first_layer = Dense(zero, w1_t[group], b1[group], zero, zero, zero, zero)
        second_layer = Dense(zero, w2_t[group], b2[group], zero, zero, zero, zero)
        group_stop = min(row_starts[group + 1], last)
        for start in range(max(row_starts[group], first), group_stop, CHUNK):
            stop = min(start + CHUNK, group_stop)
            apply_hidden(first_layer, x[start:stop], hidden, np.bool_(False), start, len(x))
            apply_linear(second_layer, hidden[: stop - start], out)
            unpad(y[start:stop], out)


def _check_row_starts(row_starts: IndexArray, group_count: int, row_count: int) -> None:
    check_shapes(row_starts=(row_starts, (group_count + 1,)))
    if row_starts[0] != 0 or row_starts[-1] != row_count or (row_starts[1:] < row_starts[:-1]).any():
        raise ValueError(f"`row_starts` must ascend from 0 to {row_count}, got {row_starts}")


def apply_grouped_mlp(x: Tensor, row_starts: IndexArray, first: GroupedLayer, second: GroupedLayer) -> Float32Array:
    """Map `x` (N, I) to (N, O) by each group's two layers, with a ReLU between them."""
    rows = as_array(x)
    group_count, input_count, _ = first.weight_t.shape
    _check_row_starts(row_starts, group_count, len(rows))
    expected_shape = group_count, first.output_count, second.weight_t.shape[2]
    check_shapes(x=(rows, (len(rows), input_count)), second=(second.weight_t, expected_shape))
    y = allocate(len(rows), second.output_count)
    parts = choose_thread_count(len(rows), first.output_count * (input_count + second.output_count))
    _apply_layers(parts, rows, row_starts, *first[:2], *second[:2], y)
    return y
