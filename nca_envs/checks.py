"""Argument validation. A wrong type raises `ArgumentTypeError`, and any other invalid value a `ValueError`."""

import inspect
from collections.abc import Callable, Collection, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import ArgumentTypeError

MAX_SEED = 2**62


class UnexpectedKeywordError(TypeError, ValueError):
    """An unknown keyword argument.

    It is a `TypeError` with Python's wording because TorchRL matches that to detect which keywords an env accepts, and
    a `ValueError` like every other invalid setting.
    """


def _to_python_scalar(value: object) -> Any:
    """Convert a NumPy scalar or 0-d array, as read from an .npz file, to a Python scalar."""
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        return value.item()
    return value


def _make_error(name: str, constraint: str, actual: str, has_valid_type: bool) -> ValueError:
    """Return the error for the argument `name`, which is a parameter's name or a description."""
    error_type = ValueError if has_valid_type else ArgumentTypeError
    return error_type(f"{f'`{name}`' if name.isidentifier() else name} must be {constraint}, got {actual}")


def check_int(name: str, value: object, minimum: int, maximum: int) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum`."""
    scalar = _to_python_scalar(value)
    is_integer = isinstance(scalar, Integral) and not isinstance(scalar, bool)
    if is_integer and minimum <= int(scalar) <= maximum:
        return int(scalar)
    raise _make_error(name, f"an integer from {minimum:,} to {maximum:,}", repr(scalar), is_integer)


def check_float(name: str, value: object, minimum: float, maximum: float, *, above: bool = False) -> float:
    """Return `value` as a float, if it is a number from `minimum` to `maximum`. `above` excludes `minimum`."""
    scalar = _to_python_scalar(value)
    is_number = isinstance(scalar, Real) and not isinstance(scalar, bool)
    if is_number and minimum <= (number := float(scalar)) <= maximum and not (above and number == minimum):
        return number
    bounds = f"above {minimum:g} and at most {maximum:g}" if above else f"from {minimum:g} to {maximum:g}"
    raise _make_error(name, f"a number {bounds}", repr(scalar), is_number)


def check_choice(name: str, value: object, choices: Collection[Any]) -> Any:
    """Return `value`, if it is in `choices`."""
    value = _to_python_scalar(value)
    if isinstance(value, str | Integral | None) and value in choices:
        return value
    has_valid_type = not choices or any(isinstance(value, type(choice)) for choice in choices)
    raise _make_error(name, f"one of {', '.join(map(repr, choices))}", repr(value), has_valid_type)


def check_kwarg_names(name: str, kwargs: Iterable[str], accepted: Collection[str], function_name: str) -> None:
    """Raise `UnexpectedKeywordError` from `function_name` for the first of `kwargs` that is not in `accepted`.

    `name` describes a keyword in the message, as in "a keyword of this env".
    """
    for keyword in kwargs:
        if keyword not in accepted:
            raise UnexpectedKeywordError(
                f"{function_name}() got an unexpected keyword argument {keyword!r} "
                f"({name} must be one of {', '.join(map(repr, accepted))})"
            )


def check_kwargs(name: str, kwargs: Iterable[str], function: Callable[..., object]) -> None:
    """Raise `UnexpectedKeywordError`, listing the parameters of `function`, for a keyword that it does not accept."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        check_kwarg_names(name, kwargs, parameters, getattr(function, "__qualname__", repr(function)))


def check_array(name: str, value: object, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return `value` as a contiguous float32 array, if it is numeric, finite and of shape `shape`."""
    array = np.asarray(value)
    is_numeric = array.dtype.kind in "fiub"
    if array.shape != shape or not is_numeric:
        raise _make_error(name, f"numbers of shape {shape}", f"{array.dtype} of shape {array.shape}", is_numeric)
    array = np.require(array, np.float32, ["C", "W"])
    if not np.isfinite(array).all():
        index = tuple(np.argwhere(~np.isfinite(array))[0].tolist())
        raise _make_error(name, "finite", f"{'NaN' if np.isnan(array[index]) else 'infinity'} at {index}", True)
    return array
