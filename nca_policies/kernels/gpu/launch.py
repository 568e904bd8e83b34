"""The memory layout of a rollout for the kernels, and their launch."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from nca_envs.grid.physics import Physics, dilate_mask
from nca_envs.morphogenesis import dynamics

from . import cells, kernels

_OPTIONS = {"enable_fp_fusion": True}
# With at most this many features per cell, a register limit lets five step programs share a multiprocessor.
_MAX_LIMITED_FEATURES = 64
_STEP_REGISTERS = 96
_WEIGHT_WARPS = 8
# The number of programs that sum weight gradients. It is prime, so that each visits every tile in some step.
_WEIGHT_PROGRAM_COUNT = 263
# The minimum dimension of a tensor-core product.
_MIN_DOT_SIZE = 16
# The maximum hidden units that a program holds at once, and the maximum weights, which must fit in shared memory.
_MAX_STEP_UNITS = 64
_MAX_WEIGHT_UNITS = 128
_MAX_BLOCK_WEIGHTS = 10240
# By BLOCK, the word that holds one thread's bits of a cell's ReLU mask.
_WORD_DTYPES = {16: torch.int8, 32: torch.int8, 64: torch.int16}


class Network(NamedTuple):
    """K rules, each of which applies fixed 3×3 filters to every channel, and then two layers with a ReLU between."""

    filters: tuple[float, ...]  # F filters of nine weights each, row by row. The first is the identity.
    hidden_weight: Tensor  # (K, units, F · channels), by filter and then by channel.
    hidden_bias: Tensor  # (K, units)
    out_weight: Tensor  # (K, channels, units)
    out_bias: Tensor  # (K, channels)


class Constants(NamedTuple):
    """The constants that the kernels are compiled for, in the order in which they take them."""

    C: int  # The observed channels, padded to a power of two.
    N: int  # The hidden units, padded to whole blocks.
    BLOCK: int  # The hidden units per block.
    STATE: int  # The number of state channels. Inputs and padding follow.
    F: int  # The number of filters.
    FILTERS: tuple[float, ...]
    HAS_INPUTS: bool
    TORUS: bool
    GROWING: bool  # Whether the physics is `GrowingPhysics`. Otherwise its alive mask is fixed.
    NOISY: bool
    PRECISION: str


def _choose_block_size(units: int, weights_per_unit: int) -> int:
    """Return the hidden units per program of `compute_weight_gradients`."""
    block = max(_MIN_DOT_SIZE, min(triton.next_power_of_2(units), _MAX_WEIGHT_UNITS))
    while block > _MIN_DOT_SIZE and block * weights_per_unit > _MAX_BLOCK_WEIGHTS:
        block //= 2
    return block


def _choose_constants(network: Network, input_channels: int, physics: Physics, precision: str) -> Constants:
    _, channels, units = network.out_weight.shape
    filter_count = len(network.filters) // 9
    padded_channels = max(_MIN_DOT_SIZE, triton.next_power_of_2(channels))
    block = _choose_block_size(units, (filter_count + 1) * padded_channels)
    return Constants(
        C=padded_channels,
        N=math.ceil(units / block) * block,
        BLOCK=min(block, _MAX_STEP_UNITS),
        STATE=channels - input_channels,
        F=filter_count,
        FILTERS=network.filters,
        HAS_INPUTS=input_channels > 0,
        TORUS=physics.torus,
        GROWING=not physics.has_fixed_mask,
        NOISY=physics.state_noise > 0,
        PRECISION=precision,
    )


def _choose_step_options(constants: Constants) -> dict[str, int]:
    """Return Triton's launch options for the kernels of a step."""
    is_small = constants.F * constants.C <= _MAX_LIMITED_FEATURES and constants.PRECISION == "tf32"
    return {**_OPTIONS, "num_warps": 4, "num_stages": 1} | ({"maxnreg": _STEP_REGISTERS} if is_small else {})


