"""The kernels. `cells.py` describes their planes and flags, and `launch.Constants` their compile-time constants.

They are not specialized on the grid's size, so the self-check on a small grid tests the compiled code that later runs.
"""

import triton
import triton.language as tl

from .cells import (
    ALPHA,
    INITIAL,
    MATURE,
    MAX_STATE,
    ROW_THREADS,
    SUSTAINS,
    THRESHOLD,
    TILE,
    WAS_ALIVE,
    find_survivors,
    get_block_offsets,
    get_grid_offset,
    get_region,
    load_flags,
    load_relu_mask,
    load_rows,
    load_transposed_block,
    perceive,
    pool_flags,
    reorder_columns,
    reorder_rows,
    shift_region,
    store_relu_mask,
)

# The bits of `gates`, which has one entry for each channel of each cell.
STATE_GATE = tl.constexpr(1)  # The state was neither clamped nor masked, so its gradient passes.
UPDATE_GATE = tl.constexpr(2)  # The cell fired, and its update was not clamped.


@triton.jit
def _store_survival(survival: tl.tensor, flags: tl.tensor, region: tl.tuple, TORUS: tl.constexpr) -> None:
    """Copy `flags` to `survival` for the cells that keep their stored state, and write zero for the others."""
    cell_flags = load_flags(flags, region, 0, 0, TORUS)
    survives = ((cell_flags & WAS_ALIVE) != 0) & ((pool_flags(flags, region, TORUS) & SUSTAINS) != 0)
    cells, exists = shift_region(region, 0, 0, TORUS)
    tl.store(survival + cells, tl.where(survives | ((cell_flags & INITIAL) != 0), cell_flags, 0), mask=exists)


