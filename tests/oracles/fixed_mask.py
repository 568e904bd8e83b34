"""A `GrowingRule` under a fixed alive mask, in one to three dimensions, as grouped convolutions in float64."""

import torch
import torch.nn.functional as F

from .worlds import LAPLACIAN, LAPLACIAN_3D, SOBEL_X, SOBEL_Z, compute_features, pad_grid

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
GRADIENT_KERNELS = {
    1: [torch.tensor([-0.5, 0, 0.5])],
    2: [SOBEL_X, SOBEL_X.T],
    3: [SOBEL_Z, SOBEL_Z.transpose(1, 2), SOBEL_Z.transpose(0, 2)],
}
LAPLACIAN_KERNELS = {1: torch.tensor([0.5, -1, 0.5]), 2: LAPLACIAN, 3: LAPLACIAN_3D}


def compute_rule_features(rule, observation, torus):
    """Return the features (B, F, *spatial_shape) of any built-in perception."""
    if rule.perception in ("isotropic", "steerable"):
        return compute_features(observation, rule.perception, torus)
    channels = observation.shape[1]
    dimensions = observation.ndim - 2
    patch_shape = (3,) * dimensions
    one_hot_kernels = torch.eye(3**dimensions).view(-1, *patch_shape)
    if rule.perception == "learned":
        kernels = [weights.T.reshape(channels, 1, *patch_shape) for weights in rule.filters]
    elif rule.perception == "patch":
        kernels = list(one_hot_kernels)
    else:
        kernels = [one_hot_kernels[3**dimensions // 2], *GRADIENT_KERNELS[dimensions]]
        if rule.perception == "laplacian":
            kernels.append(LAPLACIAN_KERNELS[dimensions])
    padded = pad_grid(observation, torus)
    weights = [kernel.to(observation).expand(channels, 1, *patch_shape) for kernel in kernels]
    return torch.cat([CONVOLUTIONS[dimensions](padded, weight, groups=channels) for weight in weights], 1)


def run_masked_rollout(rule, grid, fire, *, alive=1, inputs=None, noise=None, max_update=32, torus=False):
    """Return the final grid as float32. `noise` is what each step adds, (steps, B, C, *spatial_shape)."""
    grid = grid.double()
    for step, fire_mask in enumerate(fire):
        observation = grid if inputs is None else torch.cat([grid, inputs.double()], 1)
        features = compute_rule_features(rule, observation, torus).movedim(1, -1)
        hidden = (features @ rule.hidden.weight.double().T + rule.hidden.bias).relu()
        update = (hidden @ rule.out.weight.double().T + rule.out.bias).movedim(-1, 1)[:, : grid.shape[1]]
        grid = (grid + update.clamp(-max_update, max_update) * fire_mask).clamp(-32, 32) * alive
        if noise is not None:
            grid = torch.where(grid.abs().sum(1, keepdim=True) > 0, grid + noise[step], grid).clamp(-32, 32)
    return grid.float()
