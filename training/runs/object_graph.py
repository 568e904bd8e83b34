"""Traversing a setting's value: containers, attributes, `functools.partial` arguments, closures and globals."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import user_code
from ..recipes.base import as_keywords, is_code_reference

# The settings from which the trained network is built.
NETWORK_SETTINGS = frozenset({"rule", "rule_settings", "perception", "policy", "policy_settings"})

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, type(None), np.generic)
_LIBRARY_DIRECTORIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


class Node(NamedTuple):
    """One object that a setting refers to."""

    path: str  # Such as "loss.keywords['price']".
    value: Any
    is_captured: bool  # Whether `path` passes through a function or a class, and not only through arguments.


def walk_setting(name: str, value: Any) -> Iterator[Node]:
    """Yield the setting's value and everything that it refers to, breadth first. module:name is imported."""
    if name != "env" and is_code_reference(name, value):
        # The trainer reports import errors, and a sweep's module may exist only on its workers.
        with contextlib.suppress(ValueError):
            value = _resolve_references(name, value)
    queue = deque([Node(name, value, is_captured=False)])
    visited: dict[int, object] = {}  # The values keep temporary objects alive, so that no id is reused.
    while queue:
        node = queue.popleft()
        yield node
        if id(node.value) not in visited:
            visited[id(node.value)] = node.value
            is_captured = node.is_captured or isinstance(node.value, types.FunctionType | type)
            queue.extend(Node(node.path + suffix, child, is_captured) for suffix, child in _iter_children(node.value))


def is_literal(value: object) -> bool:
    """Return whether `value` is a scalar, or nested lists and tuples of scalars."""
    return all(map(is_literal, value)) if isinstance(value, list | tuple) else isinstance(value, _SCALAR_TYPES)


def is_torch_module(value: object) -> bool:
    """Return whether `value` is an `nn.Module`, without importing torch, which a substrate sweep does not need."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_array(value: object) -> bool:
    """Return whether `value` is a NumPy array or a tensor."""
    return isinstance(value, np.ndarray) or ("torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor))


def get_training_info(module: object) -> dict[str, Any]:
    """Return a module's `record.training`, which is empty if it has none."""
    return getattr(getattr(module, "record", None), "training", {})


def walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield `code` and the code of every function nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from walk_code(constant)


def _resolve_references(name: str, value: Any) -> Any:
    if name.endswith("_settings"):
        return as_keywords(value)
    return tuple(map(user_code.resolve, value)) if isinstance(value, list | tuple) else user_code.resolve(value)


def _is_user_code(definition: types.FunctionType | type) -> bool:
    """Installed libraries and this package are identified by name alone, so that an upgrade changes no setting."""
    module_name = definition.__module__ or ""
    if module_name.startswith("nca_") or module_name in sys.builtin_module_names:
        return False
    if isinstance(definition, type):
        filename = getattr(sys.modules.get(module_name), "__file__", None) or ""
    else:
        filename = definition.__code__.co_filename
    return not filename.startswith(_LIBRARY_DIRECTORIES)


def _iter_children(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each object that `value` refers to, with the suffix that it adds to the path."""
    if is_literal(value) or is_array(value) or isinstance(value, types.ModuleType):
        return
    if isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            yield f"[{key if is_literal(key) else index!r}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield from {".__func__": value.__func__, ".__self__": value.__self__}.items()
    elif isinstance(value, property):
        yield ".fget", value.fget
    elif isinstance(value, functools.cached_property):
        yield ".func", value.func
    elif isinstance(value, type):
        yield from _iter_class_attributes(value)
    elif isinstance(value, types.FunctionType):
        yield from _iter_function_variables(value)
    elif isinstance(value, staticmethod | classmethod) or (callable(value) and hasattr(value, "__wrapped__")):
        yield ".__wrapped__", value.__wrapped__
    elif _contains_settings(value):
        yield ".__class__", type(value)
        yield from ((f".{name}", item) for name, item in _get_attributes(value).items())


def _contains_settings(instance: object) -> bool:
    """Exclude other libraries' instances, such as loggers: they differ between processes and affect no result."""
    if callable(instance) or dataclasses.is_dataclass(instance):
        return True
    if isinstance(instance, argparse.Namespace | types.SimpleNamespace):
        return True
    return any(_is_user_code(cls) or cls.__module__.startswith("nca_") for cls in type(instance).__mro__)


def _get_attributes(instance: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(instance)
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    if is_torch_module(instance):
        # The mode, the hooks and the training history do not define the network.
        ignored = vars(sys.modules["torch"].nn.Module()).keys() | {"record", "_given"}
        attributes = {name: item for name, item in attributes.items() if name not in ignored}
        attributes |= instance._modules | instance._parameters | instance._buffers
    return attributes


def _iter_class_attributes(cls: type) -> Iterator[tuple[str, Any]]:
    if not _is_user_code(cls):
        return
    yield ".__bases__", cls.__bases__
    for name, item in vars(cls).items():
        is_metadata = name.startswith("__annotate") or (name.startswith("__") and not callable(item))
        if not is_metadata:
            yield f".{name}", item


def _iter_function_variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    is_user_code = _is_user_code(function)
    if hasattr(function, "__wrapped__") and not is_user_code:
        yield ".__wrapped__", function.__wrapped__
        return
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not yet assigned.
            variables[name] = cell.cell_contents
    code_objects = list(walk_code(function.__code__))
    names = {name for code in code_objects for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
    if is_user_code:
        # Bytecode is comparable only within one Python version.
        yield f".<{sys.implementation.cache_tag} code>", function.__code__
        yield ".__defaults__", function.__defaults__
        yield ".__kwdefaults__", function.__kwdefaults__
        global_names = sorted({name for code in code_objects for name in code.co_names} & function.__globals__.keys())
        variables = {name: function.__globals__[name] for name in global_names} | variables
    for name, item in variables.items():
        yield f".{name}", _select_used_fields(item, names)


def _select_used_fields(variable: Any, names: set[str]) -> Any:
    """Return only the fields of a script's configuration that a function names. Others, such as `resume`, may vary."""
    if isinstance(variable, dict):
        fields = variable
    elif not callable(variable) and not isinstance(variable, types.ModuleType) and _contains_settings(variable):
        fields = _get_attributes(variable)
    else:
        return variable
    return {name: item for name, item in fields.items() if name in names} or variable
