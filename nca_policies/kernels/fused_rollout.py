"""All the steps of depthwise filters and two dense layers under a fixed alive mask, in one kernel call.

Each grid runs to its last step before the next one starts, in a table that stays in the cache and is updated in place.
The table has a row per cell, and then a row of zeros for the cells beyond an edge. The forward pass appends each row
that it overwrites to an undo log, from which the backward pass restores the states, to recompute everything else.

The inputs are constant, so their term of the hidden layer is computed once per rollout and distinct patch of inputs.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nca_envs.grid.physics import MAX_STATE, add_update
from nca_envs.interfaces import BoolArray
from nca_envs.jit import generate_random_bits, helper, split_range
from nca_envs.jit.simd import LANES, clamp_min, load, load_partial, select_if_positive, splat, store
from nca_envs.jit.threads import choose_thread_count, threaded
from nca_envs.morphogenesis.kernel import Plane

from .blocks import (
    CHUNK,
    Float32Array,
    Int32Array,
    compile_no_alloc,
    is_zero,
    make_scratch,
    pad,
    round_up_to_lanes,
    unpad,
)
from .dense import Dense, allocate_partials, apply_linear, make_dense, reverse_linear, write_gradients
from .dispatch import allocate, check_shapes, with_kernel
from .filters import (
    add_filter_gradients,
    add_state_gradients,
    apply_learned_filters,
    gather_responses,
    pack_filters,
    unpack_filters,
)
from .firing import find_true_indices
from .merge import add_clipped, split_gradient


class _FilterLayer(NamedTuple):
    """Packed filters of `channels` channels and a dense layer on their responses, with scratch for one chunk."""

    channels: int
    filters: Float32Array
    dfilters: Float32Array
    dense: Dense
    features: Float32Array
    dfeatures: Float32Array


class _InputTerms(NamedTuple):
    """One grid's terms of the hidden layer for its inputs. On a large grid, a row per cell would exceed the cache."""

    values: Float32Array  # A row per distinct patch of inputs.
    cells: Int32Array  # For each row, a cell that has its patch.
    rows: Int32Array  # For each living cell, its row.


@helper
def _make_filter_layer(filters: Float32Array, weight: Float32Array, bias: Float32Array) -> _FilterLayer:
    channels = filters.shape[2]
    packed = pack_filters(filters, channels)
    features = make_scratch(CHUNK, weight.shape[1])
    dfeatures = make_scratch(CHUNK, weight.shape[1])
    return _FilterLayer(
        channels, packed, np.zeros(packed.shape, np.float32), make_dense(weight, bias), features, dfeatures
    )


@compile_no_alloc
def _reverse_filter_layer(
    layer: _FilterLayer, table: Float32Array, patches: Int32Array, cells: Int32Array, dout: Float32Array,
    learns_filters: bool,
) -> None:  # fmt: skip
    """Accumulate the layer's gradients and set its `dfeatures`. Its `features` must be those of `cells`."""
    reverse_linear(layer.dense, layer.features[: len(cells)], dout, layer.dfeatures, layer.dense.zero)
    if learns_filters:
        add_filter_gradients(table, patches, cells, layer.dfilters, layer.channels, layer.dfeatures)


@compile_no_alloc
def _apply_filter_layer(
    layer: _FilterLayer, table: Float32Array, patches: Int32Array, cells: Int32Array, out: Float32Array
) -> None:
    gather_responses(table, patches, cells, layer.filters, layer.channels, layer.features)
    apply_linear(layer.dense, layer.features[: len(cells)], out)


