"""The BraiNCA cell's update: a message MLP, a GRU, a refinement MLP and a projection.

The kernel runs each chunk of cells through all four while it is in the cache. It saves only the GRU's gates; the
backward pass recomputes the other activations.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nca_envs.jit import split_range
from nca_envs.jit.activations import sigmoid, tanh
from nca_envs.jit.simd import LANES, Vector, load, load_partial, store, store_partial
from nca_envs.jit.threads import choose_thread_count, threaded

from .blocks import (
    CHUNK,
    Float32Array,
    add_rows,
    allocate_aligned,
    as_rows,
    clear,
    compile_no_alloc,
    copy_columns,
    is_zero,
    make_scratch,
    prefetch_rows,
    round_up_to_lanes,
    unpad,
)
from .dense import (
    allocate_partials,
    apply_hidden,
    apply_linear,
    make_dense,
    reduce_partials,
    reverse_linear,
    reverse_two_layers,
    write_gradients,
)
from .dispatch import allocate, check_shapes, with_kernel

# Each GRU layer outputs three blocks of C values, in `nn.GRUCell`'s order. The saved gates have a fourth block, the
# hidden-to-hidden term of the new state, and each of their blocks is padded to a multiple of LANES.
_RESET, _KEEP, _NEW, _NEW_HH = range(4)
_GATES = 4


@compile_no_alloc
def _load_block(blocks: Float32Array, row: int, block: int, col: int, size: int) -> Vector:
    return load_partial(blocks, row, block * size + col, size - col)


@compile_no_alloc
def _store_block(blocks: Float32Array, row: int, block: int, col: int, size: int, value: Vector) -> None:
    store_partial(blocks, row, block * size + col, size - col, value)


@compile_no_alloc
def _load_gate(gates: Float32Array, row: int, block: int, col: int) -> Vector:
    return load(gates, row, _GATES * col + block * LANES)


@compile_no_alloc
def _store_gate(gates: Float32Array, row: int, block: int, col: int, value: Vector) -> None:
    store(gates, row, _GATES * col + block * LANES, value)


@compile_no_alloc
def _compute_gates(gates: Float32Array, gates_ih: Float32Array, gates_hh: Float32Array, size: int) -> None:
    """Fill `gates` from the GRU's input-to-hidden output `gates_ih` and its hidden-to-hidden output `gates_hh`."""
    for col in range(0, 2 * size, LANES):
        for row in range(len(gates)):
            store_partial(
                gates_ih, row, col, 2 * size - col, sigmoid(load(gates_ih, row, col) + load(gates_hh, row, col))
            )
    for col in range(0, size, LANES):
        for row in range(len(gates)):
            reset = _load_block(gates_ih, row, _RESET, col, size)
            new_hh = _load_block(gates_hh, row, _NEW, col, size)
            _store_gate(gates, row, _RESET, col, reset)
            _store_gate(gates, row, _KEEP, col, _load_block(gates_ih, row, _KEEP, col, size))
            _store_gate(gates, row, _NEW, col, tanh(_load_block(gates_ih, row, _NEW, col, size) + reset * new_hh))
            _store_gate(gates, row, _NEW_HH, col, new_hh)


@compile_no_alloc
def _compute_gru_output(gru_out: Float32Array, gates: Float32Array, state: Float32Array, size: int) -> None:
    for col in range(0, size, LANES):
        for row in range(len(gates)):
            new = _load_gate(gates, row, _NEW, col)
            store(gru_out, row, col, new + _load_gate(gates, row, _KEEP, col) * (load(state, row, col) - new))


@compile_no_alloc
def _reverse_gates(
    dgru_out: Float32Array, gates: Float32Array, state: Float32Array, size: int, dgates_ih: Float32Array,
    dgates_hh: Float32Array, dstate: Float32Array,
) -> None:  # fmt: skip
    """The backward pass of `_compute_gates` and `_compute_gru_output`. `dstate` excludes the hidden-to-hidden term."""
    for col in range(0, size, LANES):
        for row in range(len(gates)):
            reset = _load_gate(gates, row, _RESET, col)
            keep = _load_gate(gates, row, _KEEP, col)
            new = _load_gate(gates, row, _NEW, col)
            gradient = load(dgru_out, row, col)
            dnew = gradient * (1 - keep) * (1 - new * new)
            dkeep = gradient * (load(state, row, col) - new) * keep * (1 - keep)
            dreset = dnew * _load_gate(gates, row, _NEW_HH, col) * reset * (1 - reset)
            _store_block(dgates_ih, row, _RESET, col, size, dreset)
            _store_block(dgates_ih, row, _KEEP, col, size, dkeep)
            _store_block(dgates_ih, row, _NEW, col, size, dnew)
            _store_block(dgates_hh, row, _RESET, col, size, dreset)
            _store_block(dgates_hh, row, _KEEP, col, size, dkeep)
            _store_block(dgates_hh, row, _NEW, col, size, dnew * reset)
            store(dstate, row, col, gradient * keep)


