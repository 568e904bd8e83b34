"""Conversion of another code base's Growing NCA `state_dict` to the settings and weights of a `GrowingRule`.

Entries are identified by shape, since every port names them differently. An entry that has no role is an error: it
would change the module's output, and dropping it would import a different rule.
"""

import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nca_envs.checks import check_choice
from nca_envs.errors import ArgumentTypeError

from .perception import FILTERS_WITH_LAPLACIAN

FeatureOrder = Literal["by_filter", "by_channel"]
GradientOrder = Literal["xy", "yx"]

_FILTERS = dict(zip(("identity", "laplacian", "x", "y"), torch.tensor(FILTERS_WITH_LAPLACIAN[2]).double(), strict=True))
# The filters of each `GrowingRule` perception, in the order of its features.
_PERCEPTION_FILTERS = {"sobel": ("identity", "x", "y"), "laplacian": ("identity", "x", "y", "laplacian")}
_PERCEPTION_BY_FILTER_COUNT = {len(names): perception for perception, names in _PERCEPTION_FILTERS.items()}
_RELATIVE_TOLERANCE = 1e-5
_WRAP_ADVICE = "to use a module of another architecture, wrap it in a `Rule` (docs/guides/importing.md)"


class _Filter(NamedTuple):
    """A 3×3 filter that equals `scale * _FILTERS[name]`."""

    name: str
    scale: float


