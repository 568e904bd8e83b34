"""Capturing a training run's state for a checkpoint, and restoring it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..recipes.base import Settings, is_code_reference
from .hashing import SettingHashes, drop_mutated_paths, find_changed_path, hash_setting, hash_weights
from .run import Checkpointable, Run

RunState = dict[str, Any]


def capture_state(run: Run) -> RunState:
    """Return everything that `restore_state` needs, as plain data, arrays and tensors."""
    keys = dict.fromkeys(key for row in run.history for key in row)
    run.setting_hashes = drop_mutated_paths(run.setting_hashes, hash_settings(run.settings))
    return {
        "settings": {"name": run.name} | run.settings.described(),
        "objects": run.settings.objects(),
        "setting_hashes": run.setting_hashes,
        "target": _sample_target(run),
        "goal_hashes": _hash_goals(run),
        "parents": run.parents,
        "parts": {name: _get_state(component) for name, component in _get_checkpointables(run).items()},
        "history": {key: np.array([row.get(key, np.nan) for row in run.history]) for key in keys},
        "done": run.done,
        "seconds": run.seconds,
    }


def restore_settings(checkpoint: RunState, defaults: Settings, overrides: Mapping[str, Any]) -> Settings:
    """Return the settings with which the checkpoint's run started.

    Raises:
        ValueError: if `overrides` changes a setting, or omits one that was an object or a module:name reference.
    """
    # A setting that is newer than the checkpoint takes its class default, which reproduces the earlier behavior.
    original = type(defaults)().described() | {
        name: value for name, value in checkpoint["settings"].items() if name != "name"
    }
    requested = defaults.changed(overrides).described()
    recipe_values = defaults.described()
    for name, value in original.items():
        if name in overrides and requested[name] != value:
            raise ValueError(f"this run began with `{name}` {value!r} and cannot resume with {requested[name]!r}")
        is_custom_code = is_code_reference(name, value) and value != recipe_values[name]
        if name not in overrides and (is_custom_code or name in checkpoint.get("objects", ())):
            raise ValueError(f"pass `{name}` again to resume: a checkpoint stores no objects and imports no code")
    return defaults.changed(original | dict(overrides))


def hash_settings(settings: Settings) -> SettingHashes:
    """Return the hashes of the objects and code in `settings`, which `Settings.described` replaces by names."""
    hashes: SettingHashes = {}
    for name in settings.described():
        hashes |= hash_setting(name, getattr(settings, name), ignore_initial_weights=True)
    return hashes


def check_setting_hashes(checkpoint: RunState, setting_hashes: SettingHashes) -> None:
    """Raise a ValueError if an object or code among the settings differs from the run's."""
    if path := find_changed_path(checkpoint.get("setting_hashes", {}), setting_hashes):
        raise ValueError(f"{path} has changed since this run began: resume with its original value, or start a new run")


def restore_state(run: Run, checkpoint: RunState) -> None:
    """Load the checkpoint's state into a newly constructed `run`."""
    if not _is_same_target(checkpoint["target"], _sample_target(run)):
        raise ValueError("the image of `target` has changed since this run began: restore the original")
    if name := find_changed_path(checkpoint.get("goal_hashes", {}), _hash_goals(run)):
        raise ValueError(f"the image of the goal {name!r} has changed since this run began: restore the original")
    run.setting_hashes = checkpoint.get("setting_hashes", run.setting_hashes)
    run.parents = checkpoint.get("parents", run.parents)
    for name, component in _get_checkpointables(run).items():
        if name in checkpoint["parts"]:  # A part that is newer than the checkpoint keeps its initial state.
            _set_state(component, checkpoint["parts"][name])
    columns = checkpoint.get("history", {})
    for values in zip(*(column.tolist() for column in columns.values()), strict=True):
        run.history.append({key: value for key, value in zip(columns, values, strict=True) if not math.isnan(value)})
    run.done = checkpoint["done"]
    run.seconds = checkpoint["seconds"]


def _sample_target(run: Run) -> np.ndarray:
    """Return a target of the task, to detect a changed file, or 0 if the env is not a grid."""
    task = run.trainer.task
    return np.asarray(0 if task is None else task.draw_for_training(np.random.default_rng(0))[1])


def _hash_goals(run: Run) -> dict[str, str]:
    goals = () if run.trainer.task is None else run.trainer.task.goals
    return {goal.name: hash_weights({"target": goal.target}) for goal in goals}


def _is_same_target(stored: np.ndarray, target: np.ndarray) -> bool:
    if stored.dtype.kind == "i" and stored.ndim == 2:  # Version 1 stores a pattern as labels, not one-hot.
        target = target.argmax(0)
    return np.array_equal(stored, target)


def _get_checkpointables(run: Run) -> dict[str, Checkpointable]:
    return run.trainer.parts | {"torch": torch.default_generator}


def _get_state(component: Checkpointable) -> object:
    if isinstance(component, np.random.Generator):
        return component.bit_generator.state
    if isinstance(component, torch.Generator):
        return component.get_state()
    return component if isinstance(component, dict) else component.state_dict()


def _set_state(component: Checkpointable, state: Any) -> None:
    if isinstance(component, np.random.Generator):
        component.bit_generator.state = state
    elif isinstance(component, torch.Generator):
        component.set_state(state)
    elif isinstance(component, dict):
        component.update(state)
    else:
        component.load_state_dict(state)
