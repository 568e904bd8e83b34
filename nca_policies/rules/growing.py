"""The rule of Growing NCA (Mordvintsev, Randazzo, Niklasson and Levin, Distill 2020)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from nca_envs.checks import check_choice, check_int
from nca_envs.grid.physics import MAX_STATE

from ..kernels import apply_mlp
from ..kernels.backend import Backend, select_backend
from ..kernels.filters import apply_learned_filters
from . import fixed_mask_rollout, gpu_rollout
from .base import LocalRule
from .importing import FeatureOrder, GradientOrder, convert_state_dict
from .perception import LEARNED, LINEAR_FILTERS, PERCEPTIONS, Perception, count_features, make_initial_filters
from .rollout import Rollout


class GrowingRule(LocalRule):
    """A perception, and then two dense layers with a ReLU between them. Its initial update is zero.

    Args:
        channels: the number of channels that a cell observes.
        hidden: the width of the hidden layer.
        perception: "sobel", "laplacian", "learned", "isotropic", "steerable", "patch" for the raw patch, or a custom
            `Perception`.
        filter_count: the number of filters per channel of the "learned" perception. By default, `dimensions + 2`.
        dimensions: the number of spatial dimensions, from 1 to 3.
        max_update: the env's bound on updates.

    Attributes:
        filters: the parameter (filter_count, 3 ** dimensions, channels) of the "learned" perception only.
    """

    def __init__(
        self,
        channels: int = 16,
        *,
        hidden: int = 128,
        perception: str | Perception = "sobel",
        filter_count: int | None = None,
        dimensions: int = 2,
        max_update: float = MAX_STATE,
    ) -> None:
        super().__init__(channels, max_update=max_update)
        names = [*PERCEPTIONS, LEARNED]
        self.perception = perception if callable(perception) else check_choice("perception", perception, names)
        self.dimensions = check_int("dimensions", dimensions, 1, 3)
        if perception == LEARNED:
            count = self.dimensions + 2 if filter_count is None else check_int("filter_count", filter_count, 1, 64)
            self.filters = nn.Parameter(make_initial_filters(count, channels, self.dimensions))
            features = count * channels
        elif filter_count is None:
            features = count_features(self._perceive, channels, self.dimensions)
        else:
            raise ValueError(f"filter_count={filter_count!r} requires perception={LEARNED!r}, got {perception!r}")
        self.hidden = nn.Linear(features, check_int("hidden", hidden, 1, 4096))
        self.out = nn.Linear(hidden, channels)
        nn.init.xavier_uniform_(self.hidden.weight)
        for parameter in (self.hidden.bias, self.out.weight, self.out.bias):
            nn.init.zeros_(parameter)

    @classmethod
    def from_arrays(cls, w1: ArrayLike, b1: ArrayLike, w2: ArrayLike, b2: ArrayLike) -> Self:
        """Return the rule `relu(p @ w1 + b1) @ w2 + b2`, where p is a cell's channels and their x- and y-gradients."""
        arrays = [torch.tensor(np.asarray(array, np.float32)) for array in (w1, b1, w2, b2)]
        shapes = [tuple(array.shape) for array in arrays]
        hidden = arrays[1].numel()
        channels = arrays[3].numel()
        if shapes != [(3 * channels, hidden), (hidden,), (hidden, channels), (channels,)]:
            raise ValueError(f"`w1`, `b1`, `w2`, `b2` must have shapes (3C, H), (H,), (H, C), (C,), got {shapes}")
        if not all(array.isfinite().all() for array in arrays):
            raise ValueError("`w1`, `b1`, `w2` and `b2` must be finite, got NaN or infinity")
        rule = cls(channels, hidden=hidden)
        names = "hidden.weight", "hidden.bias", "out.weight", "out.bias"
        rule.load_state_dict({name: array.t() for name, array in zip(names, arrays, strict=True)})
        return rule

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Any], *, feature_order: FeatureOrder, gradient_order: GradientOrder
    ) -> Self:
        """Return the rule of a PyTorch port of Growing NCA: two Linear or 1×1 Conv2d layers with a ReLU between them.

        A wrong order loads without an error, so compare the rule's updates with the original module's.

        Args:
            state_dict: the layers' weights and any biases, under any names, and any fixed 3×3 filters. If it has no
                filters, they are the identity and the Sobel filters divided by 8.
            feature_order: "by_filter" if the module concatenates its filters' outputs, or "by_channel" if it
                interleaves them, as one depthwise convolution does.
            gradient_order: "xy" if the first gradient is along the grid's last axis, or else "yx".

        Raises:
            ValueError: if `state_dict` has another architecture, or stores filters that contradict `feature_order`.
        """
        kwargs, weights = convert_state_dict(state_dict, feature_order, gradient_order)
        rule = cls(**kwargs)
        rule.load_state_dict(weights)
        return rule

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "perception"):  # SB3 zips of release 0.1 lack this attribute.
            self.perception = "sobel"

    def settings(self) -> dict[str, Any]:
        settings = {"channels": self.channels, "hidden": self.hidden.out_features, "perception": self.perception}
        if self.perception == LEARNED:
            settings["filter_count"] = len(self.filters)
        return settings if self.dimensions == 2 else settings | {"dimensions": self.dimensions}

    @property
    def _perceive(self) -> Perception:
        if self.perception == LEARNED:
            return lambda states, patches: apply_learned_filters(states, patches, self.filters)
        return PERCEPTIONS[self.perception] if isinstance(self.perception, str) else self.perception

    def get_filters(self) -> Tensor | None:
        """Return the perception as filters (F, 3 ** dimensions, channels), or None if it is nonlinear or custom.

        Feature `f * channels + c` is the sum of `filters[f, k, c]` times channel c of cell k, over the patch.
        """
        if self.perception == LEARNED:
            return self.filters
        if not isinstance(self.perception, str) or self.perception not in LINEAR_FILTERS:
            return None
        filters = self.hidden.weight.new_tensor(LINEAR_FILTERS[self.perception][self.dimensions])
        return filters[:, :, None].expand(-1, -1, self.channels)

    def update(self, states: Tensor, patches: Tensor) -> Tensor:
        features = self._perceive(states, patches)
        return apply_mlp(features, self.hidden.weight, self.hidden.bias, self.out.weight, self.out.bias, "relu")

    def runs_on_triton(self, rollout: Rollout) -> bool:
        """Return whether `rollout` uses the GPU kernels, which implement only this class with linear 2-D filters."""
        return self._is_unmodified and gpu_rollout.can_run(self, rollout)

    @property
    def _is_unmodified(self) -> bool:
        """Whether `update` and `forward` are this class's, so that a kernel may replace them."""
        methods = ((self.update, GrowingRule.update), (self.forward, GrowingRule.forward))
        return all(getattr(method, "__func__", None) is function for method, function in methods)

    def _run_local_rollout(self, rollout: Rollout) -> Tensor:
        if self.runs_on_triton(rollout):
            return gpu_rollout.run(self, rollout)
        if self._is_unmodified and fixed_mask_rollout.can_run_fused(rollout):
            filters = self.get_filters()
            layers = self.hidden.weight, self.hidden.bias, self.out.weight, self.out.bias
            if filters is not None and select_backend(filters, *layers) is Backend.NUMBA:
                network = fixed_mask_rollout.FilterNetwork(*(weight[None] for weight in (filters, *layers)))
                return fixed_mask_rollout.run_fused(network, rollout)
        return super()._run_local_rollout(rollout)
