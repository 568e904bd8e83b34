"""The validation of backpropagation's settings, and the rule, loss, policy and device that they describe."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nca_envs.checks import check_choice, check_float, check_int
from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.task import Task, stack_setups
from nca_envs.morphogenesis.rotation import AnyRotation
from nca_policies.rules.base import Rule
from nca_policies.rules.custom import make_rule
from nca_policies.rules.registry import LOCAL_RULES

from .. import user_code
from ..recipes.backpropagation import TaskBackpropagation
from ..recipes.base import as_keywords
from ..runs.devices import resolve_device, select_training_device
from .losses import Loss
from .replacement import DefaultReplacement, ReplacementPolicy
from .stages import Stage

_MAX_ELEMENTS = 2**29  # Two gigabytes of states.
# The default `switch_probability` of a task with several goals.
_GOAL_SWITCH_PROBABILITY = 0.5


def check_settings(settings: TaskBackpropagation, stages: Sequence[Stage]) -> None:
    """Raise a ValueError if a setting is invalid, or needs too much memory in one of `stages`."""
    batch_size = check_int("batch_size", settings.batch_size, 1, 1024)
    pool_size = check_int("pool_size", settings.pool_size, batch_size, 16_384)
    for task, (min_steps, max_steps), _ in stages:
        check_int("pool_size × channels × cells", pool_size * math.prod(task.shape), 1, _MAX_ELEMENTS)
        rollout_elements = batch_size * max_steps * task.shape[0] * _count_living_cells(task)
        check_int("batch_size × rollout × channels × living cells", rollout_elements, 0, _MAX_ELEMENTS)
        check_int("loss_count", settings.loss_count, 1, min_steps)
    for count in settings.wounds or (0,):
        check_int("wounds", count, 1, 100)
    check_float("loss_power", settings.loss_power, 0, 2, above=True)
    check_float("tolerance", settings.tolerance, 0, 4)
    for name in ("young_wounds", "practice_noise", "restart_share", "damage_probability"):
        check_float(name, getattr(settings, name), 0, 1)
    if settings.switch_probability is not None:
        check_float("switch_probability", settings.switch_probability, 0, 1)
    check_float("learning_rate", settings.learning_rate, 0, 10, above=True)


def _count_living_cells(task: Task) -> int:
    """Return the approximate number of cells of one grid that a rollout computes."""
    grids, targets, inputs = stack_setups(task, [task.draw_for_training(np.random.default_rng(0))])
    if task.physics.has_kernels:
        return int((targets.any(1) | grids.any(1)).sum())
    return int(task.physics.alive(grids, inputs).sum()) if task.physics.has_fixed_mask else math.prod(task.shape[1:])


def make_custom_loss(settings: TaskBackpropagation, task: Task) -> Loss | None:
    """Return the user's loss or else the recipe's own, or None if `DefaultLoss` applies."""
    return settings.make_default_loss(task) if settings.loss is None else _resolve_callable("loss", settings.loss)


def get_switch_probability(settings: TaskBackpropagation, task: Task) -> float:
    if settings.switch_probability is None:
        return _GOAL_SWITCH_PROBABILITY if len(task.goals) > 1 else 0
    return settings.switch_probability


def make_policy(settings: TaskBackpropagation, task: Task) -> ReplacementPolicy:
    if settings.replacement is not None:
        return _resolve_callable("replacement", settings.replacement)
    return DefaultReplacement(
        restart_share=settings.restart_share,
        tolerance=settings.tolerance,
        young_wounds=settings.young_wounds if task.damage else 0,
        switch_probability=get_switch_probability(settings, task),
        damage_probability=settings.damage_probability,
    )


def _resolve_callable(name: str, source: Any) -> Any:
    function = user_code.resolve_instance(source)
    if not callable(function):
        raise ArgumentTypeError(f"`{name}` must be a callable or module:function, got {source!r}")
    return function


def get_rule_kwargs(settings: TaskBackpropagation) -> dict[str, Any]:
    """Return `perception` and `hidden` for the growing rule, overridden by `rule_settings`."""
    growing_kwargs = {"perception": user_code.resolve(settings.perception), "hidden": settings.hidden}
    kwargs = {name: value for name, value in growing_kwargs.items() if value is not None and settings.rule == "growing"}
    return kwargs | as_keywords(settings.rule_settings)


def make_task_rule(settings: TaskBackpropagation, kwargs: dict[str, Any], task: Task) -> Rule:
    """Return the rule to train on `task`. A class receives `kwargs`."""
    source = user_code.resolve(settings.rule)
    if source is settings.rule and isinstance(source, str):
        source = LOCAL_RULES[check_choice("`rule`, unless it is a Module subclass or instance,", source, LOCAL_RULES)]
    for name in sorted({"channels", "max_update"} & kwargs.keys()):
        raise ValueError(f"`rule_settings` must not contain {name!r}, because the env determines it")
    kwargs = kwargs | {"channels": task.shape[0] + task.input_channels}
    rule = make_rule(source, kwargs, task.physics.max_update, task.input_channels, len(task.shape) - 1)
    rule.physics = task.physics
    return rule


def has_custom_code(settings: TaskBackpropagation, stages: Sequence[Stage], rule: Rule) -> bool:
    """Return whether an update calls code from outside this package. A task's own methods run between updates."""
    for source in (settings.loss, settings.replacement):
        if source is not None and not (isinstance(source, str) and _is_built_in(source)):
            return True
    components: list[object] = [rule, *(part for task, _, _ in stages for part in (task.physics, task.objective))]
    components.append(settings)  # A subclass may define its own loss.
    if callable(perception := getattr(rule, "perception", None)):
        components.append(perception)
    return not all(_is_built_in(user_code.get_qualified_name(part)) for part in components) or any(
        not type(module).__module__.startswith(("torch.", "nca_policies.")) for module in rule.modules()
    )


def _is_built_in(reference: str) -> bool:
    return reference.partition(":")[0].partition(".")[0] in ("nca_envs", "nca_policies", "nca_training")


def choose_device(settings: TaskBackpropagation, stages: Sequence[Stage], rule: Rule) -> torch.device:
    """For "auto", select a usable GPU. Custom code may hold CPU tensors, and `AnyRotation` searches on the host."""
    if settings.device != "auto":
        return resolve_device(settings.device)
    if has_custom_code(settings, stages, rule) or isinstance(stages[0].task.objective, AnyRotation):
        return torch.device("cpu")
    task, (_, max_steps), _ = max(stages, key=lambda stage: math.prod(stage.task.shape) * stage.rollout[1])
    pool_size = settings.pool_size * len(stages)
    return select_training_device(rule, task, batch_size=settings.batch_size, pool_size=pool_size, max_steps=max_steps)
