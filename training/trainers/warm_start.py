"""The env settings that a rule was built or trained for, and that a warm start therefore keeps."""

import functools
from typing import Any

import gymnasium as gym

from nca_envs.morphogenesis.physics import get_built_in_name
from nca_envs.morphogenesis.task import DEFAULT_PHYSICS_SETTINGS
from nca_policies.rules.base import Rule
from nca_policies.rules.custom import unwrap_compiled
from nca_policies.serialization.physics_settings import MissingPhysics

from .. import user_code
from ..recipes.backpropagation import INHERITED_SETTINGS, Backpropagation, TaskBackpropagation


def resolve_starting_rule(settings: TaskBackpropagation) -> TaskBackpropagation:
    """Import `rule` if it is a module:name reference, so that an instance supplies its `INHERITED_SETTINGS`."""
    if not user_code.is_reference(settings.rule):
        return settings
    explicit = {name: getattr(settings, name) for name in INHERITED_SETTINGS if hasattr(settings, name)}
    explicit = {name: value for name, value in explicit.items() if value != getattr(type(settings), name)}
    return settings.changed(explicit | {"rule": user_code.resolve(settings.rule)})


def get_inherited_env_kwargs(settings: TaskBackpropagation, rule_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the env kwargs that follow from the rule, and that `settings` do not state.

    Raises:
        ValueError: if the rule was trained under a custom physics that neither it nor `settings` supplies.
    """
    if settings.task is not None:
        return {}
    rule = unwrap_compiled(settings.rule)
    if not isinstance(settings, Backpropagation):
        is_trained_here = isinstance(rule, Rule) and rule.record.env_id == settings.env
        has_fire_rate = is_trained_here and "fire_rate" in rule.record.env_kwargs
        return {"fire_rate": rule.physics.fire_rate} if has_fire_rate else {}
    if not isinstance(rule, Rule):
        fixed_kwargs = rule.keywords if isinstance(rule, functools.partial) else {}
        return _get_perception_kwargs((fixed_kwargs | rule_kwargs).get("perception"))
    if rule.record.env_id is None:
        env_kwargs = _get_perception_kwargs(getattr(rule, "perception", None))
    else:
        env_kwargs = {name: True for name in ("seed_heading", "morphogen") if rule.record.env_kwargs.get(name)}
    return env_kwargs | _get_physics_kwargs(settings, rule)


def _get_perception_kwargs(perception: object) -> dict[str, Any]:
    return {"seed_heading": True} if perception == "steerable" else {}


def _get_physics_kwargs(settings: Backpropagation, rule: Rule) -> dict[str, Any]:
    physics = rule.physics
    env_kwargs: dict[str, Any] = {}
    if physics.fire_rate != DEFAULT_PHYSICS_SETTINGS["fire_rate"]:
        env_kwargs["fire_rate"] = physics.fire_rate
    # A registered `max_update` is specific to its env id, so only an override of it is inherited.
    spec = gym.registry.get(rule.record.env_id or "")
    registered_bound = (DEFAULT_PHYSICS_SETTINGS | (spec.kwargs if spec else {}))["max_update"]
    if rule.record.env_kwargs.get("max_update", registered_bound) != registered_bound:
        env_kwargs["max_update"] = rule.record.env_kwargs["max_update"]
    if settings.physics is not None:
        return env_kwargs

    if isinstance(physics, MissingPhysics):
        physics.raise_error()
    name = get_built_in_name(physics)
    if name is None:
        return {"physics": physics.with_settings(torus=settings.torus, state_noise=settings.state_noise)}
    return env_kwargs if name == "growing" else env_kwargs | {"physics": name}