@helper
def _deduplicate_patches(
    table: Float32Array, channels: int, patches: Int32Array, cells: Int32Array
) -> tuple[Int32Array, Int32Array]:
    """Return the `cells` and `rows` of `_InputTerms`, for the first `channels` columns of `table`."""
    words = table.view(np.uint32)
    cached_rows = np.full(2 * len(patches), -1, np.int32)  # By hash. A collision only costs a duplicate row.
    distinct_cells = np.empty(len(cells), np.int32)
    rows = np.empty(len(patches), np.int32)
    count = 0
    for cell in cells:
        key = np.uint64(0)
        for k in range(patches.shape[1]):
            for c in range(channels):
                key = key * np.uint64(1_000_003) + words[patches[cell, k], c]
        slot = generate_random_bits(key, 0) % np.uint64(len(cached_rows))
        is_cached = cached_rows[slot] >= 0
        if is_cached:
            other = distinct_cells[cached_rows[slot]]
            for k in range(patches.shape[1]):
                for c in range(channels):
                    is_cached &= words[patches[cell, k], c] == words[patches[other, k], c]
        if not is_cached:
            cached_rows[slot] = count
            distinct_cells[count] = cell
            count += 1
        rows[cell] = cached_rows[slot]
    return distinct_cells[:count], rows


@helper
def _compute_input_terms(
    layer: _FilterLayer, table: Float32Array, patches: Int32Array, living: Int32Array
) -> _InputTerms:
    """Return the terms of the `living` cells for the inputs in `table`. Without inputs, all share a row of zeros."""
    cells, rows = _deduplicate_patches(table, layer.channels, patches, living)
    values = make_scratch(len(cells), len(layer.dense.weight))
    for start in range(0, len(cells), CHUNK):
        _apply_filter_layer(layer, table, patches, cells[start : start + CHUNK], values[start:])
    return _InputTerms(values, cells, rows)


@compile_no_alloc
def _compute_hidden(
    layer: _FilterLayer, table: Float32Array, patches: Int32Array, cells: Int32Array, terms: _InputTerms,
    hidden: Float32Array,
) -> None:  # fmt: skip
    """Set `hidden` to the activations of `cells`."""
    _apply_filter_layer(layer, table, patches, cells, hidden)
    for row in range(len(cells)):
        term = terms.rows[np.uint32(cells[row])]
        for col in range(0, hidden.shape[1], LANES):
            store(hidden, row, col, clamp_min(load(hidden, row, col) + load(terms.values, term, col), 0.0))


@compile_no_alloc
def _reverse_activation(
    hidden: Float32Array, cells: Int32Array, terms: _InputTerms, dhidden: Float32Array, dterms: Float32Array
) -> None:
    """Propagate `dhidden` through the ReLU, in place, and add it to `dterms`."""
    for row in range(len(cells)):
        term = terms.rows[np.uint32(cells[row])]
        for col in range(0, hidden.shape[1], LANES):
            # A product, because LLVM turns a select in place into a masked store, which is slow without AVX-512.
            gradient = select_if_positive(load(hidden, row, col), 1.0, 0.0) * load(dhidden, row, col)
            store(dhidden, row, col, gradient)
            store(dterms, term, col, load(dterms, term, col) + gradient)


@compile_no_alloc
def _gather_rows(table: Float32Array, cells: Int32Array, rows: Float32Array) -> None:
    for row in range(len(cells)):
        for col in range(0, table.shape[1], LANES):
            store(rows, row, col, load(table, cells[row], col))


@compile_no_alloc
def _scatter_rows(table: Float32Array, cells: Int32Array, rows: Float32Array) -> None:
    for row in range(len(cells)):
        for col in range(0, table.shape[1], LANES):
            store(table, cells[row], col, load(rows, row, col))


@compile_no_alloc
def _clear_dead_rows(table: Float32Array, alive: BoolArray) -> None:
    for cell in range(len(alive)):
        if not alive[cell]:
            for col in range(0, table.shape[1], LANES):
                store(table, cell, col, splat(0.0))


