"""Reference implementations: the morphogenesis step cell by cell, and Growing NCA with dense convolutions."""

import numpy as np
import torch
import torch.nn.functional as F


def step_cell_by_cell(grid, update, fire, max_update):
    channels, height, width = grid.shape
    changed = grid.copy()
    for row, col, channel in np.ndindex(height, width, channels):
        if fire[row, col]:
            change = min(max(update[channel, row, col], -max_update), max_update)
            changed[channel, row, col] = min(max(grid[channel, row, col] + np.float32(change), -32), 32)

    def is_alive(state, row, col):
        return any(
            state[3, r, c] > np.float32(0.1)
            for r in range(max(row - 1, 0), min(row + 2, height))
            for c in range(max(col - 1, 0), min(col + 2, width))
        )

    result = np.zeros_like(grid)
    for row, col in np.ndindex(height, width):
        if is_alive(grid, row, col) and is_alive(changed, row, col):
            result[:, row, col] = changed[:, row, col]
    return result


def compute_dense_update(rule, grid):
    channels = grid.shape[1]
    slope = torch.arange(-1, 2, dtype=grid.dtype, device=grid.device)  # A CUDA graph cannot copy from the CPU.
    sobel = torch.outer(2 - slope.abs(), slope) / 8
    gradients = [F.conv2d(grid, k.expand(channels, 1, 3, 3), padding=1, groups=channels) for k in (sobel, sobel.T)]
    hidden = F.conv2d(torch.cat([grid, *gradients], 1), rule.hidden.weight[..., None, None], rule.hidden.bias)
    return F.conv2d(hidden.relu(), rule.out.weight[..., None, None], rule.out.bias)


def clamp_with_gradient(values, bound):
    """Clamp with a gradient of 1 at the bound, where torch's is 1 in some releases and 0 in others."""
    return torch.where(values.abs() <= bound, values, values.detach().clamp(-bound, bound))


def run_dense_rollout(update, grid, fire, max_update=None):
    """Without `max_update`, nothing is clamped, as in the article's code."""
    for fire_mask in fire:
        before = F.max_pool2d(grid[:, 3:4], 3, 1, 1) > 0.1
        if max_update is None:
            grid = grid + update(grid) * fire_mask
        else:
            grid = clamp_with_gradient(grid + clamp_with_gradient(update(grid), max_update) * fire_mask, 32)
        grid = grid * (before & (F.max_pool2d(grid[:, 3:4], 3, 1, 1) > 0.1))
    return grid


def run_dense_world_rollout(rule, grid, inputs, fire, noise, max_update, torus):
    """Roll out with inputs, state noise (steps, B, C, H, W) and zero or circular padding."""

    def pad_grid(x):
        return F.pad(x, (1, 1, 1, 1), "circular" if torus else "constant")

    def get_alive_mask(x):
        return F.max_pool2d(pad_grid(x[:, 3:4]), 3, 1) > 0.1

    for fire_mask, step_noise in zip(fire, noise, strict=True):
        update = compute_dense_update(rule, pad_grid(torch.cat([grid, inputs], 1)))[:, : grid.shape[1], 1:-1, 1:-1]
        changed = (grid + update.clamp(-max_update, max_update) * fire_mask).clamp(-32, 32)
        grid = changed * (get_alive_mask(grid) & get_alive_mask(changed))
        grid = torch.where(grid.abs().sum(1, keepdim=True) > 0, grid + step_noise, grid).clamp(-32, 32)
    return grid
