"""The self-check of the GPU kernels, given a dense rollout whose products truncate their factors to TF32.

`test_triton.py` checks it with the real kernels.
"""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

from nca_envs import FixedMaskPhysics, GrowingPhysics, Physics
from nca_policies import GrowingRule
from nca_policies.kernels import backend
from nca_policies.rules import gpu_rollout
from nca_policies.rules.rollout import Rollout


def truncate_to_tf32(tensor):
    return (tensor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


class Tf32Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        left, right = truncate_to_tf32(left), truncate_to_tf32(right)
        ctx.save_for_backward(left, right)
        return left @ right

    @staticmethod
    def backward(ctx, gradient):
        left, right = ctx.saved_tensors
        gradient = truncate_to_tf32(gradient)
        return gradient @ right.T, left.T @ gradient


def scale_gradient(tensor, factor):
    return tensor.detach() + factor * (tensor - tensor.detach())


def run_tf32_rollout(rule, rollout, bug=None):
    """An independent float32 rollout. `bug` names one defect to inject."""
    physics = rollout.physics
    grid = rollout.grid

    def pad(planes):
        return F.pad(planes, (1, 1, 1, 1), "circular" if physics.torus and bug != "no wrap" else "constant")

    def get_alive_mask(states):
        return F.max_pool2d(pad(states[:, 3:4]), 3, 1) > 0.1

    for fire, normals in zip(rollout.fire, rollout.noise, strict=True):
        identity = torch.cat([grid, rollout.inputs * (bug != "no inputs")], 1)
        padded = pad(scale_gradient(identity, 0.99) if bug == "Sobel gradient off by 1%" else identity)
        dx, dy = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
        sobel_x = (dx[..., :-2, :] + 2 * dx[..., 1:-1, :] + dx[..., 2:, :]) / 8
        sobel_y = (dy[..., :-2] + 2 * dy[..., 1:-1] + dy[..., 2:]) / 8
        features = [identity, sobel_y, sobel_x] if bug == "swapped axes" else [identity, sobel_x, sobel_y]
        rows = torch.cat(features, 1).movedim(1, -1)
        hidden_bias = scale_gradient(rule.hidden.bias, 0.99) if bug == "bias gradient off by 1%" else rule.hidden.bias
        linear = Tf32Product.apply(rows.flatten(0, 2), rule.hidden.weight.T) + hidden_bias
        hidden = linear + (linear.relu() - linear).detach() if bug == "no ReLU gate" else linear.relu()
        update = Tf32Product.apply(hidden, rule.out.weight.T) + rule.out.bias
        update = update.unflatten(0, rows.shape[:3]).movedim(-1, 1)[:, : grid.shape[1]]
        clamped = update.clamp(-physics.max_update, physics.max_update)
        if bug == "no clamp gate":
            clamped = update + (clamped - update).detach()
        updated = grid + clamped * (rollout.fire[0] if bug == "stale fire mask" else fire)
        alive_before = get_alive_mask(grid) | (bug == "no alive mask before")
        grid = updated * (alive_before & (get_alive_mask(updated) | (bug == "no alive mask after")))
        noise_mask = (grid != 0).any(1, keepdim=True) | (bug == "noise in empty cells")
        grid = grid + physics.state_noise * normals * noise_mask
    return grid * torch.nan if bug == "NaN" else grid


def get_fault(monkeypatch, run, channels, hidden, input_channels=0, torus=False, state_noise=0.0):
    monkeypatch.setattr(gpu_rollout, "run", run)
    rule = GrowingRule(channels + input_channels, hidden=hidden)
    rule.input_channels, rule.torus = input_channels, torus
    grid, inputs = torch.zeros(1, rule.channels, 8, 8).split([channels, input_channels], 1)
    physics = GrowingPhysics(torus=torus, state_noise=state_noise)
    return gpu_rollout._kernel_fault(rule, Rollout(grid, inputs, 1, physics, None, None, None))


@pytest.mark.parametrize("state_noise", [0.0, 0.1])
@pytest.mark.parametrize("torus", [False, True])
@pytest.mark.parametrize("input_channels", [0, 3])
@pytest.mark.parametrize("channels", [4, 8, 12, 16, 32, 64])
def test_self_check_accepts_tf32_products(monkeypatch, channels, input_channels, torus, state_noise):
    monkeypatch.setattr(gpu_rollout, "_TOLERANCE", gpu_rollout._TOLERANCE / 10)  # It must pass with a margin.
    for hidden in (1, 32, 96, 128, 1024):
        assert get_fault(monkeypatch, run_tf32_rollout, channels, hidden, input_channels, torus, state_noise) is None


@pytest.mark.parametrize(("channels", "hidden"), [(4, 16), (8, 32), (12, 96), (16, 64), (16, 128), (32, 256)])
@pytest.mark.parametrize(
    "bug",
    [
        "no wrap",
        "no inputs",
        "swapped axes",
        "Sobel gradient off by 1%",
        "bias gradient off by 1%",
        "no ReLU gate",
        "no clamp gate",
        "stale fire mask",
        "no alive mask before",
        "no alive mask after",
        "noise in empty cells",
        "NaN",
    ],
)
def test_self_check_rejects_bug(monkeypatch, bug, channels, hidden):
    run = functools.partial(run_tf32_rollout, bug=bug)
    assert "results differ" in get_fault(monkeypatch, run, channels, hidden, 2, True, 0.1)


@pytest.mark.parametrize("perception", ["sobel", "laplacian", "patch", "learned"])
@pytest.mark.parametrize("ignores_mask", [False, True])
def test_self_check_under_fixed_mask_detects_ignored_mask(monkeypatch, perception, ignores_mask):
    def run(rule, rollout):
        physics = Physics(**rollout.physics.get_settings()) if ignores_mask else rollout.physics
        return dataclasses.replace(rollout, physics=physics).run_reference(lambda grid, fire: rule(grid))

    monkeypatch.setattr(gpu_rollout, "run", run)
    monkeypatch.setattr(backend, "_transformed", lambda: True)  # So that no Numba kernel is compiled.
    grid, inputs = torch.zeros(1, 3, 8, 8).split([2, 1], 1)
    rollout = Rollout(grid, inputs, 1, FixedMaskPhysics(), None, None, None)
    fault = gpu_rollout._kernel_fault(GrowingRule(3, hidden=16, perception=perception), rollout)
    assert (fault is not None) == ignores_mask


def test_self_check_propagates_out_of_memory(monkeypatch):
    def run(rule, rollout):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        get_fault(monkeypatch, run, 8, 32)