@compile_no_alloc
def _gather_noise(table: Float32Array, cells: Int32Array, noise: Float32Array, updates: Float32Array) -> None:
    """Set `updates` to the `noise` of `cells`. A cell whose state is zero receives none."""
    for row, cell in enumerate(cells):
        count = 0 if is_zero(table[cell : cell + 1]) else noise.shape[1]
        for col in range(0, table.shape[1], LANES):
            store(updates, row, col, load_partial(noise, cell, col, count - col))


@helper
def _apply_updates(
    table: Float32Array, cells: Int32Array, updates: Float32Array, max_update: float, undo_log: Float32Array,
    grad_mask: Plane, log_start: int,
) -> None:  # fmt: skip
    """Add `updates`, which it overwrites, to the rows `cells`, and log those rows from `log_start` on."""
    old_rows = undo_log[log_start : log_start + len(cells)]
    _gather_rows(table, cells, old_rows)
    old_values = old_rows.ravel()
    values = updates.ravel()
    bits = grad_mask[log_start:].ravel()
    for index in range(len(old_values)):
        values[index], bits[index] = add_clipped(old_values[index], values[index], max_update)
    _scatter_rows(table, cells, updates)


@helper
def _reverse_updates(
    table: Float32Array, dtable: Float32Array, cells: Int32Array, undo_log: Float32Array, grad_mask: Plane,
    log_start: int, drows: Float32Array, dupdates: Float32Array,
) -> None:  # fmt: skip
    """Undo `_apply_updates`, propagate `dtable` through it, and set `dupdates`. `drows` is scratch."""
    _scatter_rows(table, cells, undo_log[log_start:])
    _gather_rows(dtable, cells, drows)
    dvalues = drows.ravel()
    flat_dupdates = dupdates.ravel()
    bits = grad_mask[log_start : log_start + len(cells)].ravel()
    for index in range(len(bits)):
        state_factor, update_factor = split_gradient(np.float32(1), bits[index])  # As in `_reverse_activation`.
        flat_dupdates[index] = update_factor * dvalues[index]
        dvalues[index] *= state_factor
    _scatter_rows(dtable, cells, drows)


