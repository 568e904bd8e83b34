"""The Triton kernels compared with dense rollouts in float64: python -m tests.policies.triton_cases

On the CPU it needs TRITON_INTERPRET=1, which Triton reads as it is imported. So the tests run it as a process.
"""

import json
import sys
from unittest import mock

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nca_envs import FixedMaskPhysics, GrowingPhysics, Physics
from nca_policies import GrowingRule
from nca_policies.kernels.backend import Backend
from nca_policies.rules import gpu_rollout
from nca_policies.rules.rollout import Rollout
from tests.oracles.morphogenesis import run_dense_world_rollout

ONE_TILE = {"spatial_shape": (5, 7)}
CASES = {
    "odd sizes and clipped updates": {
        "channels": 5,
        "hidden": 13,
        "spatial_shape": (9, 11),
        "batch": 2,
        "max_update": 0.05,
    },
    "clamped states": {"channels": 6, "scale": 2.0, **ONE_TILE},
    "inputs and several blocks of units": {"channels": 18, "inputs": 2, "hidden": 150, **ONE_TILE},
    "a tiny torus": {"torus": True, "spatial_shape": (2, 3), "density": 0.5},
    "noise at the clamp": {"channels": 6, "noise": 3.0, "scale": 2.0, **ONE_TILE},
    "a noisy torus": {"channels": 7, "inputs": 1, "torus": True, "noise": 0.05, "spatial_shape": (7, 18)},
    "no alive mask": {"channels": 3, "physics_class": Physics, "spatial_shape": (9, 5)},
    "a noisy fixed mask": {"inputs": 2, "physics_class": FixedMaskPhysics, "noise": 0.1, "batch": 2, **ONE_TILE},
    "a Laplacian on a torus": {"perception": "laplacian", "physics_class": Physics, "torus": True, **ONE_TILE},
    "learned filters": {"perception": "learned", "inputs": 2, "physics_class": FixedMaskPhysics, **ONE_TILE},
    "the raw patch": {"channels": 5, "perception": "patch", **ONE_TILE},
}


def compare(
    device,
    channels=16,
    inputs=0,
    hidden=32,
    spatial_shape=(7, 11),
    batch=1,
    density=0.04,
    scale=0.1,
    max_update=32,
    torus=False,
    noise=0,
    perception="sobel",
    physics_class=GrowingPhysics,
):
    """Return the largest relative difference in states and gradients, whether kernels ran, and the largest state."""
    torch.manual_seed(1)
    rule = GrowingRule(channels, hidden=hidden, perception=perception)
    rule.input_channels, rule.torus = inputs, torus
    for parameter in (rule.hidden.bias, rule.out.weight, rule.out.bias):
        torch.nn.init.normal_(parameter, std=scale)
    if perception == "learned":
        torch.nn.init.normal_(rule.filters, std=0.3)
    if scale > 1:  # Such weights would kill every cell at once.
        rule.out.weight.data[3] = 0
        rule.out.bias.data[3] = 1
    grid, input_grid = (torch.randn(batch, channels, *spatial_shape) * 0.3).split([channels - inputs, inputs], 1)
    if physics_class is GrowingPhysics:
        grid[:, 3] = (torch.rand(batch, *spatial_shape) < density) * 0.15
        grid[:, 3, 0, -1] = 1  # Life at a corner, where the edges matter most.
    fire, normals = torch.rand(3, batch, 1, *spatial_shape) < 0.6, torch.randn(3, *grid.shape)
    final_gradient = torch.randn_like(grid)

    def get_results(final, start):
        gradients = torch.autograd.grad(final, [start, *rule.parameters()], final_gradient.to(final))
        return [result.detach().cpu().double() for result in (final, *gradients)]

    physics = physics_class(max_update=max_update, torus=torus, state_noise=noise)
    options = {"physics": physics, "fire": fire, "noise": normals if noise else None}
    rule.double()
    start = grid.double().requires_grad_()
    if perception == "sobel" and physics_class is GrowingPhysics:
        noise_values = noise * normals.double()
        final = run_dense_world_rollout(rule, start, input_grid.double(), fire, noise_values, max_update, torus)
    else:  # In float64, this is the reference implementation.
        final = rule.rollout(start, 3, inputs=input_grid.double(), **options)
    expected = get_results(final, start)

    rule.to(device, torch.float32)
    start = grid.to(device).requires_grad_()
    options["inputs"] = input_grid.to(device)
    final = rule.rollout(start, 3, **options)
    actual = get_results(final, start)
    if noise:
        with torch.no_grad(), mock.patch.object(gpu_rollout, "_NO_GRAD_CHUNK_STEPS", 2):
            actual.append(rule.rollout(start, 3, **options).cpu().double())
        expected.append(expected[0])
    differences = [(a - b).abs().max() / b.abs().max() for a, b in zip(actual, expected, strict=True)]
    return {
        "difference": torch.stack(differences).max().item(),
        "by_kernels": final.grad_fn.name() == "_TritonRolloutBackward",
        "largest_state": expected[0].abs().max().item(),
    }


