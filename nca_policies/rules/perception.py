"""Perceptions: from each cell's patch to the features that its rule reads."""

import functools
import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nca_envs.morphogenesis.dynamics import HEADING

from ..kernels.blocks import Float32Array
from ..kernels.filters import apply_filters
from ..kernels.perception import perceive

_DIMENSIONS_OF_PATCH = {3: 1, 9: 2, 27: 3}
# Added under the square root, so that the gradient magnitude is differentiable at zero.
LENGTH_FLOOR = 1e-8


class Perception(Protocol):
    """A function, or a torch module, with the arguments of `LocalRule.update`."""

    def __call__(self, states: Tensor, patches: Tensor, /) -> Tensor:
        """Return features (N, F) for N cells. `states[patches]` is (N, 9, C), or (N, 27, C) in three dimensions."""


def sobel(states: Tensor, patches: Tensor) -> Tensor:
    """Return each cell's channels, and then their Sobel gradients along each axis, from the last: x, and then y."""
    if patches.shape[1] == 9:
        return perceive(states, patches)
    return apply_filters(states, patches, SOBEL_FILTERS[_DIMENSIONS_OF_PATCH[patches.shape[1]]])


def laplacian(states: Tensor, patches: Tensor) -> Tensor:
    """Return the features of `sobel`, and then each channel's Laplacian.

    This is the perception of *Self-Organising Textures* (Niklasson, Mordvintsev, Randazzo and Levin, 2021).
    """
    return apply_filters(states, patches, LINEAR_FILTERS["laplacian"][_DIMENSIONS_OF_PATCH[patches.shape[1]]])


def isotropic(states: Tensor, patches: Tensor) -> Tensor:
    """Return each cell's channels, their Laplacians, and their gradient magnitudes, which are all rotation invariant.

    This is the perception of *Growing Isotropic Neural Cellular Automata* (Mordvintsev, Randazzo and Fouts, 2022).
    """
    channels = states.shape[1]
    dimensions = _DIMENSIONS_OF_PATCH[patches.shape[1]]
    responses = apply_filters(states, patches, FILTERS_WITH_LAPLACIAN[dimensions])
    invariant_features, *gradients = responses.split([2 * channels, *[channels] * dimensions], 1)
    squared_length = sum((gradient * gradient for gradient in gradients[1:]), gradients[0] * gradients[0])
    return torch.cat([invariant_features, (squared_length + LENGTH_FLOOR).sqrt()], 1)


def steerable(states: Tensor, patches: Tensor) -> Tensor:
    """Return each cell's channels, their Laplacians, and their x- and y-gradients in the cell's own frame.

    The first hidden channel is the cell's heading, in half turns counterclockwise. It is not among the features, and a
    new cell's is 0. After *Growing Steerable Neural Cellular Automata* (Randazzo, Mordvintsev, Fouts, 2023).
    """
    channels = states.shape[1]
    if patches.shape[1] != 9 or channels <= HEADING:
        raise ValueError(
            "steerable `perception` requires two dimensions and a hidden channel for the heading, "
            f"got {channels} channels and patches of {patches.shape[1]} cells"
        )
    center, laplacians, sobel_x, sobel_y = apply_filters(states, patches, FILTERS_WITH_LAPLACIAN[2]).chunk(4, 1)
    angle = math.pi * center[:, HEADING : HEADING + 1]
    cosine = angle.cos()
    sine = angle.sin()
    forward = cosine * sobel_x - sine * sobel_y
    lateral = sine * sobel_x + cosine * sobel_y
    return torch.cat([center[:, :HEADING], center[:, HEADING + 1 :], laplacians, forward, lateral], 1)


def raw_patch(states: Tensor, patches: Tensor) -> Tensor:
    """Return the channels of all the cells of each patch, one cell after another."""
    # `index_select` is faster on a CPU, but its gradient is nondeterministic on a GPU.
    rows = states.index_select(0, patches.flatten()) if states.is_cpu else states[patches]
    return rows.reshape(-1, patches.shape[1] * states.shape[1])


PERCEPTIONS: dict[str, Perception] = {
    "sobel": sobel,
    "laplacian": laplacian,
    "isotropic": isotropic,
    "steerable": steerable,
    "patch": raw_patch,
}
# The name of the built-in perception that is not a function, because its filters are parameters of the rule.
LEARNED = "learned"


def count_features(perception: Perception, channels: int, dimensions: int = 2) -> int:
    """Return the number of features of `perception` for `channels` channels, by calling it on two empty cells."""
    with torch.no_grad():
        # In float64, built-in perceptions use the reference, so that constructing a rule compiles nothing.
        states = torch.zeros(1, channels, dtype=torch.float64 if perception in PERCEPTIONS.values() else None)
        features = perception(states, torch.zeros(2, 3**dimensions, dtype=torch.int32))
    if features.ndim != 2 or len(features) != 2:
        raise ValueError(f"`perception` must return shape (2, features) for 2 cells, got {tuple(features.shape)}")
    return features.shape[1]


def make_initial_filters(count: int, channels: int, dimensions: int) -> Tensor:
    """Return learned filters (count, 3 ** dimensions, channels): those of `laplacian`, and then random ones."""
    standard = torch.tensor(LINEAR_FILTERS["laplacian"][dimensions][:count])[:, :, None].expand(-1, -1, channels)
    patch_size = standard.shape[1]
    return torch.cat([standard, torch.randn(count - len(standard), patch_size, channels) / math.sqrt(patch_size)])


def _compute_outer_product(factors: list[list[float]]) -> np.ndarray:
    return functools.reduce(np.kron, map(np.array, factors))


def _make_filters(dimensions: int, *, with_laplacian: bool) -> Float32Array:
    """Return weights (filters, patch): the cell itself, any Laplacian, and the gradient along each axis, last first.

    In two dimensions the Laplacian is [[1, 2, 1], [2, −12, 2], [1, 2, 1]] ÷ 8.
    """
    smooth = [0.25, 0.5, 0.25]
    derivative = [-0.5, 0, 0.5]
    center = _compute_outer_product([[0, 1, 0]] * dimensions)
    second_derivative = 2 * (_compute_outer_product([smooth] * dimensions) - center)
    axes = range(dimensions)
    gradients = [_compute_outer_product([derivative if i == axis else smooth for i in axes]) for axis in reversed(axes)]
    return np.array([center, second_derivative, *gradients] if with_laplacian else [center, *gradients], np.float32)


# By the number of dimensions.
SOBEL_FILTERS = {count: _make_filters(count, with_laplacian=False) for count in (1, 2, 3)}
FILTERS_WITH_LAPLACIAN = {count: _make_filters(count, with_laplacian=True) for count in (1, 2, 3)}
# The filters of each perception that is linear, by its name and then by the number of dimensions.
LINEAR_FILTERS = {
    "sobel": SOBEL_FILTERS,
    "laplacian": {count: np.vstack([SOBEL_FILTERS[count], FILTERS_WITH_LAPLACIAN[count][1]]) for count in (1, 2, 3)},
    "patch": {count: np.eye(3**count, dtype=np.float32) for count in (1, 2, 3)},
}
