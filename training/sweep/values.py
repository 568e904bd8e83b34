"""Conversion of a sweep's values, from text, TOML or Python, to the types of their settings."""

import dataclasses
import math
import os
import typing
from collections.abc import Mapping
from numbers import Number
from typing import Any, Literal

import numpy as np

from nca_envs.checks import check_choice

from .. import user_code
from ..recipes import RECIPES, base
from ..substrate import settings as substrate

SUBSTRATE = "substrate"
# Each setting's values.
Grid = dict[str, list[Any]]


def normalize_setting_name(key: object) -> str:
    """Convert a key such as "target-size" to "target_size"."""
    return str(key).strip().replace("-", "_")


def get_setting_type(run: str, name: str) -> Any:
    """Return the type annotation of the setting `name` of `run`, or raise a ValueError if there is none."""
    settings_class = substrate.SweepSettings if run == SUBSTRATE else type(RECIPES[run].settings)
    setting_names = [field.name for field in dataclasses.fields(settings_class) if field.name != "seed"]
    check_choice(f"a setting of {run} (to vary the seed, use `seeds`)", name, setting_names)
    return typing.get_type_hints(settings_class)[name]


def parse_values(run: str, name: str, raw_values: object) -> list[Any]:
    """Return `raw_values` as a list of values of the type of the setting `name`.

    A list, a range or a 1-D array holds several values. So does a tuple, unless the setting's own values are tuples.
    Anything else is one value.
    """
    annotation = get_setting_type(run, name)
    takes_tuples = any(typing.get_origin(option) is tuple for option in (annotation, *typing.get_args(annotation)))
    if isinstance(raw_values, list | range) or (isinstance(raw_values, tuple) and not takes_tuples):
        candidates = list(raw_values)
    elif isinstance(raw_values, np.ndarray) and raw_values.ndim == 1:
        candidates = raw_values.tolist()
    else:
        candidates = [raw_values]
    try:
        values = [_parse_value(annotation, value) for value in candidates]
    except ValueError as error:
        raise ValueError(f"invalid values {candidates!r} for {name}: {error}") from error
    labels = [to_label(run, name, value) for value in values if not is_object(run, name, value)]
    if not values or len(set(labels)) < len(labels):
        raise ValueError(f"{name} must have at least one value, and each only once, got {candidates!r}")
    if name in substrate.RULE_SETTINGS and run == SUBSTRATE:
        for value in values:
            substrate.check_settings({name: value})
    return values


def is_object(run: str, name: str, value: object) -> bool:
    """Return whether `value` contains a function, class, instance or pixel data, which a sweep cannot store."""
    if run == SUBSTRATE:
        return name in substrate.CODE_SETTINGS and (callable(value) or isinstance(value, Mapping))
    return name in RECIPES[run].settings.changed({name: value}).objects()


def is_code_reference(name: str, value: object) -> bool:
    """Return whether resolving `value` of the setting `name`, of a recipe or the substrate, would import a module."""
    if name in substrate.CODE_SETTINGS:
        return isinstance(value, str | list | tuple) and ":" in str(value)
    return base.is_code_reference(name, value)


def to_label(run: str, name: str, value: object) -> Any:
    """Return `value` in JSON-serializable form, with each object replaced by its name."""
    if run != SUBSTRATE:
        return RECIPES[run].settings.changed({name: value}).described().get(name, value)
    if isinstance(value, Mapping):
        return tuple(map(str, value))  # The names of `measures`.
    return user_code.get_qualified_name(value) if is_object(run, name, value) else value


def _parse_value(annotation: Any, value: object) -> object:
    origin = typing.get_origin(annotation)
    options = typing.get_args(annotation)
    if type(None) in options:
        is_none = value is None or (isinstance(value, str) and value.strip().lower() == "none")
        # `grid_size` is one number or a tuple.
        is_sequence = len(options) == 3 and typing.get_origin(options[1]) is tuple and len(str(value).split()) > 1
        return None if is_none else _parse_value(options[is_sequence], value)
    if origin is typing.Union:  # A number or one of several string literals.
        number_type, names = options
        return _parse_value(names if str(value).strip() in typing.get_args(names) else number_type, value)
    if origin is tuple:
        return _parse_tuple(options, value)
    if annotation is str and isinstance(value, list | tuple) and value and not any(map(_is_plain_data, value)):
        return tuple(value)  # Several objects, such as the tasks of one run.
    if isinstance(value, list | tuple | Mapping):
        raise ValueError(f"each value must be a scalar, got {value!r}")
    if annotation is str and not isinstance(value, str | Number):
        return os.fspath(value) if isinstance(value, os.PathLike) else value  # A custom object.

    text = str(value).strip()
    if origin is Literal:
        by_text = {str(option): option for option in options}
        return by_text[check_choice("each value", text, by_text)]
    if annotation is bool:
        return check_choice("each value", text.lower(), ("true", "false")) == "true"
    if annotation is str:
        return text
    number = float(text)
    if not math.isfinite(number) or (annotation is int and number % 1):
        raise ValueError(f"each value must be a {'whole' if annotation is int else 'finite'} number, got {text}")
    return annotation(number)


def _is_plain_data(value: object) -> bool:
    return isinstance(value, str | Number | list | tuple | Mapping | None)


def _parse_tuple(options: tuple[Any, ...], value: object) -> object:
    """Parse a tuple from a sequence, space-separated text or a single item. Kwargs may be dicts."""
    if isinstance(value, Mapping) and options[0] is str:
        return dict(value)
    items: list[object]
    if value is None:
        items = []
    elif isinstance(value, str):
        items = list(value.split())
    else:
        items = list(value) if isinstance(value, list | tuple) else [value]
    if ... not in options and len(items) != len(options):
        raise ValueError(f"each value must have {len(options)} numbers, got {len(items)}")
    return tuple(
        dict(item) if isinstance(item, Mapping) and options[0] is str else _parse_value(options[0], item)
        for item in items
    )
