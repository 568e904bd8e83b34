"""The tasks of a run: variants that take turns, or a curriculum of downscaled copies of a large target.

An update's cost is cubic in the target size, and a rule trained on one size quickly learns a slightly larger one.
"""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nca_envs.checks import check_int
from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.task import Task, get_damage_name
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.record import Record

from .. import user_code
from ..recipes.backpropagation import Backpropagation, TaskBackpropagation
from ..recipes.base import as_keywords, split_assignments
from .task_setup import compute_size_ratio, make_task

# Each stage's target is at most this many times as wide as the one before.
_MAX_SIZE_RATIO = 1.25
# The first stage gets this fraction of the updates, and the others divide the rest equally.
_FIRST_STAGE_FRACTION = 0.5
_MAX_VARIANTS = 256


class Stage(NamedTuple):
    """A range of updates on one task."""

    task: Task
    rollout: tuple[int, int]  # The minimum and maximum steps of a rollout.
    end: int  # The number of the stage's last update.


def plan_curricula(settings: TaskBackpropagation, env_kwargs: dict[str, Any]) -> tuple[Task, Record, list[list[Stage]]]:
    """Return the task and the record of the agent's env, and the stages of each variant.

    The variants are `env_variants`, or `task` if it is a tuple. `env_kwargs` are passed to `make_task`.
    """
    if isinstance(settings.task, tuple):
        check_int("the length of `task`", len(settings.task), 1, _MAX_VARIANTS)
        pairs = [make_task(dataclasses.replace(settings, task=source)) for source in settings.task]
        (task, record), variants = pairs[0], [variant for variant, _ in pairs]
    else:
        task, record = make_task(settings, **env_kwargs)
        if not settings.env_variants:
            return task, record, [_plan_stages(settings, task, env_kwargs)]
        check_int("the length of `env_variants`", len(settings.env_variants), 1, _MAX_VARIANTS)
        variants = [make_task(settings, _parse_variant(item), **env_kwargs)[0] for item in settings.env_variants]
    for variant in variants:
        _check_same_rule(task, variant)
    record.trained_on = list(dict.fromkeys(get_damage_name(item) for variant in variants for item in variant.damage))
    return task, record, [[Stage(item, _get_rollout_range(settings, item), settings.updates)] for item in variants]


def _parse_variant(variant: object) -> dict[str, Any]:
    if not isinstance(variant, str | Mapping):
        raise ArgumentTypeError(f"each of `env_variants` must be a dict or text such as grid_size=48, got {variant!r}")
    return as_keywords(split_assignments(variant) if isinstance(variant, str) else variant)


def _check_same_rule(task: Task, variant: Task) -> None:
    """Raise a ValueError unless one rule can act in both tasks."""
    expected, actual = (
        {
            "channels": item.shape[0],
            "input_channels": item.input_channels,
            "dimensions": len(item.shape) - 1,
            "torus": item.physics.torus,
            "max_update": item.physics.max_update,
        }
        for item in (task, variant)
    )
    for name, value in expected.items():
        if actual[name] != value:
            raise ValueError(f"each of `env_variants` or `task` must have {name}={value!r}, got {actual[name]!r}")


def _plan_stages(settings: TaskBackpropagation, task: Task, env_kwargs: dict[str, Any]) -> list[Stage]:
    """Return a run's stages, the last of which uses `task`. `env_kwargs` are those passed to `make_task`."""
    tasks = [*_make_smaller_tasks(settings, task, env_kwargs), task]
    fractions = np.linspace(_FIRST_STAGE_FRACTION, 1, len(tasks)).tolist() if len(tasks) > 1 else [1]
    return [
        Stage(stage_task, _get_rollout_range(settings, stage_task), round(fraction * settings.updates))
        for stage_task, fraction in zip(tasks, fractions, strict=True)
    ]


def _make_smaller_tasks(settings: TaskBackpropagation, task: Task, env_kwargs: dict[str, Any]) -> list[Task]:
    factor = compute_size_ratio(settings, task)
    if not settings.stages or factor <= _MAX_SIZE_RATIO or not isinstance(task, PictureTask):
        return []
    if not isinstance(settings, Backpropagation) or _is_size_dependent(settings, task):
        return []
    count = math.ceil(math.log(factor, _MAX_SIZE_RATIO))
    tasks = []
    for size in np.geomspace(task.target_size / factor, task.target_size, count, endpoint=False).round().tolist():
        # A downscaled target may be disconnected, or too small for the damage. That stage is skipped.
        with contextlib.suppress(ValueError):
            stage_settings = dataclasses.replace(settings, target_size=int(size), grid_size=None)
            tasks.append(make_task(stage_settings, **env_kwargs)[0])
    return tasks


def _is_size_dependent(settings: Backpropagation, task: PictureTask) -> bool:
    """Return whether the run uses custom code, arrays or a trained rule, any of which may assume the full size."""
    components = [settings.task, settings.loss, settings.physics, settings.objective, settings.rule]
    components += [task.start, *task.damage]
    return any(user_code.is_reference(component) or not isinstance(component, str | None) for component in components)


def _get_rollout_range(settings: TaskBackpropagation, task: Task) -> tuple[int, int]:
    bounds = settings.base_rollout if settings.rollout is None else settings.rollout
    if np.shape(bounds) != (2,):
        raise ValueError(f"`rollout` must be a pair (min_steps, max_steps), got {bounds!r}")
    min_steps = check_int("rollout[0]", bounds[0], 2, 10_000)
    max_steps = check_int("rollout[1]", bounds[1], min_steps, 10_000)
    factor = compute_size_ratio(settings, task) if settings.rollout is None else 1
    return round(min_steps * factor), round(max_steps * factor)