@triton.jit(do_not_specialize=["step", "tiles_per_rule", "height", "width", "plane_size"])
def step_forward(
    step: tl.tensor, states: tl.tensor, inputs: tl.tensor, flags: tl.tensor, survival: tl.tensor, fire: tl.tensor,
    noise: tl.tensor, gates: tl.tensor, relu_masks: tl.tensor, weights: tl.tensor, transposed: tl.tensor,
    biases: tl.tensor, max_update: tl.tensor, tiles_per_rule: tl.tensor,
    height: tl.tensor, width: tl.tensor, plane_size: tl.tensor,
    C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATE: tl.constexpr, F: tl.constexpr, FILTERS: tl.constexpr,
    HAS_INPUTS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr, NOISY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Write the next plane of `states` and `flags`, and this step's plane of `survival`, `gates` and `relu_masks`.

    Unless GROWING, `flags` is a single plane, the fixed alive mask. `biases` holds N hidden and then C output biases.
    """
    tile = tl.program_id(0)
    grid_offset = get_grid_offset(tile, height, width)
    offset = step.to(tl.int64) * plane_size + grid_offset
    is_active = tile >= 0
    if GROWING:
        # A dead cell's new alpha can keep its neighbor alive, so a tile is active within two cells of a mature cell.
        halo = load_flags(flags + offset, get_region(tile, height, width, 2, 4 * TILE * TILE), 0, 0, TORUS)
        is_active = tl.max((((halo & MATURE) != 0) & ((halo & (WAS_ALIVE | INITIAL)) != 0)).to(tl.int32)) > 0
    if is_active:
        region = get_region(tile, height, width, 0, TILE * TILE)
        if GROWING:
            # Adjacent programs write equal values where their margins overlap, and each reads only what it wrote.
            margin = get_region(tile, height, width, 1, 2 * TILE * TILE)
            _store_survival(survival + offset, flags + offset, margin, TORUS)
            tl.debug_barrier()
            alive = (pool_flags(survival + offset, region, TORUS) & MATURE) != 0
        else:
            alive = load_flags(flags + grid_offset, region, 0, 0, TORUS) != 0
        cells, exists = shift_region(region, 0, 0, TORUS)
        channel = tl.arange(0, C)[None, :]
        fires = (load_flags(fire + offset, region, 0, 0, TORUS) != 0)[:, None]
        features = perceive(
            states + offset * C, inputs + grid_offset * C, survival + offset, region,
            C, F, FILTERS, HAS_INPUTS, TORUS, GROWING,
        )  # fmt: skip

        rule = (tile // tiles_per_rule).to(tl.int64)
        weights += rule * ((F + 1) * N * C)
        transposed += rule * ((F + 1) * N * C)
        biases += rule * (N + C)
        relu_masks += offset * (N // BLOCK * ROW_THREADS)
        update = tl.zeros((TILE * TILE, C), tl.float32)
        for unit in range(0, N, BLOCK):
            hidden = tl.zeros((TILE * TILE, BLOCK), tl.float32)
            for index in tl.static_range(F):
                block = tl.load(weights + get_block_offsets(index, unit, C, N, BLOCK))
                hidden = tl.dot(features[index], tl.trans(block), hidden, input_precision=PRECISION)
            hidden = reorder_columns(tl.maximum(hidden + tl.load(biases + unit + tl.arange(0, BLOCK))[None, :], 0.0))
            store_relu_mask(relu_masks, hidden > 0, cells, exists, unit, N, BLOCK)
            output_block = load_transposed_block(transposed, F, unit, C, N, BLOCK)
            update = tl.dot(hidden, output_block, update, input_precision=PRECISION)
        update += tl.load(biases + N + channel)

        state = features[0] + tl.where(fires, tl.clamp(update, -max_update, max_update), 0.0)
        is_stored = channel < STATE
        if not GROWING:
            is_stored = is_stored & alive[:, None]
        state_gate = is_stored & (tl.abs(state) <= MAX_STATE)
        update_gate = fires & (tl.abs(update) <= max_update)
        state = tl.where(is_stored, tl.clamp(state, -MAX_STATE, MAX_STATE), 0.0)
        sustains = tl.sum(tl.where(channel == ALPHA, state, 0.0), 1) > THRESHOLD
        if NOISY:
            is_nonzero = tl.max(tl.abs(state), 1) > 0
            state += load_rows(noise + offset * C, cells, exists & is_nonzero, C, C)
            state_gate &= tl.abs(state) < MAX_STATE
            state = tl.clamp(state, -MAX_STATE, MAX_STATE)

        row_offsets = cells[:, None] * C + channel
        new_gates = state_gate.to(tl.int32) * STATE_GATE + update_gate.to(tl.int32) * UPDATE_GATE
        tl.store(states + (offset + plane_size) * C + row_offsets, state, mask=exists[:, None])
        tl.store(gates + offset * C + row_offsets, new_gates.to(tl.uint8), mask=exists[:, None])
        if GROWING:
            mature = tl.sum(tl.where(channel == ALPHA, state, 0.0), 1) > THRESHOLD
            new_flags = alive.to(tl.int32) * WAS_ALIVE + sustains.to(tl.int32) * SUSTAINS + mature.to(tl.int32) * MATURE
            tl.store(flags + offset + plane_size + cells, new_flags.to(tl.uint8), mask=exists)


@triton.jit
def _gather_state_gradient(
    dfeatures: tl.tensor, survival: tl.tensor, region: tl.tuple,
    C: tl.constexpr, F: tl.constexpr, FILTERS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply the transpose of `perceive` to `dfeatures`, which is valid only for the survivors of its step."""
    total = tl.zeros((TILE * TILE, C), tl.float32)
    for k in tl.static_range(9):
        # The neighbor in whose patch this cell has position k.
        cells, _ = shift_region(region, 1 - k // 3, 1 - k % 3, TORUS)
        is_valid = find_survivors(survival, region, 1 - k // 3, 1 - k % 3, TORUS, GROWING)
        for index in tl.static_range(F):
            if FILTERS[9 * index + k] != 0:
                total += load_rows(dfeatures + index * C, cells, is_valid, C, F * C) * FILTERS[9 * index + k]
    # Through this reduction, Triton converts the layout of the sum and not of each of its terms.
    return tl.sum(total[:, :, None], 2)


@triton.jit(do_not_specialize=["step", "height", "width", "plane_size"])
def step_backward(
    step: tl.tensor, survival: tl.tensor, gates: tl.tensor, relu_masks: tl.tensor,
    dfeatures: tl.tensor, dupdates: tl.tensor, active_tiles: tl.tensor, weights: tl.tensor, transposed: tl.tensor,
    height: tl.tensor, width: tl.tensor, plane_size: tl.tensor,
    C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATE: tl.constexpr, F: tl.constexpr, FILTERS: tl.constexpr,
    HAS_INPUTS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr, NOISY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Write this step's planes of `dupdates` and `dfeatures`, which is a double buffer of two planes (cells, F·C)."""
    tile = tl.program_id(0)
    grid_offset = get_grid_offset(tile, height, width)
    offset = step.to(tl.int64) * plane_size + grid_offset
    survival += offset + plane_size
    region = get_region(tile, height, width, 0, TILE * TILE)
    survives = find_survivors(survival, region, 0, 0, TORUS, GROWING)
    is_active = tile >= 0
    if GROWING:
        is_active = tl.max(survives.to(tl.int32)) > 0
    if is_active:
        cells, exists = shift_region(region, 0, 0, TORUS)
        channel = tl.arange(0, C)[None, :]
        next_dfeatures = dfeatures + ((step + 1) % 2 * plane_size + grid_offset) * (F * C)
        gate = load_rows(gates + offset * C, cells, survives, C, C)
        dstate = _gather_state_gradient(next_dfeatures, survival + plane_size, region, C, F, FILTERS, TORUS, GROWING)
        dstate = tl.where((gate & STATE_GATE) != 0, dstate, 0.0)
        dupdate = tl.where((gate & UPDATE_GATE) != 0, dstate, 0.0)
        tl.store(dupdates + offset * C + (cells[:, None] * C + channel), dupdate, mask=exists[:, None])

        relu_masks += offset * (N // BLOCK * ROW_THREADS)
        sums = (dstate,)  # The identity's response is also the state that the update is added to.
        for _ in tl.static_range(1, F):
            sums += (tl.zeros((TILE * TILE, C), tl.float32),)
        for unit in range(0, N, BLOCK):
            is_positive = load_relu_mask(relu_masks, cells, exists, unit, N, BLOCK)
            output_block = tl.load(weights + get_block_offsets(F, unit, C, N, BLOCK))
            blocks = ()
            for index in tl.static_range(F):
                blocks += (load_transposed_block(transposed, index, unit, C, N, BLOCK),)
            dhidden = reorder_columns(tl.dot(dupdate, tl.trans(output_block), input_precision=PRECISION))
            sums = _add_products(sums, tl.where(is_positive, dhidden, 0.0), blocks, F, PRECISION)

        rows = dfeatures + (step % 2 * plane_size + grid_offset) * (F * C) + (cells[:, None] * (F * C) + channel)
        for index in tl.static_range(F):
            tl.store(rows + index * C, sums[index], mask=exists[:, None])
        tl.store(active_tiles + step * tl.num_programs(0) + tile, 1)


@triton.jit
def _add_products(
    sums: tl.tuple, left: tl.tensor, factors: tl.tuple, F: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """Return `sums[i] + left @ factors[i]` for each i below F."""
    results = ()
    for index in tl.static_range(F):
        results += (tl.dot(left, factors[index], sums[index], input_precision=PRECISION),)
    return results


@triton.jit(do_not_specialize=["height", "width"], do_not_specialize_on_alignment=["survival"])
def compute_grid_gradient(
    dgrid: tl.tensor, dfeatures: tl.tensor, survival: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATE: tl.constexpr, F: tl.constexpr, FILTERS: tl.constexpr,
    HAS_INPUTS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr, NOISY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Write the gradient of the initial grid. `survival` is the first step's survival mask."""
    offset = get_grid_offset(tl.program_id(0), height, width)
    region = get_region(tl.program_id(0), height, width, 0, TILE * TILE)
    cells, exists = shift_region(region, 0, 0, TORUS)
    dfeatures += offset * (F * C)
    dstate = _gather_state_gradient(dfeatures, survival + offset, region, C, F, FILTERS, TORUS, GROWING)
    tl.store(dgrid + offset * C + (cells[:, None] * C + tl.arange(0, C)[None, :]), dstate, mask=exists[:, None])


@triton.jit(do_not_specialize=["steps", "tile_count", "height", "width", "plane_size"])
def compute_weight_gradients(
    dweights: tl.tensor, dbiases: tl.tensor, states: tl.tensor, inputs: tl.tensor, survival: tl.tensor,
    dupdates: tl.tensor, active_tiles: tl.tensor, weights: tl.tensor, biases: tl.tensor,
    steps: tl.tensor, tile_count: tl.tensor, height: tl.tensor, width: tl.tensor, plane_size: tl.tensor,
    C: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, STATE: tl.constexpr, F: tl.constexpr, FILTERS: tl.constexpr,
    HAS_INPUTS: tl.constexpr, TORUS: tl.constexpr, GROWING: tl.constexpr, NOISY: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Each program accumulates in registers, for one block of hidden units, a subset of all steps' active tiles.

    The hidden layer is recomputed as (units, cells), so that the sums over cells need not transpose it.
    """
    unit = tl.program_id(1) * BLOCK
    blocks = ()
    sums = ()
    for index in tl.static_range(F):
        blocks += (tl.load(weights + get_block_offsets(index, unit, C, N, BLOCK)),)
        sums += (tl.zeros((BLOCK, C), tl.float32),)
    output_block = tl.load(weights + get_block_offsets(F, unit, C, N, BLOCK))
    hidden_bias = tl.load(biases + unit + tl.arange(0, BLOCK))[:, None]
    doutput = tl.zeros((BLOCK, C), tl.float32)
    dhidden_bias = tl.zeros((BLOCK,), tl.float32)
    dupdate_sum = tl.zeros((TILE * TILE, C), tl.float32)
    item = tl.program_id(0)
    while item < steps * tile_count:
        if tl.load(active_tiles + item) != 0:
            grid_offset = get_grid_offset(item % tile_count, height, width)
            offset = (item // tile_count).to(tl.int64) * plane_size + grid_offset
            region = get_region(item % tile_count, height, width, 0, TILE * TILE)
            cells, exists = shift_region(region, 0, 0, TORUS)
            dupdate = load_rows(dupdates + offset * C, cells, exists, C, C)
            features = perceive(
                states + offset * C, inputs + grid_offset * C, survival + offset, region,
                C, F, FILTERS, HAS_INPUTS, TORUS, GROWING,
            )  # fmt: skip
            hidden = tl.zeros((BLOCK, TILE * TILE), tl.float32)
            reordered = ()
            for index in tl.static_range(F):
                hidden = tl.dot(blocks[index], tl.trans(features[index]), hidden, input_precision=PRECISION)
                reordered += (reorder_rows(features[index]),)
            hidden = tl.maximum(hidden + hidden_bias, 0.0)
            dhidden = tl.where(hidden > 0, tl.dot(output_block, tl.trans(dupdate), input_precision=PRECISION), 0.0)
            dhidden_bias += tl.sum(dhidden, 1)
            dupdate_sum += dupdate
            doutput = tl.dot(reorder_columns(hidden), reorder_rows(dupdate), doutput, input_precision=PRECISION)
            sums = _add_products(sums, reorder_columns(dhidden), reordered, F, PRECISION)
        item += tl.num_programs(0)

    dweights += tl.program_id(0).to(tl.int64) * ((F + 1) * N * C)
    dbiases += tl.program_id(0) * (N + C)
    for index in tl.static_range(F):
        tl.store(dweights + get_block_offsets(index, unit, C, N, BLOCK), sums[index])
    tl.store(dweights + get_block_offsets(F, unit, C, N, BLOCK), doutput)
    tl.store(dbiases + unit + tl.arange(0, BLOCK), dhidden_bias)
    if unit == 0:
        tl.store(dbiases + N + tl.arange(0, C), tl.sum(dupdate_sum, 0))
