"""The Growing NCA rollout on the Triton backend, and the check that decides whether a device may use it."""

import contextlib
import copy
import dataclasses
import functools
import importlib.util
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nca_envs.grid.physics import FixedMaskPhysics, Physics
from nca_envs.morphogenesis.dynamics import ALPHA
from nca_envs.morphogenesis.physics import GrowingPhysics

from ..kernels.backend import Backend, select_backend
from .perception import LEARNED, LINEAR_FILTERS
from .rollout import Rollout

# The module that defines this class imports this one.
GrowingRule = Any
_Case = tuple[GrowingRule, Rollout, Tensor]

# Older GPUs lack the shared memory, and the tensor cores for TF32.
_MIN_CAPABILITY = (8, 0)
# The self-check's relative tolerance. Its products are exact in TF32, so only float32 sums round.
_TOLERANCE = 1e-4
# Without a gradient, the states of at most this many steps, and of about this many cells, are stored at once.
_NO_GRAD_CHUNK_STEPS = 64
_NO_GRAD_CHUNK_CELLS = 2**24
# The index of a cell in its own patch.
_PATCH_CENTER = 4

_self_check_results: dict[tuple[object, ...], bool] = {}


def can_run(rule: GrowingRule, rollout: Rollout) -> bool:
    """Return whether the kernels compute this rollout. Their first use on a device is checked, and may warn."""
    grid = rollout.grid
    physics = rollout.physics
    is_supported = (
        select_backend(grid, rollout.inputs, *rule.parameters()) is Backend.TRITON
        and rule.perception in (*LINEAR_FILTERS, LEARNED)
        and rule.dimensions == 2
        and (physics.has_fixed_mask or (type(physics) is GrowingPhysics and grid.shape[1] > ALPHA))
        and rollout.steps > 0
        and grid.shape[0] > 0
        and min(grid.shape[2:]) >= 2  # A torus is wrapped only once.
        and not rollout.inputs.requires_grad
    )
    if not is_supported:
        return False
    # Everything that the kernels are specialized on.
    sizes = rule.out.weight.shape, grid.shape[1], physics.torus, physics.state_noise > 0, _get_precision()
    key = (grid.device, rule.perception, physics.has_fixed_mask, *sizes)
    if key not in _self_check_results:
        fault = _find_device_fault(grid.device) or _kernel_fault(rule, rollout)
        _self_check_results[key] = fault is None
        if fault is not None:
            _warn_once(f"Rollouts on {grid.device} use the reference implementation, which is slower, because {fault}.")
    return _self_check_results[key]


def run(rule: GrowingRule, rollout: Rollout) -> Tensor:
    """Return the rollout's final grid, computed by the kernels."""
    return _run_rules(rule, {name: value[None] for name, value in rule.named_parameters()}, rollout)


@torch.no_grad()
def run_population(rule: GrowingRule, parameter_vectors: Tensor, rollout: Rollout) -> Tensor:
    """Return the final grids under K sets of `rule`'s parameters, each of which updates B ÷ K consecutive grids.

    Each row of `parameter_vectors` (K, P) is laid out as `parameters_to_vector(rule.parameters())`. `can_run` must
    have accepted `rule` and `rollout`.
    """
    if len(rollout.grid) % len(parameter_vectors):
        raise ValueError(
            f"the batch size must be a multiple of the {len(parameter_vectors)} `parameter_vectors`, "
            f"got {len(rollout.grid)}"
        )
    shapes = {name: value.shape for name, value in rule.named_parameters()}
    columns = parameter_vectors.to(rollout.grid).split([shape.numel() for shape in shapes.values()], 1)
    parameters = {name: part.unflatten(1, shapes[name]) for name, part in zip(shapes, columns, strict=True)}
    return _run_rules(rule, parameters, rollout)


def _run_rules(rule: GrowingRule, parameters: dict[str, Tensor], rollout: Rollout) -> Tensor:
    """Return the final grids. `parameters` are those of `rule` by name, with a leading axis of K rules."""
    from ..kernels.gpu import launch

    filters, hidden_weight = _express_as_filters(rule, parameters)
    other_tensors = (parameters[name] for name in ("hidden.bias", "out.weight", "out.bias"))
    network = launch.Network(filters, hidden_weight, *other_tensors)
    grid = rollout.grid
    chunk_steps = rollout.steps
    if not torch.is_grad_enabled():
        chunk_steps = min(_NO_GRAD_CHUNK_STEPS, math.ceil(_NO_GRAD_CHUNK_CELLS / grid[:, 0].numel()))
    # Triton launches on the current device.
    with torch.cuda.device(grid.device) if grid.is_cuda else contextlib.nullcontext():
        for start in range(0, rollout.steps, chunk_steps):
            steps = slice(start, min(start + chunk_steps, rollout.steps))
            fire = rollout.get_fire_masks(steps, grid)
            normals = rollout.get_noise(steps) if rollout.physics.state_noise else None
            grid = launch.run_rollout(grid, rollout.inputs, network, fire, normals, rollout.physics, _get_precision())
    return grid


def _express_as_filters(rule: GrowingRule, parameters: dict[str, Tensor]) -> tuple[tuple[float, ...], Tensor]:
    """Return the `filters` and the `hidden_weight` of the `launch.Network` that equals `rule` with `parameters`."""
    weight = parameters["hidden.weight"]
    filters = LINEAR_FILTERS["patch" if rule.perception == LEARNED else rule.perception][2]
    if rule.perception == LEARNED:
        # Learned filters and the hidden layer are both linear, so their product is one layer on the raw patch.
        by_filter = weight.unflatten(2, (-1, 1, rule.channels))
        weight = (by_filter * parameters["filters"][:, None]).sum(2).flatten(2)
    if rule.perception in ("patch", LEARNED):  # The kernels require the identity as the first filter.
        filters = np.roll(filters, -_PATCH_CENTER, 0)
        weight = weight.roll(-_PATCH_CENTER * rule.channels, 2)
    return tuple(filters.flatten().tolist()), weight


