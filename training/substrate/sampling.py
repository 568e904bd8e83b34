"""A substrate run that measures only some generations, as in a sweep."""

from collections.abc import Iterator, Mapping
from typing import Any

from nca_envs import Substrate
from nca_envs.checks import check_int
from nca_envs.substrate.selection import CUSTOM_RULES

from .. import user_code
from .row import Row, measure_world, resolve_measures
from .settings import DEFAULT_GENERATIONS, MAX_GENERATIONS, SweepSettings, get_world_kwargs

_MAX_SAMPLES = 10**6


def sample_metrics(overrides: Mapping[str, Any]) -> Iterator[Row]:
    """Run a world with `overrides` of `SweepSettings`, and yield the metrics of evenly spaced generations.

    They include the initial generation and the last.
    """
    settings = SweepSettings(**overrides)
    generations = DEFAULT_GENERATIONS if settings.generations is None else settings.generations
    check_int("generations", generations, 0, MAX_GENERATIONS)
    sample_count = min(check_int("samples", settings.samples, 1, _MAX_SAMPLES), generations)
    measures = resolve_measures(settings.measures)
    rules = {name: user_code.resolve(getattr(settings, name)) for name in CUSTOM_RULES}
    world = Substrate(**get_world_kwargs(overrides), **rules, genealogy=settings.genealogy)
    yield measure_world(world, measures)
    for sample in range(1, sample_count + 1):
        world.step(sample * generations // sample_count - world.generation)
        yield measure_world(world, measures)
