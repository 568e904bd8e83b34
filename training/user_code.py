"""Custom components: objects in Python, or module:name references on the command line."""

import functools
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

_named_modules: set[str] = set()


def is_reference(value: object) -> bool:
    """Return whether `value` is a string of the form module:name."""
    if not isinstance(value, str):
        return False
    module, colon, name = value.partition(":")
    return bool(colon) and all(map(str.isidentifier, (*module.split("."), *name.split("."))))


def resolve(value: Any) -> Any:
    """Import a module:name reference, also from the working directory. Return any other `value` unchanged."""
    if not is_reference(value):
        return value
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    _named_modules.add(value.partition(":")[0].partition(".")[0])
    try:
        return pkgutil.resolve_name(value)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {value!r}: {error}") from error


def resolve_instance(value: Any) -> Any:
    """Return `resolve(value)`, instantiated if it is a class."""
    resolved = resolve(value)
    return resolved() if isinstance(resolved, type) else resolved


def get_qualified_name(value: object) -> str:
    """Return module:name of a function or class, or of the type of any other `value`."""
    if isinstance(value, functools.partial):
        return get_qualified_name(value.func)
    definition: Any = value if hasattr(value, "__qualname__") else type(value)
    return f"{definition.__module__}:{definition.__qualname__}"


def clear_named_modules() -> None:
    """Forget the modules that `resolve` has imported. Each command calls this first."""
    _named_modules.clear()


def is_from_user_code(error: BaseException | None) -> bool:
    """Return whether the traceback of `error`, or of its cause, includes a module that `resolve` imported."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in _named_modules and not package.startswith("nca_"):
                return True
        error = error.__cause__
    return False