@compile_no_alloc
def _add(out: Float32Array, other: Float32Array) -> None:
    for row in range(len(out)):
        for col in range(0, out.shape[1], LANES):
            store(out, row, col, load(out, row, col) + load(other, row, col))


@compile_no_alloc
def _gather_inputs(
    inputs: Float32Array, state: Float32Array, x: Float32Array, messages: Float32Array, state_size: int
) -> None:
    """Set `inputs` to [x; messages], and `state` to the first `state_size` columns of `x`: C, or 0 for zero states."""
    copy_columns(inputs, 0, x, 0, x.shape[1])
    copy_columns(inputs, x.shape[1], messages, 0, messages.shape[1])
    copy_columns(state, 0, x, 0, state_size)


@threaded
def _forward_rows(
    part: int, parts: int, x: Float32Array, messages: Float32Array, w1: Float32Array, b1: Float32Array,
    w2: Float32Array, b2: Float32Array, wh: Float32Array, bh: Float32Array, w3: Float32Array, b3: Float32Array,
    w4: Float32Array, b4: Float32Array, wp: Float32Array, bp: Float32Array, state_size: int, out: Float32Array,
    gates: Float32Array,
) -> None:  # fmt: skip
    size = len(w4)
    message, linear_ih, linear_hh = make_dense(w1, b1), make_dense(w2, b2), make_dense(wh, bh)
    refine_in, refine_out, project = make_dense(w3, b3), make_dense(w4, b4), make_dense(wp, bp)
    inputs = np.empty((CHUNK, w1.shape[1]), np.float32)
    hidden = make_scratch(CHUNK, len(w1))
    gates_ih = make_scratch(CHUNK, 3 * size)
    gates_hh = make_scratch(CHUNK, 3 * size)
    state = make_scratch(CHUNK, size)
    gru_out = make_scratch(CHUNK, size)
    inner = make_scratch(CHUNK, len(w3))
    refined = make_scratch(CHUNK, size)
    projected = make_scratch(CHUNK, size)
    first, last = split_range(part, parts, len(x))
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        rows = stop - start
        _gather_inputs(inputs, state, x[start:stop], messages[start:stop], state_size)
        prefetch_rows(gates[start:stop])
        apply_hidden(message, inputs[:rows], hidden, True, start, len(x) // len(b1))
        apply_linear(linear_ih, hidden[:rows], gates_ih)
        if state_size or start == first:  # `gates_hh` is the same for all zero states.
            apply_linear(linear_hh, state[:rows], gates_hh)
        _compute_gates(gates[start:stop], gates_ih, gates_hh, size)
        _compute_gru_output(gru_out, gates[start:stop], state, size)
        apply_hidden(refine_in, gru_out[:rows], inner, True, 0, CHUNK)
        apply_linear(refine_out, inner[:rows], refined)
        _add(refined[:rows], gru_out)
        if len(wp):
            apply_linear(project, refined[:rows], projected)
            copy_columns(out[start:stop], 0, projected, 0, size)
            copy_columns(out[start:stop], size, x[start:stop], state_size, x.shape[1] - state_size)
        else:
            unpad(out[start:stop], refined)


@threaded
def _backward_rows(
    part: int, parts: int, dout: Float32Array, x: Float32Array, messages: Float32Array, w1: Float32Array,
    b1: Float32Array, w2: Float32Array, b2: Float32Array, wh: Float32Array, bh: Float32Array, w3: Float32Array,
    b3: Float32Array, w4: Float32Array, b4: Float32Array, wp: Float32Array, bp: Float32Array, state_size: int,
    gates: Float32Array, dx: Float32Array, dmessages: Float32Array, dw1: Float32Array, db1: Float32Array,
    dw2: Float32Array, db2: Float32Array, dwh: Float32Array, dbh: Float32Array, dw3: Float32Array, db3: Float32Array,
    dw4: Float32Array, db4: Float32Array, dwp: Float32Array, dbp: Float32Array,
) -> None:  # fmt: skip
    size = len(w4)
    message, linear_ih, linear_hh = make_dense(w1, b1), make_dense(w2, b2), make_dense(wh, bh)
    refine_in, refine_out, project = make_dense(w3, b3), make_dense(w4, b4), make_dense(wp, bp)
    inputs, dinputs = np.empty((CHUNK, w1.shape[1]), np.float32), make_scratch(CHUNK, w1.shape[1])
    hidden, dhidden = make_scratch(CHUNK, len(w1)), make_scratch(CHUNK, len(w1))
    dgates_ih, dgates_hh = np.empty((CHUNK, 3 * size), np.float32), make_scratch(CHUNK, 3 * size)
    state, dstate = make_scratch(CHUNK, size), make_scratch(CHUNK, size)
    gru_out, dgru_out = make_scratch(CHUNK, size), make_scratch(CHUNK, size)
    inner, dinner = make_scratch(CHUNK, len(w3)), make_scratch(CHUNK, len(w3))
    refined, drefined = make_scratch(CHUNK, size), make_scratch(CHUNK, size)
    dprojected = make_scratch(CHUNK, size)
    dskip = make_scratch(CHUNK, x.shape[1])
    first, last = split_range(part, parts, len(x))
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        rows = stop - start
        if is_zero(dout[start:stop]):
            clear(dx[start:stop])
            clear(dmessages[start:stop])
            continue
        _gather_inputs(inputs, state, x[start:stop], messages[start:stop], state_size)
        _compute_gru_output(gru_out, gates[start:stop], state, size)
        if len(wp):
            apply_hidden(refine_in, gru_out[:rows], inner, True, 0, CHUNK)
            apply_linear(refine_out, inner[:rows], refined)
            _add(refined[:rows], gru_out)
            copy_columns(dprojected, 0, dout[start:stop], 0, size)
            reverse_linear(project, refined[:rows], dprojected, drefined, project.zero)
        else:
            copy_columns(drefined, 0, dout[start:stop], 0, size)
        reverse_two_layers(refine_in, refine_out, gru_out[:rows], drefined, dgru_out, inner, dinner, True, 0, CHUNK)
        _add(dgru_out[:rows], drefined)
        _reverse_gates(dgru_out, gates[start:stop], state, size, dgates_ih, dgates_hh, dstate)
        if state_size:
            reverse_linear(linear_hh, state[:rows], dgates_hh, dstate, dstate)
        else:
            add_rows(linear_hh.dbias, dgates_hh[:rows])
        prefetch_rows(gates[stop : stop + CHUNK])
        reverse_two_layers(
            message, linear_ih, inputs[:rows], dgates_ih, dinputs, hidden, dhidden, True, start, len(x) // len(b1)
        )
        copy_columns(dmessages[start:stop], 0, dinputs, x.shape[1], messages.shape[1])
        # Skip connections: from the state to the GRU, and from the context to the output.
        copy_columns(dskip, 0, dstate, 0, state_size)
        copy_columns(dskip, state_size, dout[start:stop], size, dout.shape[1] - size)
        _add(dskip[:rows], dinputs)
        unpad(dx[start:stop], dskip)
        clear(dskip)
    write_gradients(message, dw1[part], db1[part])
    write_gradients(linear_ih, dw2[part], db2[part])
    write_gradients(linear_hh, dwh[part], dbh[part])
    write_gradients(refine_in, dw3[part], db3[part])
    write_gradients(refine_out, dw4[part], db4[part])
    write_gradients(project, dwp[part], dbp[part])


def _as_matrices(weights: Sequence[Float32Array | None]) -> list[Float32Array]:
    """Return `weights` as matrices. An omitted projection becomes a layer with no outputs."""
    return [allocate(0, 0) if weight is None else as_rows(weight) for weight in weights]


def _forward(x: Float32Array, messages: Float32Array, *args: Any) -> tuple[Float32Array, Float32Array]:
    *weights, zero_state = args
    w1, b1, w2, b2, wh, bh, w3, b3, w4, b4, wp, bp = weights
    samples, cells, width = x.shape
    units = len(w1)
    size = len(w4)
    state_size = 0 if zero_state else size
    if width < state_size:
        raise ValueError(f"`x` must have at least {state_size} channels, got {width}")
    check_shapes(messages=(messages, (samples, cells, messages.shape[-1])), b2=(b2, (3 * size,)), b4=(b4, (size,)))
    check_shapes(w1=(w1, (units, width + messages.shape[-1])), w2=(w2, (3 * size, units)), bh=(bh, (3 * size,)))
    check_shapes(b1=(b1, (units,) if b1.ndim == 1 else (samples, 1, units)), wh=(wh, (3 * size, size)))
    check_shapes(w3=(w3, (len(b3), size)), b3=(b3, (len(w3),)), w4=(w4, (size, len(w3))))
    if wp is not None:
        check_shapes(wp=(wp, (size, size)), bp=(bp, (size,)))
    out = allocate(samples, cells, size if wp is None else size + width - state_size)
    gates = allocate_aligned(samples * cells, _GATES * round_up_to_lanes(size))
    parts = choose_thread_count(len(gates), 2 * (w1.size + w2.size))
    _forward_rows(parts, as_rows(x), as_rows(messages), *_as_matrices(weights), state_size, as_rows(out), gates)
    return out, gates


def _backward(dout: Float32Array, x: Float32Array, messages: Float32Array, *rest: Any) -> list[Float32Array]:
    *weights, zero_state, gates = rest
    matrices = _as_matrices(weights)
    parameters = [weight for weight in weights if weight is not None]
    w4 = weights[8]
    state_size = 0 if zero_state else len(w4)
    parts = choose_thread_count(len(gates), 4 * sum(matrix.size for matrix in matrices[::2]))
    dx = allocate(*x.shape)
    dmessages = allocate(*messages.shape)
    sums = allocate_partials(parts, *matrices)
    inputs = as_rows(dout), as_rows(x), as_rows(messages)
    _backward_rows(parts, *inputs, *matrices, state_size, gates, as_rows(dx), as_rows(dmessages), *sums)
    return [dx, dmessages, *reduce_partials(sums[: len(parameters)], *parameters)]


@with_kernel(_forward, _backward)
def update(
    x: Tensor, messages: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, wh: Tensor, bh: Tensor,
    w3: Tensor, b3: Tensor, w4: Tensor, b4: Tensor, wp: Tensor | None, bp: Tensor | None, zero_state: bool,
) -> Tensor:  # fmt: skip
    """Update B × N cells with C channels. Weights have `nn.Linear`'s layout.

    Args:
        x: (B, N, S), each cell's state followed by its context.
        messages: (B, N, H), the rest of the message MLP's input.
        w1, b1: that MLP's hidden layer. `b1` may be (B, 1, units), for an input that all cells share.
        w2, b2: the layer from there to the GRU's three gates, replacing `nn.GRUCell`'s `weight_ih` and `bias_ih`.
        wh, bh: its `weight_hh` and `bias_hh`.
        w3, b3, w4, b4: the two layers of the refinement, which is added to the GRU's output.
        wp, bp: the projection, or None for both.
        zero_state: whether every state is zero. `x` then holds the context alone.

    Returns:
        The refined states (B, N, C). Given a projection, the next `x`: their projection followed by the context.
    """
    size = len(w4)
    state = x.new_zeros(*x.shape[:2], size) if zero_state else x[..., :size]
    context = x if zero_state else x[..., size:]
    gates_ih = F.linear(F.gelu(F.linear(torch.cat([x, messages], -1), w1) + b1), w2, b2).chunk(3, -1)
    gates_hh = F.linear(state, wh, bh).chunk(3, -1)
    reset = torch.sigmoid(gates_ih[_RESET] + gates_hh[_RESET])
    keep = torch.sigmoid(gates_ih[_KEEP] + gates_hh[_KEEP])
    new = torch.tanh(gates_ih[_NEW] + reset * gates_hh[_NEW])
    gru_out = new + keep * (state - new)
    refined = gru_out + F.linear(F.gelu(F.linear(gru_out, w3, b3)), w4, b4)
    return refined if wp is None else torch.cat([F.linear(refined, wp, bp), context], -1)
