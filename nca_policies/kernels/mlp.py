"""Two dense layers applied to every cell. The kernel never stores the hidden layer: the backward pass recomputes it."""

import torch.nn.functional as F
from torch import Tensor

from nca_envs.checks import check_choice
from nca_envs.jit import split_range
from nca_envs.jit.threads import choose_thread_count, threaded

from .blocks import CHUNK, Float32Array, as_rows, clear, is_zero, make_scratch, unpad
from .dense import (
    allocate_partials,
    apply_hidden,
    apply_linear,
    make_dense,
    reduce_partials,
    reverse_two_layers,
    write_gradients,
)
from .dispatch import allocate, check_shapes, with_kernel


@threaded
def _forward_rows(
    part: int, parts: int, x: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array, b2: Float32Array,
    use_gelu: bool, y: Float32Array,
) -> None:  # fmt: skip
    first_layer = make_dense(w1, b1)
    second_layer = make_dense(w2, b2)
    hidden = make_scratch(CHUNK, len(w1))
    out = make_scratch(CHUNK, len(w2))
    first, last = split_range(part, parts, len(x))
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        apply_hidden(first_layer, x[start:stop], hidden, use_gelu, start, len(x) // len(b1))
        apply_linear(second_layer, hidden[: stop - start], out)
        unpad(y[start:stop], out)


@threaded
def _backward_rows(
    part: int, parts: int, dy: Float32Array, x: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array,
    b2: Float32Array, use_gelu: bool, dx: Float32Array, dw1: Float32Array, db1: Float32Array, dw2: Float32Array,
    db2: Float32Array,
) -> None:  # fmt: skip
    first_layer = make_dense(w1, b1)
    second_layer = make_dense(w2, b2)
    hidden = make_scratch(CHUNK, len(w1))
    dhidden = make_scratch(CHUNK, len(w1))
    dinput = make_scratch(CHUNK, x.shape[1])
    first, last = split_range(part, parts, len(x))
    for start in range(first, last, CHUNK):
        stop = min(start + CHUNK, last)
        if is_zero(dy[start:stop]):
            clear(dx[start:stop])
            continue
        reverse_two_layers(
            first_layer, second_layer, x[start:stop], dy[start:stop], dinput, hidden, dhidden,
            use_gelu, start, len(x) // len(b1),
        )  # fmt: skip
        unpad(dx[start:stop], dinput)
    write_gradients(first_layer, dw1[part], db1[part])
    write_gradients(second_layer, dw2[part], db2[part])


def _forward(
    x: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array, b2: Float32Array, activation: str
) -> tuple[Float32Array]:
    units = len(w1)
    outputs = len(w2)
    check_choice("activation", activation, ("relu", "gelu"))
    check_shapes(w1=(w1, (units, x.shape[-1])), b1=(b1, (units,) if b1.ndim == 1 else (len(x), 1, units)))
    check_shapes(w2=(w2, (outputs, units)), b2=(b2, (outputs,)))
    rows = as_rows(x)
    y = allocate(*x.shape[:-1], outputs)
    parts = choose_thread_count(len(rows), w1.size + w2.size)
    _forward_rows(parts, rows, w1, as_rows(b1), w2, b2[None], activation == "gelu", as_rows(y))
    return (y,)


def _backward(
    dy: Float32Array, x: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array, b2: Float32Array,
    activation: str,
) -> list[Float32Array]:  # fmt: skip
    rows = as_rows(x)
    weights = w1, as_rows(b1), w2, b2[None]
    parts = choose_thread_count(len(rows), 3 * (w1.size + w2.size))
    dx = allocate(*x.shape)
    sums = allocate_partials(parts, *weights)
    _backward_rows(parts, as_rows(dy), rows, *weights, activation == "gelu", as_rows(dx), *sums)
    return [dx, *reduce_partials(sums, w1, b1, w2, b2)]


@with_kernel(_forward, _backward)
def apply_mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, activation: str) -> Tensor:
    """Map `x` (..., I) to (..., O), with `activation` "relu" or "gelu". Weights have `nn.Linear`'s layout.

    `b1` is (H,), or (B, 1, H) for an `x` of (B, N, I): an input that all cells share is then projected only once.
    """
    hidden = F.linear(x, w1) + b1
    return F.linear(F.gelu(hidden) if activation == "gelu" else F.relu(hidden), w2, b2)
