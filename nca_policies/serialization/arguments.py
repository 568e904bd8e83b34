"""Constructor arguments in a file. Data is stored; code is only named, and must be passed to `load` again."""

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..record import is_absolute_path, is_serializable, walk_nested

_TUPLE = "$tuple"
_PATH = "a path"


def split(kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Return a document's `settings`, and its `code`: the name of each argument that would not round-trip."""
    return {
        "settings": {key: _encode(value) for key, value in kwargs.items() if _can_round_trip(value)},
        "code": {key: _get_code_name(value) for key, value in kwargs.items() if not _can_round_trip(value)},
    }


def read_kwargs(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `document` stores."""
    return {key: _decode(value) for key, value in document["settings"].items()}


def get_class(source: object) -> Any:
    """Return the class of `source`: a class, a `functools.partial` of one, or an instance."""
    if isinstance(source, functools.partial):
        return source.func
    return source if isinstance(source, type) else type(source)


def get_partial_kwargs(source: object) -> dict[str, Any]:
    """Return the kwargs that a `functools.partial` supplies. A class supplies none."""
    return source.keywords if isinstance(source, functools.partial) else {}


def get_serializable_defaults(cls: type) -> dict[str, Any]:
    """Return the constructor defaults of `cls` that a file can store."""
    parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return {parameter.name: parameter.default for parameter in parameters if _can_round_trip(parameter.default)}


def check_class(source: object, expected: str) -> None:
    """Raise a ValueError unless the class of `source` has the name `expected`."""
    name = getattr(get_class(source), "__name__", repr(source))
    if name != expected:
        raise ValueError(f"`rule` must be the file's class {expected}, got {name}")


def make_missing_class_error(document: Mapping[str, Any], role: str) -> ValueError:
    """Return the error for a file of a custom class, loaded without `rule`. `role` is "rule" or "policy"."""
    return ValueError(f"this file stores the custom {role} {document['class']!r}; pass its class as `rule`")


def check_supplied(document: Mapping[str, Any], name: str, supplied: Mapping[str, object]) -> None:
    """Raise a ValueError unless `supplied` has all the code that `document` names, and matches its stored data."""
    # Data in place of code is an instance's default, so it counts as missing. Only a path may be a string.
    missing = {
        key: code_name
        for key, code_name in document.get("code", {}).items()
        if key not in supplied or (_can_round_trip(supplied[key]) and code_name != _PATH)
    }
    if missing:
        listed = ", ".join(f"{key} ({code_name})" for key, code_name in missing.items())
        example = ", ".join(f"{key}=..." for key in missing)
        raise ValueError(
            f"this {name} was built with a custom {listed}, which a file cannot store; "
            f"pass rule=functools.partial({name}, {example})"
        )
    for key, value in read_kwargs(document).items():
        if key in supplied and not _is_equal(supplied[key], value):
            raise ValueError(f"`rule` must have the file's {key}={value!r}, got {key}={supplied[key]!r}")


def _can_round_trip(value: Any) -> bool:
    """Stricter than `is_serializable`: an enum or a Path would change type, and absolute paths are never stored."""
    return is_serializable(value) and all(
        item.dtype.kind in "biuf"
        if isinstance(item, np.ndarray | np.generic)
        else type(item) in (list, tuple, dict, bool, int, float, str, type(None)) and not is_absolute_path(item)
        for item in walk_nested(value)
    )


def _get_code_name(value: object) -> str:
    if isinstance(value, os.PathLike) or is_absolute_path(value):
        return _PATH
    return getattr(value, "__name__", type(value).__name__)


def _encode(value: Any) -> Any:
    """Mark tuples, which JSON would turn into lists."""
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_encode(item) for item in value]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    return value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        if _TUPLE in value:
            return tuple(_decode(value[_TUPLE]))
        return {key: _decode(item) for key, item in value.items()}
    return [_decode(item) for item in value] if isinstance(value, list) else value


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_equal(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_is_equal, left, right))
    return bool(np.array_equal(left, right))
