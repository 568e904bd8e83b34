"""Graph attention. The first layer is applied per cell, so the kernel stores no hidden vector per edge.

Scores and weights have shape (edges, cells), so that the softmax is vectorized over cells.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nca_envs.jit import split_range
from nca_envs.jit.activations import exp, gelu
from nca_envs.jit.simd import LANES, clamp_min, load, load_partial, splat, store, store_partial, sum_lanes
from nca_envs.jit.threads import choose_thread_count, threaded

from .blocks import Float32Array, Int32Array, clear, compile_no_alloc, copy_padded, is_zero, make_scratch, pad, unpad
from .dense import allocate_partials, apply_linear, make_dense, reduce_partials, reverse_linear, write_gradients
from .dispatch import allocate, check_indices, check_shapes, with_kernel

NO_EDGE = -1
_MASKED_SCORE = np.finfo(np.float32).min
_BLOCK_CELLS = 8


@compile_no_alloc
def _compute_scores(
    scores: Float32Array, query: Float32Array, key: Float32Array, neighbors: Int32Array, v: Float32Array,
    edge_bias: Float32Array, terms: Float32Array,
) -> None:  # fmt: skip
    """`terms` buffers a vector per edge of a block of cells, because reducing each immediately stalls the GELUs."""
    cells, edges = neighbors.shape
    for start in range(0, cells, _BLOCK_CELLS):
        for cell in range(start, min(start + _BLOCK_CELLS, cells)):
            for edge in range(edges):
                source = neighbors[cell, edge]
                if source != NO_EDGE:
                    score = splat(0.0)
                    for col in range(0, v.shape[1], LANES):
                        score = score + gelu(load(query, cell, col) + load(key, source, col))[0] * load(v, 0, col)
                    store(terms, cell - start, edge * LANES, score)
        for cell in range(start, min(start + _BLOCK_CELLS, cells)):
            for edge in range(edges):
                if neighbors[cell, edge] != NO_EDGE:
                    scores[edge, cell] = sum_lanes(load(terms, cell - start, edge * LANES)) + edge_bias[edge]
                else:
                    scores[edge, cell] = _MASKED_SCORE


@compile_no_alloc
def _apply_softmax(scores: Float32Array) -> None:
    """Apply a softmax to each column of `scores`, in place."""
    for col in range(0, scores.shape[1], LANES):
        maximum = splat(_MASKED_SCORE)
        for edge in range(len(scores)):
            maximum = clamp_min(maximum, load(scores, edge, col))
        norm = splat(0.0)
        for edge in range(len(scores)):
            weight = exp(load(scores, edge, col) - maximum)
            store(scores, edge, col, weight)
            norm = norm + weight
        for edge in range(len(scores)):
            store(scores, edge, col, load(scores, edge, col) / norm)


@compile_no_alloc
def _aggregate(messages: Float32Array, weights: Float32Array, values: Float32Array, neighbors: Int32Array) -> None:
    size = messages.shape[1]
    for col in range(0, size, LANES):
        for cell in range(len(neighbors)):
            mean = splat(0.0)
            for edge in range(neighbors.shape[1]):
                if neighbors[cell, edge] != NO_EDGE:
                    mean = mean + weights[edge, cell] * load(values, neighbors[cell, edge], col)
            store_partial(messages, cell, col, size - col, mean)


@threaded
def _forward_samples(
    part: int, parts: int, targets: Float32Array, sources: Float32Array, neighbors: Int32Array, wq: Float32Array,
    wk: Float32Array, b: Float32Array, v: Float32Array, edge_bias: Float32Array, messages: Float32Array,
    weights: Float32Array,
) -> None:  # fmt: skip
    cells, edges = neighbors.shape
    query_layer = make_dense(wq, b)
    key_layer = make_dense(wk, np.zeros_like(b))
    v_padded = copy_padded(v)
    query = make_scratch(cells, len(wq))
    # `key` and `values` end with a row of zeros, for a missing neighbor.
    key = make_scratch(sources.shape[1] + 1, len(wk))
    values = make_scratch(sources.shape[1] + 1, sources.shape[2])
    scores = make_scratch(edges, cells)
    terms = make_scratch(_BLOCK_CELLS, edges * LANES)
    first, last = split_range(part, parts, len(targets))
    for sample in range(first, last):
        pad(values, sources[sample])
        apply_linear(query_layer, targets[sample], query)
        apply_linear(key_layer, sources[sample], key)
        _compute_scores(scores, query, key, neighbors, v_padded, edge_bias, terms)
        _apply_softmax(scores)
        _aggregate(messages[sample], scores, values, neighbors)
        unpad(weights[sample], scores)


@compile_no_alloc
def _reverse_aggregate(
    dweights: Float32Array, dvalues: Float32Array, dmessages: Float32Array, weights: Float32Array, values: Float32Array,
    neighbors: Int32Array,
) -> None:  # fmt: skip
    size = dmessages.shape[1]
    clear(dweights)
    clear(dvalues)
    for col in range(0, size, LANES):
        for cell in range(len(neighbors)):
            gradient = load_partial(dmessages, cell, col, size - col)
            for edge in range(neighbors.shape[1]):
                source = neighbors[cell, edge]
                if source != NO_EDGE:
                    dweights[edge, cell] += sum_lanes(gradient * load(values, source, col))
                    store(dvalues, source, col, load(dvalues, source, col) + weights[edge, cell] * gradient)


@compile_no_alloc
def _reverse_softmax(gradients: Float32Array, weights: Float32Array, dedge_bias: Float32Array) -> None:
    """Convert `gradients` in place from those of the weights to those of the scores, and add them to `dedge_bias`."""
    for col in range(0, weights.shape[1], LANES):
        count = weights.shape[1] - col
        expected = splat(0.0)
        for edge in range(len(weights)):
            expected = expected + load_partial(weights, edge, col, count) * load(gradients, edge, col)
        for edge in range(len(weights)):
            dscore = load_partial(weights, edge, col, count) * (load(gradients, edge, col) - expected)
            store(gradients, edge, col, dscore)
            dedge_bias[edge] += sum_lanes(dscore)


@compile_no_alloc
def _reverse_scores(
    dscores: Float32Array, query: Float32Array, key: Float32Array, neighbors: Int32Array, v: Float32Array,
    dkey: Float32Array, dv: Float32Array,
) -> None:  # fmt: skip
    """Fill `dkey`, add to `dv`, and replace `query` by its gradient."""
    clear(dkey)
    for cell in range(len(neighbors)):
        for col in range(0, v.shape[1], LANES):
            cell_query = load(query, cell, col)
            v_col = load(v, 0, col)
            dquery = splat(0.0)
            dv_col = splat(0.0)
            for edge in range(neighbors.shape[1]):
                source = neighbors[cell, edge]
                if source != NO_EDGE:
                    value, derivative = gelu(cell_query + load(key, source, col))
                    gradient = derivative * dscores[edge, cell]
                    dv_col = dv_col + value * dscores[edge, cell]
                    dquery = dquery + gradient
                    store(dkey, source, col, load(dkey, source, col) + gradient * v_col)
            store(dv, 0, col, load(dv, 0, col) + dv_col)
            store(query, cell, col, dquery * v_col)


@threaded
def _backward_samples(
    part: int, parts: int, dmessages: Float32Array, targets: Float32Array, sources: Float32Array, neighbors: Int32Array,
    wq: Float32Array, wk: Float32Array, b: Float32Array, v: Float32Array, weights: Float32Array, dtargets: Float32Array,
    dsources: Float32Array, dwq: Float32Array, dwk: Float32Array, db: Float32Array, dv: Float32Array,
    dedge_bias: Float32Array,
) -> None:  # fmt: skip
    cells, edges = neighbors.shape
    source_count, inputs = sources.shape[1:]
    query_layer = make_dense(wq, b)
    key_layer = make_dense(wk, np.zeros_like(b))
    v_padded = copy_padded(v)
    dv_padded = make_scratch(1, len(wq))
    query = make_scratch(cells, len(wq))
    dcells = make_scratch(cells, inputs)
    key = make_scratch(source_count + 1, len(wk))
    dkey = make_scratch(source_count + 1, len(wk))
    values = make_scratch(source_count + 1, inputs)
    dvalues = make_scratch(source_count + 1, inputs)
    dscores = make_scratch(edges, cells)
    dedge_bias[part] = 0
    first, last = split_range(part, parts, len(targets))
    for sample in range(first, last):
        if is_zero(dmessages[sample]):
            clear(dtargets[sample])
            clear(dsources[sample])
            continue
        pad(values, sources[sample])
        apply_linear(query_layer, targets[sample], query)
        apply_linear(key_layer, sources[sample], key)
        _reverse_aggregate(dscores, dvalues, dmessages[sample], weights[sample], values, neighbors)
        _reverse_softmax(dscores, weights[sample], dedge_bias[part])
        _reverse_scores(dscores, query, key, neighbors, v_padded, dkey, dv_padded)
        reverse_linear(query_layer, targets[sample], query, dcells, query_layer.zero)
        reverse_linear(key_layer, sources[sample], dkey, dvalues, dvalues)
        unpad(dtargets[sample], dcells)
        unpad(dsources[sample], dvalues)
    write_gradients(query_layer, dwq[part], db[part])
    write_gradients(key_layer, dwk[part], np.empty_like(b))
    unpad(dv[part], dv_padded)


def _forward(
    targets: Float32Array, sources: Float32Array, neighbors: Int32Array, wq: Float32Array, wk: Float32Array,
    b: Float32Array, v: Float32Array, edge_bias: Float32Array, size: int,
) -> tuple[Float32Array, Float32Array]:  # fmt: skip
    samples, cells, inputs = targets.shape
    units = len(b)
    edges = neighbors.shape[1]
    check_shapes(sources=(sources, (samples, sources.shape[1], inputs)), neighbors=(neighbors, (cells, edges)))
    check_shapes(wq=(wq, (units, inputs)), wk=(wk, (units, inputs)), v=(v, (units,)), edge_bias=(edge_bias, (edges,)))
    if not 0 <= size <= inputs:
        raise ValueError(f"`size` must be from 0 to {inputs}, got {size}")
    check_indices("neighbors", neighbors, NO_EDGE, sources.shape[1])
    messages = allocate(samples, cells, size)
    weights = allocate(samples, edges, cells)
    parts = choose_thread_count(samples, 16 * units * neighbors.size)
    _forward_samples(parts, targets, sources, neighbors, wq, wk, b[None], v[None], edge_bias, messages, weights)
    return messages, weights


def _backward(
    dmessages: Float32Array, targets: Float32Array, sources: Float32Array, neighbors: Int32Array, wq: Float32Array,
    wk: Float32Array, b: Float32Array, v: Float32Array, edge_bias: Float32Array, size: int, weights: Float32Array,
) -> list[Float32Array | None]:  # fmt: skip
    parts = choose_thread_count(len(targets), 32 * len(b) * neighbors.size)
    dtargets = allocate(*targets.shape)
    dsources = allocate(*sources.shape)
    sums = allocate_partials(parts, wq, wk, b[None], v[None], edge_bias)
    inputs = targets, sources, neighbors, wq, wk, b[None], v[None]
    _backward_samples(parts, dmessages, *inputs, weights, dtargets, dsources, *sums)
    return [dtargets, dsources, None, *reduce_partials(sums, wq, wk, b, v, edge_bias)]


def compute_attention_weights(
    targets: Tensor, sources: Tensor, neighbors: Tensor, wq: Tensor, wk: Tensor, b: Tensor, v: Tensor, edge_bias: Tensor
) -> Tensor:
    """Return the softmax weights (B, N, K) of `attend`."""
    keys = F.linear(F.pad(sources, (0, 0, 0, 1)), wk)
    scores = F.gelu(F.linear(targets, wq, b)[:, :, None] + keys[:, neighbors]) @ v + edge_bias
    return scores.masked_fill(neighbors == NO_EDGE, torch.finfo(scores.dtype).min).softmax(-1)


@with_kernel(_forward, _backward)
def attend(
    targets: Tensor, sources: Tensor, neighbors: Tensor, wq: Tensor, wk: Tensor, b: Tensor, v: Tensor,
    edge_bias: Tensor, size: int,
) -> Tensor:  # fmt: skip
    """Return messages (B, N, size) to `targets` (B, N, S) from their rows `neighbors` (N, K) of `sources` (B, M, S).

    Edge k scores v · gelu(wq target + wk source + b) + edge_bias[k]. A message is the softmax-weighted mean of the
    sources' first `size` channels, or zero if there is no edge. Index M denotes a zero vector, and NO_EDGE no edge.
    """
    weights = compute_attention_weights(targets, sources, neighbors, wq, wk, b, v, edge_bias)
    # NO_EDGE indexes the last row, the zero vector, so a cell without edges needs no special case.
    return (weights[..., None] * F.pad(sources[..., :size], (0, 0, 0, 1))[:, neighbors]).sum(2)