def convert_state_dict(
    state_dict: Mapping[str, Any], feature_order: FeatureOrder, gradient_order: GradientOrder
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the constructor kwargs and the `state_dict` of the equivalent `GrowingRule`."""
    check_choice("feature_order", feature_order, ("by_filter", "by_channel"))
    check_choice("gradient_order", gradient_order, ("xy", "yx"))
    tensors = _to_tensors(state_dict)
    hidden_key, output_key = _find_layer_keys(tensors)
    hidden_weight, output_weight = tensors.pop(hidden_key).flatten(1), tensors.pop(output_key).flatten(1)
    channels, hidden_size = output_weight.shape
    hidden_bias = _pop_bias(tensors, hidden_key, hidden_size, channels)
    output_bias = _pop_bias(tensors, output_key, channels, hidden_size)
    if unused := {key: tensor for key, tensor in tensors.items() if tensor.shape[-2:] != (3, 3)}:
        raise ValueError(
            f"`state_dict` has entries that are neither the two layers' weights and biases nor 3×3 filters: "
            f"{_format_shapes(unused)}. Name a layer's entries NAME.weight and NAME.bias, and remove entries that the "
            f"update does not use; {_WRAP_ADVICE}"
        )

    perception = _PERCEPTION_BY_FILTER_COUNT[hidden_weight.shape[1] // channels]
    filter_names = _PERCEPTION_FILTERS[perception]
    filters = _resolve_filters(tensors, filter_names, feature_order)
    if feature_order == "by_filter":
        blocks = hidden_weight.unflatten(1, (-1, channels)).unbind(1)
    else:
        blocks = hidden_weight.unflatten(1, (channels, -1)).unbind(2)
    # `gradient_order` overrides a stored filter's own axis, because a module may transpose its grids.
    axes = iter(gradient_order)
    scaled_blocks = {
        next(axes) if name in ("x", "y") else name: scale * block
        for (name, scale), block in zip(filters, blocks, strict=True)
    }
    weights = {
        "hidden.weight": torch.cat([scaled_blocks[name] for name in filter_names], 1),
        "hidden.bias": hidden_bias,
        "out.weight": output_weight,
        "out.bias": output_bias,
    }
    return {"channels": channels, "hidden": hidden_size, "perception": perception}, weights


def _to_tensors(state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the entries of `state_dict` as finite float64 tensors on the CPU."""
    if not isinstance(state_dict, Mapping):
        raise ArgumentTypeError(
            f"`state_dict` must map names to tensors, got {type(state_dict).__name__}; pass module.state_dict(), "
            "torch.load(path, map_location='cpu', weights_only=True) or safetensors.torch.load_file(path)"
        )
    if nested_keys := [key for key, value in state_dict.items() if isinstance(value, Mapping)]:
        raise ArgumentTypeError(
            f"`state_dict` must map names to tensors, got nested dicts under {nested_keys}; "
            "pass the entry of this checkpoint that holds the model's weights"
        )
    tensors = {}
    for key, value in state_dict.items():
        if not isinstance(value, Tensor | np.ndarray):
            raise ArgumentTypeError(f"`state_dict[{key!r}]` must be a tensor or an array, got {type(value).__name__}")
        tensor = value.detach().cpu().double() if isinstance(value, Tensor) else torch.from_numpy(value.astype(float))
        if not tensor.float().isfinite().all():
            raise ValueError(f"`state_dict[{key!r}]` must be finite in float32, got NaN or infinity")
        tensors[str(key)] = tensor
    return tensors


def _format_shapes(tensors: Mapping[str, Tensor]) -> str:
    return str({key: tuple(tensor.shape) for key, tensor in tensors.items()})


def _find_layer_keys(tensors: Mapping[str, Tensor]) -> tuple[str, str]:
    """Return the keys of the hidden layer's weight and of the output layer's."""
    shapes = {
        key: tensor.shape[:2]
        for key, tensor in tensors.items()
        if tensor.ndim in (2, 4) and tensor.shape[2:] in ((), (1, 1)) and tensor.shape != (3, 3) and tensor.numel()
    }
    for hidden_key, output_key in itertools.permutations(shapes, 2):
        (hidden_size, feature_count), (channels, output_fan_in) = shapes[hidden_key], shapes[output_key]
        if hidden_size == output_fan_in and feature_count / channels in _PERCEPTION_BY_FILTER_COUNT:
            return hidden_key, output_key
    raise ValueError(
        "`state_dict` must have the weights of two Linear or 1×1 Conv2d layers, of shapes (H, 3C) or (H, 4C), and "
        f"(C, H), got {_format_shapes(tensors)}. For shapes (3C, H) and (H, C), use `GrowingRule.from_arrays`; "
        f"{_WRAP_ADVICE}"
    )


def _pop_bias(tensors: dict[str, Tensor], weight_key: str, size: int, other_layer_size: int) -> Tensor:
    """Remove and return the bias of the layer whose weight was at `weight_key`, or zeros if it has none."""
    if weight_key.endswith("weight"):
        keys = [weight_key.removesuffix("weight") + "bias"]
    elif size == other_layer_size:  # The shape does not tell which layer a bias belongs to.
        keys = []
    else:  # A bare parameter, such as w1. The name distinguishes a bias from a gain of the same shape.
        keys = [key for key in tensors if "bias" in key.lower() or key.rpartition(".")[2].lower().startswith("b")]
    keys = [key for key in keys if key in tensors and tensors[key].shape == (size,)]
    return tensors.pop(keys[0]) if len(keys) == 1 else torch.zeros(size, dtype=torch.float64)


def _resolve_filters(
    tensors: Mapping[str, Tensor], filter_names: tuple[str, ...], feature_order: FeatureOrder
) -> list[_Filter]:
    """Return the module's filters, in the order of its features. `tensors` holds those that it stores, if any."""
    stacks = [_identify_stack(key, tensor, feature_order) for key, tensor in tensors.items()]
    stored = list(dict.fromkeys(itertools.chain(*stacks)))
    scales = dict(stored)
    if len(scales) < len(stored) or not scales.keys() <= set(filter_names):
        raise ValueError(
            f"the hidden layer reads {len(filter_names)} features per channel, so the stored filters must be among "
            f"{filter_names}, each at one scale, got {[tuple(item) for item in stored]} in {list(tensors)}"
        )
    for stack in stacks:
        if len(stack) == len(filter_names):
            return stack
    if "laplacian" in filter_names:
        raise ValueError(
            "the hidden layer reads 4 features per channel, whose order and scales vary between ports; add the "
            "module's filters to `state_dict` under any key, as one (4, 3, 3) tensor in the order of its features"
        )
    gradient_scales = {scale for name, scale in stored if name in ("x", "y")} or {1.0}
    if len(gradient_scales) > 1:
        raise ValueError(
            f"the Sobel filters in {list(tensors)} have different scales, {sorted(gradient_scales)}, so their order "
            f"matters; replace them with one ({len(filter_names)}, 3, 3) tensor in the order of the module's features"
        )
    # A module that stores one Sobel filter transposes it for the other axis.
    scales = {"identity": 1.0} | dict.fromkeys("xy", gradient_scales.pop()) | scales
    return [_Filter(name, scales[name]) for name in filter_names]


def _identify_stack(key: str, tensor: Tensor, feature_order: FeatureOrder) -> list[_Filter]:
    """Return the distinct filters of `tensor` (..., 3, 3), in order. A depthwise weight repeats them per channel."""
    filters = [_identify_filter(key, weights) for weights in tensor.reshape(-1, 9)]
    distinct = list(dict.fromkeys(filters))
    if not 1 < len(distinct) < len(filters):
        return distinct
    repeat_count = len(filters) // len(distinct)
    layouts = {"by_filter": [item for item in distinct for _ in range(repeat_count)]}
    if "identity" in dict(distinct):  # Otherwise the state is concatenated to interleaved gradients.
        layouts["by_channel"] = distinct * repeat_count
    stored_order = next((order for order, layout in layouts.items() if layout == filters), None)
    if stored_order is None:
        raise ValueError(f"the filters in `state_dict[{key!r}]` are in neither `feature_order`; {_WRAP_ADVICE}")
    if stored_order != feature_order:
        raise ValueError(
            f"`feature_order` must be {stored_order!r} to match `state_dict[{key!r}]`, got {feature_order!r}"
        )
    return distinct


def _identify_filter(key: str, weights: Tensor) -> _Filter:
    for name, reference in _FILTERS.items():
        index = reference.abs().argmax()
        scale = float(weights[index] / reference[index])
        if scale and (weights - scale * reference).abs().max() <= _RELATIVE_TOLERANCE * abs(scale):
            return _Filter(name, scale)
    raise ValueError(
        f"each 3×3 filter in `state_dict[{key!r}]` must be a multiple of the identity, a Sobel filter or the Laplacian "
        f"[[1, 2, 1], [2, -12, 2], [1, 2, 1]], got {weights.view(3, 3).numpy().round(3).tolist()}; {_WRAP_ADVICE}"
    )
