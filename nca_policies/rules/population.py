"""A rollout in which each grid has its own weights."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.utils import vector_to_parameters

from nca_envs.interfaces import IndexArray
from nca_envs.jit.threads import choose_thread_count, run_parallel

from ..copying import copy_module
from ..kernels.backend import Backend, as_array, select_backend
from ..kernels.grouped import GroupedLayer, apply_grouped_mlp, make_grouped_layer
from ..kernels.population_rollout import run_population_steps
from . import fixed_mask_rollout, gpu_rollout, sparse_rollout
from .base import Rule
from .growing import GrowingRule
from .rollout import Rollout

_LAYER_NAMES = ("hidden.weight", "hidden.bias", "out.weight", "out.bias")
# With fewer cells per thread, a sparse step spends most of its time in Python, which holds the GIL.
_MIN_CELLS_PER_THREAD = 2**15


class RulePopulation(Rule):
    """K copies of `rule`. In `rollout`, which takes K grids and has no gradient, grid k has `parameter_vectors[k]`.

    The rollout runs on `rule`'s device, and its result is on the device of the given grids.

    Args:
        rule: the architecture. It is not modified, and its own weights are ignored.
        parameter_vectors: (K, P), each row in the layout of `parameters_to_vector(rule.parameters())`.
    """

    def __init__(self, rule: Rule, parameter_vectors: Tensor) -> None:
        super().__init__(rule.channels, max_update=rule.max_update)
        self.rule = rule
        self.parameter_vectors = parameter_vectors.detach().to(next(rule.parameters()))
        self.input_channels = rule.input_channels
        self.dimensions = rule.dimensions
        self.physics = rule.physics

    @torch.no_grad()
    def _run_rollout(self, rollout: Rollout) -> Tensor:
        rule = self.rule
        vectors = self.parameter_vectors
        if len(rollout.grid) != len(vectors):
            raise ValueError(f"`grid` must have one grid per parameter vector, {len(vectors)}, got {len(rollout.grid)}")
        grid_device = rollout.grid.device
        rollout = dataclasses.replace(rollout, grid=rollout.grid.to(vectors), inputs=rollout.inputs.to(vectors))
        if type(rule) is GrowingRule and rollout.physics.torus == rule.torus:
            if rule.runs_on_triton(rollout):
                return gpu_rollout.run_population(rule, vectors, rollout).to(grid_device)
            # A custom perception may have parameters, or mix the cells of different grids.
            if isinstance(rule.perception, str) and select_backend(vectors) is Backend.NUMBA:
                filters = rule.get_filters()
                if filters is None:
                    if sparse_rollout.can_run(rollout):
                        return _run_sparse_on_threads(rule, vectors, rollout)
                else:
                    weights = _split_vectors(rule, vectors)
                    filters = weights.get("filters", filters.expand(len(vectors), *filters.shape))
                    if sparse_rollout.can_run(rollout) and not rollout.physics.state_noise:
                        return _run_fused(rule, filters, weights, rollout)
                    if fixed_mask_rollout.can_run_fused(rollout):
                        network = fixed_mask_rollout.FilterNetwork(filters, *(weights[name] for name in _LAYER_NAMES))
                        return fixed_mask_rollout.run_fused(network, rollout)
        return _run_one_by_one(rule, vectors, rollout).to(grid_device)


def _split_vectors(rule: Rule, vectors: Tensor) -> dict[str, Tensor]:
    """Return the parameters of `rule` by name, as views of `vectors` (K, P) with a leading axis of K."""
    shapes = {name: parameter.shape for name, parameter in rule.named_parameters()}
    columns = vectors.split([shape.numel() for shape in shapes.values()], 1)
    return {name: part.unflatten(1, shapes[name]) for name, part in zip(shapes, columns, strict=True)}


def _select_grids(rollout: Rollout, grids: slice) -> Rollout:
    fire, noise = (None if samples is None else samples[:, grids] for samples in (rollout.fire, rollout.noise))
    return dataclasses.replace(rollout, grid=rollout.grid[grids], inputs=rollout.inputs[grids], fire=fire, noise=noise)


def _run_one_by_one(rule: Rule, vectors: Tensor, rollout: Rollout) -> Tensor:
    """Return the final grids from the rule's own rollout. This is the reference for the other paths."""
    member = copy_module(rule)
    final_grids = []
    for index, vector in enumerate(vectors):
        vector_to_parameters(vector, member.parameters())
        final_grids.append(member._run_rollout(_select_grids(rollout, slice(index, index + 1))))
    return torch.cat(final_grids)


def _make_layers(weights: dict[str, Tensor]) -> list[GroupedLayer]:
    return [make_grouped_layer(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in ("hidden", "out")]


def _run_fused(rule: GrowingRule, filters: Tensor, weights: dict[str, Tensor], rollout: Rollout) -> Tensor:
    """Return the final grids under Growing NCA's physics, for a linear perception `filters` (K, F, patch, channels)."""
    grid, physics = rollout.grid, rollout.physics
    observations = torch.cat([grid, rollout.inputs], 1).contiguous()
    fire = as_array(rollout.get_fire_masks(slice(0, rollout.steps), grid).flatten(2))
    # The 2-D Sobel filters have their own kernel, which rounds differently.
    filter_array = None if (rule.perception, rule.dimensions) == ("sobel", 2) else as_array(filters)
    first, second = _make_layers(weights)
    run_population_steps(
        observations.numpy(), grid.shape[1], fire, filter_array, first, second,
        max_update=physics.max_update, torus=physics.torus,
    )  # fmt: skip
    return observations[:, : grid.shape[1]]


def _run_sparse_on_threads(rule: GrowingRule, vectors: Tensor, rollout: Rollout) -> Tensor:
    """Give each thread a share of the grids, so that the index kernels also run in parallel."""
    part_work = _MIN_CELLS_PER_THREAD * rollout.steps * vectors.shape[1]
    part_count = choose_thread_count(min(len(vectors), rollout.grid[:, 0].numel() // _MIN_CELLS_PER_THREAD), part_work)
    # Threads would draw from the generator in an arbitrary order.
    if part_count == 1 or rollout.fire is None or rollout.physics.state_noise:
        return _run_sparse(rule, vectors, rollout)
    final_grids = torch.empty_like(rollout.grid)

    @torch.no_grad()  # The mode is local to a thread.
    def run_part(part: int) -> None:
        grids = slice(len(vectors) * part // part_count, len(vectors) * (part + 1) // part_count)
        final_grids.numpy()[grids] = _run_sparse(rule, vectors[grids], _select_grids(rollout, grids)).numpy()

    run_parallel(run_part, part_count, part_work)
    return final_grids


def _run_sparse(rule: GrowingRule, vectors: Tensor, rollout: Rollout) -> Tensor:
    """Return the final grids for a nonlinear perception, which runs in torch on the firing cells of all grids."""
    layers = _make_layers(_split_vectors(rule, vectors))

    def update(states: Tensor, patches: Tensor, row_starts: IndexArray) -> Tensor:
        return torch.from_numpy(apply_grouped_mlp(rule._perceive(states, patches), row_starts, *layers))

    return sparse_rollout.run(update, rollout, per_grid=True)