def estimate_memory(rule: GrowingRule, cell_count: int, steps: int) -> int:
    """Return the approximate peak memory in bytes of a rollout with state noise, and of its backward pass."""
    padded_channels = max(16, 1 << (rule.channels - 1).bit_length())
    # Three float32 values for each channel: a state, and its gradient or two copies of its noise. Then the masks.
    bytes_per_cell = 13 * padded_channels + math.ceil(rule.hidden.out_features / 4) + 16
    return cell_count * (steps + 8) * bytes_per_cell


def _get_precision() -> str:
    """Return the dot precision. The kernels replace convolutions, so they follow torch's setting, TF32 by default."""
    return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "tf32x3"  # type: ignore[attr-defined]


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=7)


def _find_device_fault(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _MIN_CAPABILITY:
        return f"this GPU is sm_{major}{minor}, and the kernels need sm_80"
    return None


def _kernel_fault(rule: GrowingRule, rollout: Rollout) -> str | None:
    """Return why the kernels fail a comparison with the reference, for this rule's sizes and physics, or None."""
    with torch.inference_mode(False), torch.enable_grad():
        case = _make_exact_case(rule, rollout)
        expected = _compute_results(case, "cpu", torch.float64, lambda rule, rollout: rollout.run_reference(rule))
        try:
            actual = _compute_results(case, rollout.grid.device, torch.float32, run)
        except torch.OutOfMemoryError:  # It is transient, so it must not be cached, and the reference needs more.
            raise
        except Exception as error:  # A compiler or a driver can raise anything, and the reference still works.
            reason = str(error).strip().splitlines() or [""]
            return f"the kernels failed with {type(error).__name__}: {reason[-1][:200]}"
    for result, reference in zip(actual, expected, strict=True):
        if not (result - reference).norm() <= _TOLERANCE * reference.norm():
            return "the kernels' results differ from the reference's"
    return None


def _make_exact_case(rule: GrowingRule, template: Rollout) -> _Case:
    """Return a rule, a two-step rollout over an edge and across tiles, and a gradient for its final grid.

    Rounding can move a value across a ReLU, a clamp or the alpha threshold, which changes gradients by several percent.
    So every factor is a small integer times a power of two, which TF32 represents exactly. An update has too many bits
    to be a factor in a later step, so each of the two grids fires in only one step.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, device="cpu", dtype=torch.float32)

    rule = copy.deepcopy(rule).cpu().requires_grad_()
    alpha = min(ALPHA, template.grid.shape[1] - 1)  # Under a fixed mask, any channel will do.
    with torch.no_grad():
        for layer in (rule.hidden, rule.out):
            scale = 2.0 ** -round(math.log2(layer.in_features) / 2)
            layer.weight[:] = scale * (2 * sample_integers(0, 1, *layer.weight.shape) - 1)
            layer.bias[:] = scale * sample_integers(-1, 1, *layer.bias.shape)
        if rule.perception == LEARNED:
            rule.filters[:] = sample_integers(-1, 1, *rule.filters.shape) / 2
        # Large alpha updates of both signs, so that cells die, cells are born, and `max_update` clamps.
        rule.out.weight[alpha] = 8 * scale * (-1) ** torch.arange(rule.out.in_features, device="cpu")

    steps = batch_size = 2
    spatial_shape = 7, 11
    grid = sample_integers(-2, 2, batch_size, template.grid.shape[1], *spatial_shape) / 2
    grid[:, alpha] = 0
    grid[:, alpha, :2, 4:] = 0.5
    inputs = sample_integers(-2, 2, batch_size, template.inputs.shape[1], *spatial_shape) / 2
    fire = sample_integers(0, 2, steps, batch_size, 1, *spatial_shape) > 0
    # Isolated cells, whose neighbors do not fire, so that one update can kill them.
    grid[:, alpha, 4, 1::3] = 0.5
    fire[..., 3:6, :] = False
    fire[..., 4, 1::3] = True
    fire[0, 1] = fire[1, 0] = False
    noise = sample_integers(-1, 1, steps, *grid.shape)
    # No multiple of a power of two equals `max_update`, where the clamp's gradient is ambiguous.
    state_noise = 0.5 if template.physics.state_noise else 0.0
    physics_class: type[Physics] = GrowingPhysics
    if template.physics.has_fixed_mask:
        physics_class = FixedMaskPhysics if inputs.shape[1] else Physics
    physics = physics_class(max_update=0.7, torus=template.physics.torus, state_noise=state_noise)
    return rule, Rollout(grid, inputs, steps, physics, fire, noise, None), sample_integers(-2, 2, *grid.shape)


def _compute_results(
    case: _Case, device: torch.device | str, dtype: torch.dtype, run_rollout: Callable[[GrowingRule, Rollout], Tensor]
) -> list[Tensor]:
    """Return the final grid, and the gradients of the initial grid and of each parameter."""
    rule, rollout, final_gradient = case
    rule = copy.deepcopy(rule).to(device, dtype)
    grid = rollout.grid.to(device, dtype, copy=True).requires_grad_()
    final = run_rollout(rule, dataclasses.replace(rollout, grid=grid, inputs=rollout.inputs.to(device, dtype)))
    gradients = torch.autograd.grad(final, [grid, *rule.parameters()], final_gradient.to(final))
    return [result.detach().cpu().double() for result in (final, *gradients)]
