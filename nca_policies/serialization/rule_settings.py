"""A rule's class and constructor arguments as plain data, and back."""

import functools
import importlib
import inspect
from typing import Any

from torch import nn

from ..rules.base import Rule
from ..rules.custom import (
    ModuleRule,
    RuleSource,
    as_rule,
    build_module,
    copy_uncompiled,
    to_keyword_partial,
    unwrap_compiled,
)
from . import arguments, physics_settings
from .class_registry import CUSTOM_RULE, RULES


def describe(rule: Rule) -> dict[str, Any]:
    """Return a rule's document, without its weights and its record."""
    cls = type(_unwrap_module(rule))
    document = arguments.split(_get_constructor_kwargs(rule))
    document |= {key: getattr(rule, key) for key in ("channels", "max_update", "input_channels", "torus", "dimensions")}
    document["physics"] = physics_settings.describe(rule)
    if RULES.get(cls.__name__) == cls.__module__:
        return document | {"kind": cls.__name__}
    has_unknown_arguments = isinstance(rule, ModuleRule) and rule.kwargs is None
    return document | {"kind": CUSTOM_RULE, "class": cls.__name__, "unknown_arguments": has_unknown_arguments}


def build(document: dict[str, Any], custom_source: RuleSource | None) -> Rule:
    """Return the untrained rule of `document`. Raise a ValueError if `custom_source` is incomplete or differs."""
    source = _resolve_source(document, custom_source)
    kwargs = None
    if isinstance(source, nn.Module):
        if isinstance(source, Rule):
            _check_instance(document, source)
        module = copy_uncompiled(source)
    else:
        arguments.check_supplied(document, arguments.get_class(source).__name__, arguments.get_partial_kwargs(source))
        if document.get("unknown_arguments") and isinstance(source, type):
            _check_takes_only_channels(source)
        module, kwargs = build_module(source, arguments.read_kwargs(document))
    channels = document.get("channels") or document["settings"]["channels"]
    rule = as_rule(module, kwargs, channels, document["max_update"], document["input_channels"])
    rule.torus = document.get("torus", False)
    rule.dimensions = document.get("dimensions", 2)
    entry = document["physics"]
    return rule if entry is None else rule.with_physics(physics_settings.build(entry))


def _unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside a `ModuleRule`, or else `module` itself, uncompiled."""
    module = unwrap_compiled(module)
    return unwrap_compiled(module.module) if isinstance(module, ModuleRule) else module


def _get_constructor_kwargs(rule: Rule) -> dict[str, Any]:
    """Return the kwargs that reconstruct `rule`. Defaults are included, since the class may be edited later."""
    was_captured = rule.kwargs is not None if isinstance(rule, ModuleRule) else type(rule).settings is Rule.settings
    if was_captured:
        return arguments.get_serializable_defaults(type(_unwrap_module(rule))) | rule.settings()
    return rule.settings() | {"channels": rule.channels}


def _check_instance(document: dict[str, Any], rule: Rule) -> None:
    name = type(rule).__name__
    kwargs = _get_constructor_kwargs(rule)
    kwargs.pop("max_update", None)  # The file's bound replaces it.
    arguments.check_supplied(document, name, kwargs)
    missing = document["settings"].keys() - kwargs.keys() - {"channels", "max_update"}
    if missing:
        raise ValueError(f"`rule` must be a {name} built with {', '.join(sorted(missing))}, which the instance lacks")


def _resolve_source(document: dict[str, Any], custom_source: RuleSource | None) -> RuleSource:
    kind = document["kind"]
    if custom_source is None:
        if kind == CUSTOM_RULE:
            raise arguments.make_missing_class_error(document, "rule")
        return getattr(importlib.import_module(RULES[kind]), kind)
    if isinstance(custom_source, nn.Module):
        custom_source = _unwrap_module(custom_source)
    elif isinstance(custom_source, functools.partial):
        custom_source = to_keyword_partial(custom_source)
    if document.get("check_class", True):
        arguments.check_class(custom_source, document.get("class", kind))
    return custom_source


def _check_takes_only_channels(cls: type) -> None:
    _, *parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    extra_names = [name for name in parameters if name != "channels"]
    if extra_names:
        raise ValueError(
            f"this {cls.__name__} was saved from an instance, so the file lacks its {', '.join(extra_names)}; "
            f"pass an instance or functools.partial({cls.__name__}, ...) as `rule`"
        )