def compare_population(device, perception="sobel"):
    """Return the largest difference between a population's grids and those of each of its rules on its own."""
    torch.manual_seed(2)
    rule = GrowingRule(5, hidden=7, perception=perception).to(device)
    vectors = 0.2 * torch.randn(2, len(parameters_to_vector(rule.parameters())), device=device)
    grid = torch.rand(4, 5, 3, 9, device=device)
    fire = torch.rand(2, 4, 1, 3, 9, device=device) < 0.6
    actual = gpu_rollout.run_population(rule, vectors, Rollout(grid, grid[:, :0], 2, rule.physics, fire, None, None))
    expected = []
    for vector, grids, masks in zip(vectors.double(), grid.double().chunk(2), fire.chunk(2, 1), strict=True):
        vector_to_parameters(vector, rule.double().parameters())
        expected.append(rule.rollout(grids, 2, fire=masks))
    return (actual - torch.cat(expected)).abs().max().item()


def use_float32_products():
    """Return a context in which TF32's rounding cannot hide a defect."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def run_self_checks_under_tf32():
    """Return the self-check's faults for the real kernels and for two defects, with factors truncated to TF32."""
    from triton.runtime import interpreter

    from nca_policies.kernels.gpu import cells, kernels

    create_dot = interpreter.InterpreterBuilder.create_dot

    def truncate(factor):
        bits = np.ascontiguousarray(factor.data).view(np.int32)
        return interpreter.TensorHandle((bits & -(2**13)).view(np.float32), factor.dtype)

    def create_tf32_dot(builder, left, right, *arguments):
        return create_dot(builder, truncate(left), truncate(right), *arguments)

    def replace_filters(args):
        """Replace the Sobel weights ±1/4 with ±1/8."""
        values = [getattr(arg, "value", arg) for arg in args]
        index = next(index for index, value in enumerate(values) if isinstance(value, tuple) and len(value) == 27)
        filters = tuple(weight / 2 if abs(weight) == 0.25 else weight for weight in values[index])
        return *args[:index], filters, *args[index + 1 :]

    def get_fault(channels, hidden, **physics_kwargs):
        rule = GrowingRule(channels, hidden=hidden)
        physics = GrowingPhysics(**physics_kwargs)
        rule.torus = physics.torus
        grid = torch.zeros(1, channels, 8, 8)
        return gpu_rollout._kernel_fault(rule, Rollout(grid, grid[:, :0], 1, physics, None, None, None))

    with mock.patch.object(interpreter.InterpreterBuilder, "create_dot", create_tf32_dot):
        faults = {"correct": [get_fault(12, 96), get_fault(8, 32, torus=True, state_noise=0.1)]}
        perceive, gather = cells.perceive, kernels._gather_state_gradient
        defects = {
            "forward filter": ("perceive", lambda *args: perceive(*replace_filters(args))),
            "backward filter": ("_gather_state_gradient", lambda *args: gather(*replace_filters(args))),
        }
        for defect, (name, function) in defects.items():
            with mock.patch.object(kernels, name, function):
                faults[defect] = get_fault(8, 32)
    return faults


if __name__ == "__main__":
    # The interpreter replaces a GPU. It is slow, so the oracle's cases skip the self-check.
    gpu_rollout.select_backend = lambda grid, *_: Backend.TRITON if grid.dtype is torch.float32 else Backend.REFERENCE
    gpu_rollout._find_device_fault = lambda device: None
    with mock.patch.object(gpu_rollout, "_kernel_fault", return_value=None), use_float32_products():
        results = {name: compare("cpu", **case) for name, case in CASES.items()}
        results["population"] = compare_population("cpu", "learned")
    json.dump(results | {"self-check": run_self_checks_under_tf32()}, sys.stdout)
