"""A hash of the source files and constants that a kernel is compiled from.

Numba compiles helpers and the values of globals into a kernel. The hash therefore follows the names that the kernel
uses: a function contributes its source file, and a constant its value, wherever that was defined.
"""

import hashlib
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher

# The versions of these packages stand for their source.
_LIBRARIES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy"}


def compute_fingerprint(kernel: Dispatcher) -> str:
    """Hash the source files, options, closure variables and constants of `kernel` and of all helpers that it calls.

    The globals that `kernel` uses must be defined. The digest is equal in all processes that would compile the same
    kernel. Raises OSError if a source file is unreadable, or no longer matches the imported code.
    """
    versions = (sys.version, llvmlite.__version__, numba.__version__, np.__version__)
    settings = (numba.config.BOUNDSCHECK, int(numba.config.OPT))
    description = list(_describe_value((versions, settings, kernel), (), {}))
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _describe_value(value: object, names: tuple[str, ...], visited: dict[object, int]) -> Iterator[object]:
    """Yield values whose `repr` identifies `value`. Of a module or a class, only the attributes in `names` count."""
    if isinstance(value, tuple | list | dict | set | frozenset):
        yield type(value), len(value), getattr(value, "_fields", None)
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        for item in value.items() if isinstance(value, dict) else items:
            yield from _describe_value(item, names, visited)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype, value.shape, value.tobytes()
    elif isinstance(value, ModuleType | type) or callable(value):
        module_name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        yield module_name, getattr(value, "__qualname__", None) or getattr(value, "__name__", None) or repr(value)
        if (value, names) in visited:
            yield visited[value, names]
        elif str(module_name).partition(".")[0] not in _LIBRARIES:
            visited[value, names] = len(visited)
            yield from _describe_definition(value, names, visited)
    else:
        yield repr(value)


def _describe_definition(value: object, names: tuple[str, ...], visited: dict[object, int]) -> Iterator[object]:
    """Describe a function, dispatcher, intrinsic, module or class that is not part of `_LIBRARIES`."""
    function = inspect.unwrap(value) if callable(value) else value
    if isinstance(function, FunctionType):
        yield _hash_source_file(function), function.__code__.co_firstlineno
        names = tuple(sorted({name for code in _iter_code_objects(function.__code__) for name in code.co_names}))
        dependencies: object = (
            (value.targetoptions, value.locals) if isinstance(value, Dispatcher) else None,
            (function.__defaults__, function.__kwdefaults__),
            [cell.cell_contents for cell in function.__closure__ or ()],
            {name: function.__globals__[name] for name in names if name in function.__globals__},
        )
    else:
        # A named tuple's layout is compiled in, whichever of its fields the code names.
        attributes = (*names, "_fields", "_field_defaults")
        dependencies = {name: getattr(value, name) for name in attributes if hasattr(value, name)}
    yield from _describe_value(dependencies, names, visited)


def _hash_source_file(function: FunctionType) -> str:
    """Hash the file that defines `function`. Raise OSError if it was edited since, as it then describes other code."""
    source = Path(function.__globals__.get("__file__", "")).read_bytes()
    if function.__code__ not in _compile_code_objects(source):
        raise OSError(f"the source file of {function.__qualname__} changed after it was imported")
    return hashlib.sha256(source).hexdigest()


@cache
def _compile_code_objects(source: bytes) -> frozenset[CodeType]:
    try:
        return frozenset(_iter_code_objects(compile(source, "<source>", "exec", dont_inherit=True)))
    except SyntaxError:
        return frozenset()


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
