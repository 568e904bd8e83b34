"""Validation and sampling for custom survival, inheritance and mutation rules."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from ..checks import check_array
from ..errors import ArgumentTypeError
from .genome import PATCH, Float32Array
from .kernel import NO_INDEX, DonorChoices

# A function `(world, rng) -> array`. The world is a `Substrate`, whose module imports this one.
CustomRule = Callable[[Any, Generator], ArrayLike]
# A function `(world, genomes, rng) -> genomes`, of shape (N, G).
MutationOperator = Callable[[Any, Float32Array, Generator], ArrayLike]
# A rule's index seeds its generator.
CUSTOM_RULES = ("survival", "inheritance", "mutation")
_SHIFTS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)]


def check_custom_rule[RuleT](name: str, rule: RuleT | None) -> RuleT | None:
    """Return `rule`, if it is a function or None."""
    if rule is not None and not callable(rule):
        parameters = "world, genomes, rng" if name == "mutation" else "world, rng"
        raise ArgumentTypeError(f"`{name}` must be a function ({parameters}) -> array, got {rule!r}")
    return rule


def neighbours(plane: np.ndarray) -> np.ndarray:
    """Return (9, H, W, ...): the values of `plane` (H, W, ...) at each cell's neighbors, row-major, on the torus."""
    return np.stack([np.roll(plane, (-down, -across), (0, 1)) for down, across in _SHIFTS])


def sample_deaths(rule_output: ArrayLike, alive: NDArray[np.bool_], rng: Generator) -> NDArray[np.bool_]:
    """Sample the mask of living cells that die, given the survival rule's output."""
    probs = check_array("the survival rule's output", rule_output, alive.shape)
    if not 0 <= probs.min() <= probs.max() <= 1:
        raise ValueError(f"`survival` must return values from 0 to 1, got {probs.min()} to {probs.max()}")
    return alive & (rng.random(alive.shape) >= probs)


def sample_donors(rule_output: ArrayLike, alive: NDArray[np.bool_], rng: Generator) -> DonorChoices:
    """Sample the neighbor that each cell would copy, given the inheritance rule's output."""
    is_per_neighbor = np.ndim(rule_output) == 3
    shape = (PATCH, *alive.shape) if is_per_neighbor else alive.shape
    weights = check_array("the inheritance rule's output", rule_output, shape)
    if weights.min() < 0:
        raise ValueError(f"`inheritance` must return weights of at least 0, got {weights.min()}")
    donor_weights = weights * neighbours(alive) if is_per_neighbor else neighbours(weights * alive)
    cumulative = donor_weights.astype(np.float64)
    for neighbor in range(1, PATCH):  # Several times as fast as `cumsum` along the first axis.
        cumulative[neighbor] += cumulative[neighbor - 1]
    totals = cumulative[-1]
    choices = (cumulative <= rng.random(alive.shape) * totals).sum(0, dtype=np.int8)
    choices[totals == 0] = NO_INDEX
    return choices
