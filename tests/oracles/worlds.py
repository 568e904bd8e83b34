"""A Growing NCA in two or three dimensions, with each perception, as dense convolutions over every cell."""

import math

import torch
import torch.nn.functional as F

SOBEL_X = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]]) / 8
LAPLACIAN = torch.tensor([[1.0, 2, 1], [2, -12, 2], [1, 2, 1]]) / 8
SOBEL_Z = torch.stack([SOBEL_X, 2 * SOBEL_X, SOBEL_X]) / 4
LAPLACIAN_3D = torch.stack(
    [(LAPLACIAN + 2 * F.pad(torch.ones(1, 1), (1, 1, 1, 1))) * weight for weight in (0.25, 0.5, 0.25)]
)
LAPLACIAN_3D[1, 1, 1] -= 2


def pad_grid(grid, torus):
    return F.pad(grid, (1, 1) * (grid.ndim - 2), "circular" if torus else "constant")


def compute_features(grid, perception, torus):
    channels = grid.shape[1]
    is_2d = grid.ndim == 4
    padded = pad_grid(grid, torus)

    def convolve(kernel):
        weights = kernel.to(grid).expand(channels, 1, *kernel.shape)
        return (F.conv2d if is_2d else F.conv3d)(padded, weights, groups=channels)

    slopes = [SOBEL_X, SOBEL_X.T] if is_2d else [SOBEL_Z, SOBEL_Z.transpose(1, 2), SOBEL_Z.transpose(0, 2)]
    gradients = [convolve(slope) for slope in slopes]
    if perception == "sobel":
        return torch.cat([grid, *gradients], 1)
    laplacian = convolve(LAPLACIAN if is_2d else LAPLACIAN_3D)
    if perception == "isotropic":
        return torch.cat([grid, laplacian, (torch.stack(gradients).square().sum(0) + 1e-8).sqrt()], 1)
    # As complex numbers with y downward, rotating the frame counterclockwise rotates the gradients clockwise.
    rotated = torch.complex(*gradients) * torch.exp(1j * math.pi * grid[:, 4:5])
    return torch.cat([grid[:, :4], grid[:, 5:], laplacian, rotated.real, rotated.imag], 1)


def run_dense_rollout(rule, grid, fire, *, inputs=None, noise=None, max_update=32, torus=False):
    """`noise` is what each step adds, (steps, B, C, *spatial_shape)."""
    is_2d = grid.ndim == 4

    def get_alive_mask(states):
        return (F.max_pool2d if is_2d else F.max_pool3d)(pad_grid(states[:, 3:4].detach(), torus), 3, 1) > 0.1

    def apply_linear(linear, signal):
        weight = linear.weight.view(*linear.weight.shape, *[1] * (grid.ndim - 2))
        return (F.conv2d if is_2d else F.conv3d)(signal, weight, linear.bias)

    for step, fire_mask in enumerate(fire):
        observation = grid if inputs is None else torch.cat([grid, inputs], 1)
        update = apply_linear(
            rule.out, apply_linear(rule.hidden, compute_features(observation, rule.perception, torus)).relu()
        )[:, : grid.shape[1]]
        changed = (grid + update.clamp(-max_update, max_update) * fire_mask).clamp(-32, 32)
        grid = changed * (get_alive_mask(grid) & get_alive_mask(changed))
        if noise is not None:
            grid = torch.where(grid.abs().sum(1, keepdim=True) > 0, grid + noise[step], grid)
    return grid
