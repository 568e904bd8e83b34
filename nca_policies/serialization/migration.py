"""Migration of an agent's document from earlier format versions to the current one, preserving its meaning.

The constants here are those of the release that wrote the files, so they must not change with the code.
"""

from typing import Any

import numpy as np

from .class_registry import CUSTOM_POLICY, CUSTOM_RULE, POLICIES

_GRID_SIZES = {"NCA/Regenerate-v0": 32, "NCA/Grow-v0": 32, "NCA/Persist-v0": 32, "NCA/Regrow-v0": 72}
_DEFAULT_GRID_SIZE = 32
_LIFE_THRESHOLD = 0.1
_MORPHOGEN_CHANNELS = 2

_IMAGE_SETTINGS = {"fire_rate": 0.5, "max_update": 1.0, "torus": False, "state_noise": 0.0}
# The name and the settings of each grid id's physics.
_REGISTERED_PHYSICS = {
    **dict.fromkeys((*_GRID_SIZES, "NCA/Morph-v0", "NCA/Regenerate3D-v0"), ("growing", _IMAGE_SETTINGS)),
    "NCA/Regrow-v0": ("growing", _IMAGE_SETTINGS | {"max_update": 32.0}),
    "NCA/Pattern-v0": ("always-alive", _IMAGE_SETTINGS | {"fire_rate": 1.0, "max_update": 32.0}),
}
# How a recipe's settings could refer to a built-in physics.
_BUILT_IN_REFERENCES = {
    "nca_envs:Physics": "always-alive",
    "nca_envs.grid.physics:Physics": "always-alive",
    "nca_envs:GrowingPhysics": "growing",
    "nca_envs.morphogenesis.physics:GrowingPhysics": "growing",
}


def upgrade_document(document: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a document of `version` in the current version."""
    for migrate in (from_version_1, from_version_2)[version - 1 :]:
        document = migrate(document)
    return document


def from_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 2 document as version 3, in which a rule has `physics`. `document` is not modified."""
    record = _mark_custom_damage(_restore_built_in_physics(document["record"]))
    if document["kind"] in (*POLICIES, CUSTOM_POLICY):
        return document | {"record": record}
    return document | {"record": record, "physics": _infer_physics(document, record)}


def _restore_built_in_physics(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 dropped a built-in physics class from `env_kwargs` as if it were custom code, but a recipe names it."""
    reference = record.get("training", {}).get("recipe", {}).get("physics")
    if "physics" not in record.get("missing", ()) or reference not in _BUILT_IN_REFERENCES:
        return record
    return record | {
        "env_kwargs": record["env_kwargs"] | {"physics": _BUILT_IN_REFERENCES[reference]},
        "missing": [name for name in record["missing"] if name != "physics"],
    }


def _mark_custom_damage(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 dropped a custom damage function from `env_kwargs` without listing it in `missing`."""
    has_custom_damage = any(":" in name for name in record.get("trained_on") or ())
    if not has_custom_damage or "damage" in record["env_kwargs"] or "task" in record.get("missing", ()):
        return record
    return record | {"missing": [*record.get("missing", ()), "damage"]}


def _infer_physics(document: dict[str, Any], record: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `physics` entry for the recorded env, or None if the record does not describe a grid env."""
    env_kwargs = record.get("env_kwargs", {})
    unregistered = None, _IMAGE_SETTINGS | {"max_update": document["max_update"]}
    name, defaults = _REGISTERED_PHYSICS.get(record.get("env_id") or "", unregistered)
    settings = {key: env_kwargs.get(key, default) for key, default in defaults.items()}
    # Only some ways of saving set the rule's flag, and a user could set it without the env's.
    settings["torus"] = bool(settings["torus"] or document.get("torus"))
    if {"physics", "task"} & set(record.get("missing", ())):
        return {"class": None, "settings": settings}
    return None if name is None else {"name": env_kwargs.get("physics", name), "settings": settings}


def from_version_1(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 1 document as version 2. `document` is not modified."""
    upgraded: dict[str, Any] = document | {"record": _add_centered_seed(document["record"])}
    if document["kind"] in POLICIES:
        return upgraded

    # Version 1 has the flag `morphogen` where version 2 has `input_channels`.
    upgraded["input_channels"] = _MORPHOGEN_CHANNELS * upgraded.pop("morphogen", False)
    settings = upgraded["settings"] = dict(document["settings"])
    if "active_channels" in settings and "morphogen" in settings:  # A `CellRule`, or a subclass of it.
        settings["input_channels"] = _MORPHOGEN_CHANNELS * settings.pop("morphogen")
    upgraded["channels"] = settings["channels"]
    if document["kind"] == CUSTOM_RULE:
        # The stored name may be a submodule's, and version 1 accepted any class with matching weights.
        upgraded["check_class"] = False
    return upgraded


def _add_centered_seed(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always seeded the grid's center. Set `seed_cell` wherever the task could now choose another cell."""
    env_kwargs = record.get("env_kwargs", {})
    target = env_kwargs.get("target")
    # The pattern env's target is a plane of labels, and an image is RGBA.
    is_image = isinstance(target, np.ndarray) and target.ndim == 3 and len(target) == 4
    is_named = isinstance(target, str) and record["env_id"] in _GRID_SIZES
    if not is_image and not is_named:
        return record
    grid_size = env_kwargs.get("grid_size", _GRID_SIZES.get(record["env_id"], _DEFAULT_GRID_SIZE))
    center = grid_size // 2
    if is_image:
        row, column = (center - (grid_size - length) // 2 for length in target.shape[1:])
        if _is_connected_to(target[3] > _LIFE_THRESHOLD, row, column):
            return record
    return record | {"env_kwargs": env_kwargs | {"seed_cell": [center, center]}}


def _is_connected_to(mature: np.ndarray, row: int, column: int) -> bool:
    """Return whether all living cells are connected to (row, column), in which case the task leaves the seed there."""
    from scipy import ndimage  # Only version 1 files need this slow import.

    neighborhood = np.ones((3, 3), bool)
    labels, count = ndimage.label(ndimage.binary_dilation(np.pad(mature, 1), neighborhood), neighborhood)
    return count == 1 and bool(labels[row + 1, column + 1])
