"""The tissue settings that are stored with a `state_dict`, for files whose constructor arguments are incomplete.

An SB3 zip stores the model's `policy_kwargs`. They do not describe a `rebuilt` policy that was assigned to
`model.policy`, and in release 0.1 they had no `defaults`.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from torch import Tensor

# Version 1 had no `defaults`, and its critic read the actor's features extractor. Version 2 kept the settings in the
# buffer `rebuilt_settings`. Version 3 keeps them in the metadata of the `state_dict`.
STATE_DICT_VERSION = 3
# The settings whose default has changed between releases. Every `state_dict` identifies them.
VERSIONED_SETTINGS = ("defaults", "input_scaling")


class _UnserializedSettings(OrderedDict[str, Any]):
    """Settings in a `state_dict` that has not been written to a file. They are pickled as a plain OrderedDict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self)


def write_settings(metadata: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Add `settings` to a module's `state_dict` metadata, as data that `torch.load(weights_only=True)` accepts."""
    data = {name: value for name, value in settings.items() if name != "cell"}
    text = json.dumps(data, default=lambda value: np.asarray(value).tolist())
    metadata["settings"] = _UnserializedSettings(json.loads(text))


def pop_stored_settings(state_dict: dict[str, Tensor], prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a `state_dict` read from a file requires, and remove version 2's buffer from it.

    The result is empty for the `state_dict` of a policy in memory.
    """
    inferred = _infer_settings(state_dict, prefix)
    if metadata.get("version") == STATE_DICT_VERSION:
        settings = metadata.get("settings", {})
        return {} if isinstance(settings, _UnserializedSettings) else inferred | settings
    encoded = state_dict.pop(prefix + "rebuilt_settings", None)
    return inferred if encoded is None else inferred | json.loads(bytes(encoded.tolist()))


def _infer_settings(state_dict: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    """Return the settings that the keys of `state_dict` identify. A partial `state_dict` may identify none."""
    keys = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
    settings = {}
    if "controller.project.weight" in keys:
        settings["input_scaling"] = "sqrt" if "controller.sqrt_offset" in keys else "linear"
    if "critic.0.weight" in keys:
        settings["defaults"] = "tissue" if "critic.scale" in keys else "sb3"
    elif "critic.1.weight" in keys:
        settings["defaults"] = "tissue-v2"
    return settings
