"""Adding the updates to a table of living cells, and moving the survivors into the next table."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nca_envs.jit import compiled, inlined
from nca_envs.morphogenesis.kernel import STATE_LIMIT, Plane, clip

from .backend import as_array, needs_reference_backward
from .blocks import Float32Array, Int32Array

# The bits of `grad_mask`. Each is set where nothing was clipped, so that the gradient passes.
_TO_STATE = 1
_TO_UPDATE = 2


@inlined
def add_clipped(state: float, update: float, max_update: float) -> tuple[float, int]:
    """Return `physics.add_update` of one value, and its bits of `grad_mask`."""
    total = state + clip(update, max_update)
    bits = _TO_STATE + _TO_UPDATE * (abs(update) <= max_update)
    return clip(total, STATE_LIMIT), (abs(total) <= STATE_LIMIT) * bits


@inlined
def split_gradient(grad: np.float32, bits: int) -> tuple[np.float32, np.float32]:
    """Return the gradients of the `state` and the `update` of `add_clipped`, which returned `bits`."""
    zero = np.float32(0)
    return grad if bits & _TO_STATE else zero, grad if bits & _TO_UPDATE else zero


# `channels` is a tuple because its length is then a constant to the compiler, which turns each row into one vector.
@compiled
def _forward(
    out: Float32Array, states: Float32Array, update: Float32Array, moves: Int32Array, max_update: float, channels: tuple
) -> Plane:
    size = len(channels)
    grad_mask = np.empty(update.shape, np.uint8)
    flat_out = out.ravel()
    flat_states = states.ravel()
    flat_update = update.ravel()
    flat_mask = grad_mask.ravel()
    for move in range(len(moves)):
        old = np.uint64(moves[move, 0] * size)
        new = np.uint64(moves[move, 1] * size)
        offset = np.uint64(move * size)
        if move < len(update):
            for c in range(np.uint64(size)):
                delta = flat_update[offset + c]
                flat_out[new + c], flat_mask[offset + c] = add_clipped(flat_states[old + c], delta, max_update)
        else:
            for c in range(np.uint64(size)):
                flat_out[new + c] = clip(flat_states[old + c], STATE_LIMIT)
    out[0] = 0
    return grad_mask


@compiled
def _backward(
    dstates: Float32Array, dupdate: Float32Array, dout: Float32Array, moves: Int32Array, grad_mask: Plane,
    channels: tuple,
) -> None:  # fmt: skip
    size = len(channels)
    flat_states = dstates.ravel()
    flat_update = dupdate.ravel()
    flat_out = dout.ravel()
    flat_mask = grad_mask.ravel()
    for move in range(len(moves)):
        old = np.uint64(moves[move, 0] * size)
        new = np.uint64(moves[move, 1] * size)
        offset = np.uint64(move * size)
        if new and move < len(dupdate):
            for c in range(np.uint64(size)):
                flat_states[old + c], flat_update[offset + c] = split_gradient(flat_out[new + c], flat_mask[offset + c])
        elif new:
            for c in range(np.uint64(size)):
                flat_states[old + c] = flat_out[new + c]


def _run_reference_backward(
    dout: Tensor, moves: Int32Array, grad_mask: Plane, shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """`_backward` in torch, so that it can be differentiated again."""
    old, new = torch.from_numpy(moves).long().T
    grads = dout[new] * (new != 0)[:, None]
    idle_count = len(moves) - len(grad_mask)
    to_state = F.pad(torch.from_numpy(grad_mask & _TO_STATE != 0), (0, 0, 0, idle_count), value=True)
    dstates = dout.new_zeros(shape).index_add(0, old, grads * to_state)
    return dstates, grads[: len(grad_mask)] * torch.from_numpy(grad_mask & _TO_UPDATE != 0)


class Merge(torch.autograd.Function):
    """Return the next table, with `rows` rows. `moves` is as `living.compact_survivors` describes."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, update: Tensor, moves: Int32Array, rows: int, max_update: np.float32
    ) -> Tensor:
        out = np.empty((rows, states.shape[1]), np.float32)
        ctx.channels = (0,) * states.shape[1]
        ctx.moves = moves
        ctx.shape = states.shape
        ctx.grad_mask = _forward(out, as_array(states), as_array(update), moves, max_update, ctx.channels)
        return torch.from_numpy(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if needs_reference_backward(dout):
            return *_run_reference_backward(dout, ctx.moves, ctx.grad_mask, ctx.shape), None, None, None
        dstates = np.zeros(ctx.shape, np.float32)
        dupdate = np.zeros(ctx.grad_mask.shape, np.float32)
        _backward(dstates, dupdate, as_array(dout), ctx.moves, ctx.grad_mask, ctx.channels)
        return torch.from_numpy(dstates), torch.from_numpy(dupdate), None, None, None
