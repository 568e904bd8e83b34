"""The default loss of the texture recipe, which compares distributions of patches and needs no pretrained network."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nca_envs.interfaces import Grids

from .discriminator import PatchDiscriminator

_PATCH_SIZE = 5
_LEVEL_COUNT = 3
_MAX_STORED_PATCHES = 16_384
# The patches of a grid are taken at a stride that leaves about this many.
_MAX_GRID_PATCHES = 576
# A transport problem has this many patches of the image, and half as many of each grid.
_SAMPLE_COUNT = 512
# The entropic regularization, as a fraction of the total variance of the image's patches.
_TEMPERATURE = 0.05
_SINKHORN_ITERATIONS = 5
_MOMENT_WEIGHT = 0.7
_ADVERSARIAL_WEIGHT = 2.0
_OVERFLOW_WEIGHT = 5.0
# Added to standard deviations, so that directions in which the image is constant have a finite weight.
_STD_FLOOR = 0.02


class TextureLoss(nn.Module):
    """The distance between the 5×5 patches of a grid's RGB channels and those of `image`, on a three-level pyramid.

    Each level adds two terms. Entropic optimal transport between random samples of patches forms the texture's
    structure, but averages the patches that it matches, which loses contrast. The difference of the patches' means and
    covariances restores it. A penalty on states beyond ±1 keeps long rollouts stable.

    A small discriminator, which each call trains for one step, finds the differences that remain, such as sharp edges.
    It adds to the gradient only, so that the loss's values stay comparable throughout a run.

    The grid is a torus, and the `targets` of a call are ignored. Samples come from torch's global generator. All shapes
    are static and nothing is read on the host, so a call can be captured in a CUDA graph.

    Args:
        image: RGB from 0 to 1, (3, H, W), such as `TextureTask.image`.
    """

    def __init__(self, image: Grids) -> None:
        super().__init__()
        levels = _extract_patches(torch.tensor(image, dtype=torch.float64)[None], torus=False)
        self.levels = nn.ModuleList(_PatchDistance(patches[0]) for patches in levels)
        self.discriminator = PatchDiscriminator(torch.tensor(image, dtype=torch.float32))

    def forward(self, states: Tensor, targets: Tensor) -> Tensor:
        """Return one loss per grid of `states` (B, C, H, W)."""
        losses = _OVERFLOW_WEIGHT * F.softshrink(states, 1).abs().mean((1, 2, 3))
        colors = states[:, :3]
        losses = losses + _ADVERSARIAL_WEIGHT * self.discriminator(_wrap_images(colors, _PATCH_SIZE - 1))
        for distance, patches in zip(self.levels, _extract_patches(colors, torus=True), strict=True):
            losses = losses + distance(patches)
        return losses


class _PatchDistance(nn.Module):
    """The loss of one level. It works in the principal axes of `patches` (N, D), scaled to a total variance of 1."""

    mean: Tensor
    basis: Tensor
    patches: Tensor
    covariance: Tensor
    covariance_weights: Tensor

    def __init__(self, patches: Tensor) -> None:
        super().__init__()
        patches = patches[np.random.default_rng(0).permutation(len(patches))[:_MAX_STORED_PATCHES]]
        mean = patches.mean(0)
        variances, axes = torch.linalg.eigh(patches.T.cov())
        total_variance = variances.sum() + _STD_FLOOR**2
        basis = axes / total_variance.sqrt()
        stds = (variances.clip(min=0) / total_variance).sqrt()
        buffers = {
            "mean": mean,
            "basis": basis,
            "patches": (patches - mean) @ basis,
            "covariance": stds.square().diag(),
            # To first order, these weights give the Wasserstein distance between two Gaussians.
            "covariance_weights": 1 / (stds[:, None] + stds + _STD_FLOOR),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer.float(), persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        patches = (patches - self.mean) @ self.basis
        mean = patches.mean(1, keepdim=True)
        centered = patches - mean
        covariance_errors = (centered.mT @ centered / patches.shape[1] - self.covariance) * self.covariance_weights
        moment_distances = torch.cat([mean, covariance_errors], 1).flatten(1).norm(dim=1)

        indices = torch.rand(patches.shape[1], device=patches.device).argsort()[: _SAMPLE_COUNT // 2]
        image_indices = torch.randint(len(self.patches), (_SAMPLE_COUNT,), device=patches.device)
        costs = compute_transport_costs(patches.index_select(1, indices).flatten(0, 1), self.patches[image_indices])
        return (costs.view(len(patches), -1).mean(1) + 1e-6).sqrt() + _MOMENT_WEIGHT * moment_distances


def compute_transport_costs(sources: Tensor, targets: Tensor) -> Tensor:
    """Return the expected squared distance (N,) from each of `sources` (N, D) to its matches in `targets` (M, D).

    The entropic transport plan comes from a few Sinkhorn iterations, and is held constant in the gradient.
    """
    with torch.no_grad():
        target_squares = targets.square().sum(1)
        # A diverged grid must not make the other grids' costs NaN.
        costs = F.linear(sources.nan_to_num(0, 0, 0), -2 * targets, target_squares)
        # Shifting a row or a column leaves the optimal plan unchanged, and gives each a kernel entry of 1.
        costs -= costs.amin(1, keepdim=True)
        costs -= costs.amin(0)
        kernel = costs.mul_(-1 / _TEMPERATURE).clamp_(min=-30).exp_()  # The clamp avoids slow subnormal numbers.
        column_scales = torch.ones_like(target_squares)
        for _ in range(_SINKHORN_ITERATIONS):
            column_scales = 1 / ((1 / (kernel @ column_scales)) @ kernel)
        plan = kernel.mul_(column_scales)
        row_sums = plan.sum(1)
        matches = plan @ targets / row_sums[:, None]
        variances = (plan @ target_squares / row_sums - matches.square().sum(1)).clip(min=0)
    return (sources - matches).square().sum(1) + variances


def _extract_patches(images: Tensor, *, torus: bool) -> Iterator[Tensor]:
    """Yield the patches (B, N, 75) of `images` (B, 3, H, W) at each level of a Gaussian pyramid."""
    for level in range(_LEVEL_COUNT):
        if level:
            # The filter [1, 3, 3, 1] ÷ 8 along both axes, with a stride of 2.
            images = _wrap_images(images, 2) if torus else images
            for stride in (1, 1, 2):
                images = F.avg_pool2d(images, 2, stride)
        if torus:
            stride = math.ceil(math.sqrt(math.prod(images.shape[2:]) / _MAX_GRID_PATCHES))
            yield F.unfold(_wrap_images(images, _PATCH_SIZE - 1), _PATCH_SIZE, stride=stride).mT
        else:
            yield F.unfold(images, _PATCH_SIZE).mT


def _wrap_images(images: Tensor, margin: int) -> Tensor:
    """Extend `images` periodically by `margin` rows and columns, which may exceed their size."""
    height, width = images.shape[2:]
    tiled = images.repeat(1, 1, 2 + (margin - 1) // height, 2 + (margin - 1) // width)
    return tiled[:, :, : height + margin, : width + margin]
