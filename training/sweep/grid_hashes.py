"""Hashes of the objects and goal images in a sweep's grid, of which the stored plan has only the names."""

import hashlib
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ..runs.hashing import SettingHashes, find_changed_path, hash_setting
from .plan import Plan
from .values import is_code_reference

# For each setting, the hashes of each of its values.
GridHashes = dict[str, list[SettingHashes]]


def hash_grid(plan: Plan) -> GridHashes:
    """Return the hashes of the settings that have any."""
    hashes = {name: [_hash_value(name, value) for value in values] for name, values in plan.grid.items()}
    return {name: value_hashes for name, value_hashes in hashes.items() if any(value_hashes)}


def reconcile_grid_hashes(
    plan: Plan, stored: GridHashes, actual: GridHashes, succeeded_runs: Collection[int]
) -> GridHashes:
    """Return the hashes with which a sweep resumes: `stored` for the values that `succeeded_runs` used, else `actual`.

    A value whose runs all failed may therefore change, so that its code can be fixed.

    Raises:
        ValueError: if a value that one of `succeeded_runs` used has changed.
    """
    conditions = list(itertools.product(*(range(len(values)) for values in plan.grid.values())))
    reconciled = stored | {name: list(value_hashes) for name, value_hashes in actual.items()}
    for axis, name in enumerate(plan.grid):
        if name not in stored or name not in actual:
            continue
        for index in sorted({conditions[run // plan.seeds][axis] for run in succeeded_runs}):
            if path := find_changed_path(stored[name][index], actual[name][index]):
                raise ValueError(
                    f"{path} has changed since this sweep began (value {index} of {name} in the grid): "
                    "resume with its original value, or start a new sweep"
                )
            reconciled[name][index] = stored[name][index]
    return reconciled


def drop_mutated_grid_paths(stored: GridHashes, initial: GridHashes, plan: Plan) -> GridHashes:
    """Return `stored` without the paths in the plan's objects that runs in this process have changed from `initial`."""
    remaining = dict(stored)
    for name, initial_hashes in initial.items():
        remaining[name] = []
        for stored_hashes, before, value in zip(stored[name], initial_hashes, plan.grid[name], strict=True):
            after = before | _hash_objects(name, value)
            remaining[name].append(
                {path: digest for path, digest in stored_hashes.items() if after.get(path) == before.get(path)}
            )
    return remaining


def _hash_objects(name: str, value: Any) -> SettingHashes:
    """Skip module:name, which only workers import: a module that crashes on import must fail only its own runs."""
    return {} if is_code_reference(name, value) else hash_setting(name, value)


def _hash_value(name: str, value: Any) -> SettingHashes:
    hashes = _hash_objects(name, value)
    if name == "target" and isinstance(value, Mapping | tuple):  # The plan's `pictures` cover a single image.
        for goal in value.values() if isinstance(value, Mapping) else value:
            if isinstance(goal, str | os.PathLike) and (path := Path(goal).expanduser()).is_file():
                hashes[f"the goal image {os.fspath(goal)!r}"] = hashlib.sha256(path.read_bytes()).hexdigest()
    return hashes
