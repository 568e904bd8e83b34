"""A world's metrics as one flat row."""

import dataclasses
from collections.abc import Callable, Mapping
from numbers import Integral, Real

from nca_envs import Substrate
from nca_envs.errors import ArgumentTypeError
from nca_envs.substrate.measurements import saturation

from ..recipes.base import Kwargs, as_keywords
from .settings import SweepSettings

Row = dict[str, float]
# Custom metrics by name. A `DiversityMeasure` is such a function.
Measures = Mapping[str, Callable[[Substrate], float]]

# The columns of a run's or a sweep's rows, other than those of `measure_world`.
_RESERVED_NAMES = {"births", "run", "error", *(field.name for field in dataclasses.fields(SweepSettings))}


def resolve_measures(measures: Kwargs) -> Measures:
    """Return the functions of `measures`, which is a mapping or has strings such as name=module:object."""
    if not isinstance(measures, Mapping | list | tuple):
        raise ArgumentTypeError(f"`measures` must be a dict from names to measures, got {measures!r}")
    functions = as_keywords(measures)
    for name, function in functions.items():
        if not isinstance(name, str) or not name.isidentifier() or name in _RESERVED_NAMES:
            raise ValueError(f"each name in `measures` must be an identifier that names no other column, got {name!r}")
        if not callable(function):
            raise ArgumentTypeError(f"`measures[{name!r}]` must be a function of the world, got {function!r}")
    return functions


def tag_metrics(row: Row) -> Row:
    """Return `row` with TensorBoard tags as its keys."""
    return {f"substrate/{key}": value for key, value in row.items()}


def measure_world(world: Substrate, measures: Measures | None = None) -> Row:
    """Return the generation, the built-in metrics, a count such as ctfp_0.6 for each phenotype, and `measures`."""
    diversity = world.diversity()
    scalars = {key: value for key, value in diversity.items() if isinstance(value, int | float)}
    counts = {f"ctfp_{alpha}": count for alpha, count in diversity["ctfp"].items()}
    row = {"generation": world.generation, **scalars, **saturation(world), **counts}
    for name, function in (measures or {}).items():
        if name in row:
            raise ValueError(f"each name in `measures` must differ from the built-in metrics, got {name!r}")
        value = function(world)
        if not isinstance(value, Real):
            raise ArgumentTypeError(f"`measures[{name!r}]` must return a number, got {type(value).__name__}")
        row[name] = int(value) if isinstance(value, Integral) else float(value)
    return row