def run_rollout(
    grid: Tensor, inputs: Tensor, network: Network, fire: Tensor, normals: Tensor | None, physics: Physics,
    precision: str,
) -> Tensor:  # fmt: skip
    """Return `grid` (B, C, H, W) after one step for each mask of `fire` (steps, B, 1, H, W), with steps ≥ 1.

    Each of the K rules of `network` updates B ÷ K consecutive grids. A gradient requires K = 1, and `inputs`
    (B, I, H, W) get none. `normals` (steps, B, C, H, W) are standard normal samples if `physics` has state noise.
    `precision` is "tf32", or "tf32x3" for three TF32 products, which have float32's accuracy.
    """
    constants = _choose_constants(network, inputs.shape[1], physics, precision)
    _, channels, units = network.out_weight.shape
    channel_padding, unit_padding = (0, constants.C - channels), (0, constants.N - units)
    by_filter = network.hidden_weight.unflatten(2, (-1, channels)).transpose(1, 2)
    weights = F.pad(torch.cat([by_filter, network.out_weight.mT[:, None]], 1), channel_padding + unit_padding)
    biases = torch.cat([F.pad(network.hidden_bias, unit_padding), F.pad(network.out_bias, channel_padding)], 1)
    unused = biases.detach()
    input_rows = _convert_to_rows(inputs, constants.C, start=constants.STATE) if constants.HAS_INPUTS else unused
    noise = unused if normals is None else _convert_to_rows(normals * physics.state_noise, constants.C)
    alive = None if constants.GROWING else physics.alive(grid.detach(), inputs).expand_as(grid[:, :1])
    planes = input_rows, _convert_to_bytes(fire), noise, None if alive is None else _convert_to_bytes(alive)
    return _TritonRollout.apply(grid, weights.contiguous(), biases, *planes, physics.max_update, constants)


def _convert_to_rows(grids: Tensor, size: int, start: int = 0) -> Tensor:
    """Return (..., C, H, W) as (..., H, W, size), with its channels from `start` on and zeros around them."""
    return F.pad(grids.movedim(-3, -1), (start, size - start - grids.shape[-3])).contiguous()


def _convert_to_bytes(mask: Tensor) -> Tensor:
    """Return a copy of `mask`. A view could be unaligned, for which Triton would compile another kernel."""
    return mask.bool().to(torch.uint8, memory_format=torch.contiguous_format)


def _transpose_weights(weights: Tensor) -> Tensor:
    """Return (K, F + 1, N, C) as (K, F + 1, C, N), with the hidden units in the order of `cells.reorder_columns`."""
    return weights.unflatten(2, (-1, cells.ROW_THREADS.value, 2)).permute(0, 1, 5, 2, 4, 3).contiguous()


def _launch_steps(kernel: Any, tile_count: int, steps: Iterable[int], *arguments: Any, **options: int) -> None:
    """Launch `kernel` for each step. Triton's dispatch costs more than a step, so only the first step uses it."""
    launch = None
    for step in steps:
        if launch is not None:
            launch(step, *arguments)
            continue
        compiled = kernel[(tile_count,)](step, *arguments, **options)
        if arguments[0].is_cuda:  # The interpreter compiles nothing.
            launch = functools.partial(compiled[(tile_count, 1, 1)], stream=torch.cuda.current_stream().cuda_stream)
            # The launcher queries the driver about each tensor, but not about an address.
            arguments = tuple(value.data_ptr() if isinstance(value, Tensor) else value for value in arguments)