@threaded
def _forward_grids(
    part: int, parts: int, states: Float32Array, inputs: Float32Array, alive: BoolArray, fire: BoolArray,
    noise: Float32Array, patches: Int32Array, state_filters: Float32Array, state_weight: Float32Array,
    input_filters: Float32Array, input_weight: Float32Array, hidden_bias: Float32Array, out_weight: Float32Array,
    out_bias: Float32Array, max_update: float, keeps_log: bool, log_starts: np.ndarray, undo_log: Float32Array,
    grad_mask: Plane, final: Float32Array,
) -> None:  # fmt: skip
    """Unless `keeps_log`, each step overwrites the first rows of the part's share of the log."""
    cell_count = len(patches)
    units = hidden_bias.shape[2]
    table = make_scratch(cell_count + 1, states.shape[2])
    input_table = make_scratch(cell_count + 1, inputs.shape[2])
    updates = make_scratch(cell_count, states.shape[2])
    hidden = make_scratch(CHUNK, units)
    indices = np.empty((2, cell_count), np.int32)
    first, last = split_range(part, parts, len(states))
    grids_per_rule = len(states) // len(hidden_bias)
    for rule in range(first // grids_per_rule, -(-last // grids_per_rule)):
        state_layer = _make_filter_layer(state_filters[rule], state_weight[rule], hidden_bias[rule])
        input_layer = _make_filter_layer(input_filters[rule], input_weight[rule], np.zeros((1, units), np.float32))
        out_layer = make_dense(out_weight[rule], out_bias[rule])
        for grid in range(max(first, rule * grids_per_rule), min(last, (rule + 1) * grids_per_rule)):
            pad(table, states[grid])
            pad(input_table, inputs[grid])
            living = find_true_indices(alive[grid], indices[0])
            terms = _compute_input_terms(input_layer, input_table, patches, living)
            log_start = log_starts[grid] if keeps_log else part * cell_count
            for step in range(len(fire)):
                cells = find_true_indices(fire[step, grid], indices[1])
                for start in range(0, len(cells), CHUNK):
                    chunk = cells[start : start + CHUNK]
                    _compute_hidden(state_layer, table, patches, chunk, terms, hidden)
                    apply_linear(out_layer, hidden[: len(chunk)], updates[start:])
                _apply_updates(table, cells, updates, max_update, undo_log, grad_mask, log_start)
                log_start += keeps_log * len(cells)
                if step == 0:  # The first step perceives the initial states of dead cells.
                    _clear_dead_rows(table, alive[grid])
                if len(noise):
                    _gather_noise(table, living, noise[step, grid], updates)
                    _apply_updates(table, living, updates, np.float32(np.inf), undo_log, grad_mask, log_start)
                    log_start += keeps_log * len(living)
            unpad(final[grid], table)


@threaded
def _backward_grids(
    part: int, parts: int, dfinal: Float32Array, states: Float32Array, inputs: Float32Array, alive: BoolArray,
    fire: BoolArray, noise: Float32Array, patches: Int32Array, state_filters: Float32Array, state_weight: Float32Array,
    input_filters: Float32Array, input_weight: Float32Array, hidden_bias: Float32Array, out_weight: Float32Array,
    out_bias: Float32Array, learns_filters: bool, log_starts: np.ndarray, undo_log: Float32Array, grad_mask: Plane,
    final: Float32Array, dstates: Float32Array, dstate_filters: Float32Array, dstate_weight: Float32Array,
    dinput_filters: Float32Array, dinput_weight: Float32Array, dhidden_bias: Float32Array, dout_weight: Float32Array,
    dout_bias: Float32Array,
) -> None:  # fmt: skip
    """The weights are those of one rule, and their gradients have one partial sum per part."""
    _, cell_count, channels = states.shape
    units = hidden_bias.shape[1]
    table = make_scratch(cell_count + 1, channels)
    dtable = make_scratch(cell_count + 1, channels)
    input_table = make_scratch(cell_count + 1, inputs.shape[2])
    drows = make_scratch(cell_count, channels)
    dupdates = make_scratch(cell_count, channels)
    hidden = make_scratch(CHUNK, units)
    dhidden = make_scratch(CHUNK, units)
    indices = np.empty((2, cell_count), np.int32)
    zero_bias = np.zeros((1, units), np.float32)
    state_layer = _make_filter_layer(state_filters, state_weight, hidden_bias)
    input_layer = _make_filter_layer(input_filters, input_weight, zero_bias)
    out_layer = make_dense(out_weight, out_bias)
    first, last = split_range(part, parts, len(states))
    for grid in range(first, last):
        pad(table, final[grid])
        pad(dtable, dfinal[grid])
        pad(input_table, inputs[grid])
        living = find_true_indices(alive[grid], indices[0])
        terms = _compute_input_terms(input_layer, input_table, patches, living)
        dterms = make_scratch(len(terms.values), units)
        log_start = log_starts[grid + 1]
        for step in range(len(fire) - 1, -1, -1):
            if len(noise):
                log_start -= len(living)
                _reverse_updates(table, dtable, living, undo_log, grad_mask, log_start, drows, dupdates)
            cells = find_true_indices(fire[step, grid], indices[1])
            log_start -= len(cells)
            _reverse_updates(table, dtable, cells, undo_log, grad_mask, log_start, drows, dupdates)
            if step == 0:  # The log has no dead cells.
                pad(table, states[grid])
                _clear_dead_rows(dtable, alive[grid])
            for start in range(0, len(cells), CHUNK):
                chunk = cells[start : start + CHUNK]
                _compute_hidden(state_layer, table, patches, chunk, terms, hidden)
                reverse_linear(out_layer, hidden[: len(chunk)], dupdates[start:], dhidden, out_layer.zero)
                _reverse_activation(hidden, chunk, terms, dhidden, dterms)
                _reverse_filter_layer(state_layer, table, patches, chunk, dhidden, learns_filters)
                add_state_gradients(dtable, patches, chunk, state_layer.filters, channels, state_layer.dfeatures)
        unpad(dstates[grid], dtable)
        for start in range(0, len(dterms), CHUNK):
            chunk = terms.cells[start : start + CHUNK]
            gather_responses(input_table, patches, chunk, input_layer.filters, inputs.shape[2], input_layer.features)
            _reverse_filter_layer(input_layer, input_table, patches, chunk, dterms[start:], learns_filters)
    unpack_filters(dstate_filters[part], state_layer.dfilters)
    unpack_filters(dinput_filters[part], input_layer.dfilters)
    write_gradients(input_layer.dense, dinput_weight[part], zero_bias)
    write_gradients(state_layer.dense, dstate_weight[part], dhidden_bias[part])
    write_gradients(out_layer, dout_weight[part], dout_bias[part])


def _split_weights(
    channels: int, filters: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array, b2: Float32Array
) -> list[Float32Array]:
    """Return the kernels' weights, in which the first `channels` channels are separate from the inputs."""
    by_channel = w1.reshape(*w1.shape[:2], filters.shape[1], filters.shape[3])
    weights = []
    for columns in (slice(channels), slice(channels, None)):
        weights += [filters[..., columns], by_channel[..., columns].reshape(*w1.shape[:2], -1)]
    return [np.ascontiguousarray(weight) for weight in (*weights, b1[:, None], w2, b2[:, None])]


def _count_work(fire: BoolArray, w1: Float32Array, w2: Float32Array) -> int:
    """Return the approximate number of multiply-adds in the forward pass of one grid."""
    return np.count_nonzero(fire[0]) * len(fire) * (w1[0].size + w2[0].size) // fire.shape[1]


def _forward(
    states: Float32Array, filters: Float32Array, w1: Float32Array, b1: Float32Array, w2: Float32Array, b2: Float32Array,
    inputs: Float32Array, alive: BoolArray, fire: BoolArray, noise: Float32Array, patches: Int32Array,
    max_update: float, keeps_log: bool, learns_filters: bool,
) -> tuple[np.ndarray, ...]:  # fmt: skip
    grid_count, cell_count, channels = states.shape
    rule_count, units = b1.shape
    filter_count = filters.shape[1]
    observed_channels = channels + inputs.shape[2]
    check_shapes(
        filters=(filters, (rule_count, filter_count, patches.shape[1], observed_channels)),
        w1=(w1, (rule_count, units, filter_count * observed_channels)),
        w2=(w2, (rule_count, channels, units)),
        b2=(b2, (rule_count, channels)),
        inputs=(inputs, (grid_count, cell_count, inputs.shape[2])),
        alive=(alive, (grid_count, cell_count)),
        fire=(fire, (len(fire), grid_count, cell_count)),
        noise=(noise, (len(fire) if len(noise) else 0, *states.shape)),
        patches=(patches, (cell_count, patches.shape[1])),
    )
    if grid_count % rule_count or (keeps_log and rule_count > 1):
        raise ValueError(
            f"the rule count must divide the grid count {grid_count}, and must be 1 for a gradient, got {rule_count}"
        )
    parts = choose_thread_count(grid_count, _count_work(fire, w1, w2))
    log_starts = np.zeros(grid_count + 1, np.int64)
    if keeps_log:
        firing_counts = [np.count_nonzero(fire[:, grid]) for grid in range(grid_count)]
        log_starts[1:] = np.cumsum(firing_counts + len(noise) * alive.sum(1))
    undo_log = allocate(log_starts[-1] if keeps_log else parts * cell_count, round_up_to_lanes(channels))
    log = log_starts, undo_log, np.empty(undo_log.shape, np.uint8)
    final = allocate(*states.shape)
    weights = _split_weights(channels, filters, w1, b1, w2, b2)
    options = np.float32(max_update), keeps_log
    _forward_grids(parts, states, inputs, alive, fire, noise, patches, *weights, *options, *log, final)
    # The caller may modify the output in place, so the backward pass needs a copy.
    return final.copy() if keeps_log else final, *log, final


def _backward(
    dfinal: Float32Array, states: Float32Array, filters: Float32Array, w1: Float32Array, b1: Float32Array,
    w2: Float32Array, b2: Float32Array, inputs: Float32Array, alive: BoolArray, fire: BoolArray, noise: Float32Array,
    patches: Int32Array, max_update: float, keeps_log: bool, learns_filters: bool, *saved: np.ndarray,
) -> list[Float32Array | None]:  # fmt: skip
    weights = [weight[0] for weight in _split_weights(states.shape[2], filters, w1, b1, w2, b2)]
    parts = choose_thread_count(len(states), 3 * _count_work(fire, w1, w2))
    dstates = allocate(*states.shape)
    sums = allocate_partials(parts, *weights)
    constants = inputs, alive, fire, noise, patches
    _backward_grids(parts, dfinal, states, *constants, *weights, learns_filters, *saved, dstates, *sums)
    dstate_filters, dstate_weight, dinput_filters, dinput_weight, db1, dw2, db2 = (partial.sum(0) for partial in sums)
    dfilters = np.concatenate([dstate_filters, dinput_filters], 2)[None] if learns_filters else None
    by_filter = b1.shape[1], filters.shape[1], -1
    dw1 = np.concatenate([dstate_weight.reshape(by_filter), dinput_weight.reshape(by_filter)], 2)
    return [dstates, dfilters, dw1.reshape(w1.shape), db1, dw2[None], db2, *[None] * len(constants)]


@with_kernel(_forward, _backward)
def run_steps(
    states: Tensor, filters: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, inputs: Tensor, alive: Tensor,
    fire: Tensor, noise: Tensor, patches: Tensor, max_update: float, keeps_log: bool, learns_filters: bool,
) -> Tensor:  # fmt: skip
    """Return `states` (B, N, C), which must be within ±32, after a step for each of one or more masks in `fire`.

    Args:
        states: the initial states of B grids of N cells.
        filters: the depthwise filters (R, F, K, C + I) of R rules. Each rule runs B / R consecutive grids.
        w1: the hidden layers' weights, (R, H, F × (C + I)).
        b1: their biases, (R, H).
        w2: the output layers' weights, (R, C, H).
        b2: their biases, (R, C).
        inputs: the constant channels, (B, N, I). They receive no gradient.
        alive: the alive mask, (B, N).
        fire: the masks (steps, B, N) of the cells that are alive and fire.
        noise: what each step adds to nonzero cells, (steps or 0, B, N, C). It receives no gradient.
        patches: the cell numbers (N, K) of each cell's neighborhood, with N beyond an edge. They are not checked.
        max_update: the bound to which updates are clipped.
        keeps_log: must be set if a gradient is required, which needs R = 1.
        learns_filters: must be set if `filters` requires a gradient.
    """
    finals = []
    for grid, state in enumerate(states):
        rule = grid * len(filters) // len(states)
        for step, mask in enumerate(fire[:, grid]):
            table = F.pad(torch.cat([state, inputs[grid]], 1), (0, 0, 0, 1))
            features = apply_learned_filters.reference(table, patches[mask], filters[rule])  # type: ignore[attr-defined]
            updates = F.linear(F.linear(features, w1[rule], b1[rule]).relu(), w2[rule], b2[rule])
            state = state.index_put((mask,), add_update(state[mask], updates, max_update)) * alive[grid, :, None]
            if len(noise):
                state = (state + noise[step, grid] * state.any(1, keepdim=True)).clip(-MAX_STATE, MAX_STATE)
        finals.append(state)
    return torch.stack(finals)