class _TritonRollout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grid: Tensor, weights: Tensor, biases: Tensor, inputs: Tensor, fire: Tensor, noise: Tensor,
        alive: Tensor | None, max_update: float, constants: Constants,
    ) -> Tensor:  # fmt: skip
        steps = len(fire)
        batch, _, height, width = grid.shape
        tile_count = batch * math.ceil(height / cells.TILE.value) * math.ceil(width / cells.TILE.value)
        extent = height, width, batch * height * width
        states = grid.new_empty(steps + 1, batch, height, width, constants.C)
        states[0] = _convert_to_rows(grid, constants.C)
        if alive is None:
            # The extra last plane of `survival` represents the loss, which depends on every cell.
            flags, survival = (fire.new_zeros(steps + extra, batch, height, width) for extra in (1, 2))
            flags[0] = dynamics.get_mature_mask(grid)[:, 0] * cells.MATURE.value + cells.INITIAL.value
        else:
            flags = survival = alive
        gates = fire.new_empty(steps, batch, height, width, constants.C)
        word_count = constants.N // constants.BLOCK * cells.ROW_THREADS.value
        relu_masks = fire.new_empty(steps, batch, height, width, word_count, dtype=_WORD_DTYPES[constants.BLOCK])
        transposed = _transpose_weights(weights)

        planes = states, inputs, flags, survival, fire, noise, gates, relu_masks
        arguments = *planes, weights, transposed, biases, max_update, tile_count // len(weights), *extent, *constants
        options = _choose_step_options(constants)
        _launch_steps(kernels.step_forward, tile_count, range(steps), *arguments, **options)

        final = states[steps, ..., : constants.STATE].movedim(-1, 1)
        if alive is None:
            sustained = dilate_mask(flags[steps] & cells.SUSTAINS.value != 0, torus=constants.TORUS)
            survivors = sustained & (flags[steps] & cells.WAS_ALIVE.value != 0)
            survival[steps] = survivors
            survival[steps + 1].fill_(1)
            final = torch.where(survivors[:, None], final, 0)
        ctx.save_for_backward(states, inputs, survival, gates, relu_masks, weights, transposed, biases)
        ctx.launch_parameters = tile_count, extent, constants
        return final.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the GPU kernels have no second derivative; use float64, the CPU, or torch.func")
        states, inputs, survival, gates, relu_masks, weights, transposed, biases = ctx.saved_tensors
        tile_count, extent, constants = ctx.launch_parameters
        steps = len(gates)
        dfeatures = states.new_zeros(2, *states.shape[1:-1], constants.F * constants.C)
        dfeatures[steps % 2, ..., : constants.STATE] = dout.movedim(1, -1)
        dupdates = torch.empty_like(states[1:])
        active_tiles = survival.new_zeros(steps * tile_count)

        planes = survival, gates, relu_masks, dfeatures, dupdates, active_tiles
        arguments = *planes, weights, transposed, *extent, *constants
        options = _choose_step_options(constants)
        _launch_steps(kernels.step_backward, tile_count, reversed(range(steps)), *arguments, **options)

        dgrid = None
        if ctx.needs_input_grad[0]:
            rows = torch.empty_like(states[0])
            first_survival = survival[1] if constants.GROWING else survival
            launch = kernels.compute_grid_gradient[(tile_count,)]
            launch(rows, dfeatures, first_survival, *extent[:2], *constants, **_OPTIONS)
            dgrid = rows[..., : constants.STATE].movedim(-1, 1)

        program_count = min(_WEIGHT_PROGRAM_COUNT, steps * tile_count)
        dweights = weights.new_empty(program_count, *weights.shape)
        dbiases = biases.new_empty(program_count, *biases.shape)
        operands = states, inputs, survival, dupdates, active_tiles, weights, biases
        constants = constants._replace(BLOCK=_choose_block_size(constants.N, (constants.F + 1) * constants.C))
        launch = kernels.compute_weight_gradients[(program_count, constants.N // constants.BLOCK)]
        launch(
            dweights, dbiases, *operands, steps, tile_count, *extent, *constants, **_OPTIONS, num_warps=_WEIGHT_WARPS
        )
        return dgrid, dweights.sum(0), dbiases.sum(0), None, None, None, None, None, None
