"""The settings of a substrate run, and the paper's presets. This module imports nothing heavy."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..recipes.base import CustomComponent, Kwargs

# Pairs of `inherit_prob` and `budget`.
_TURNOVER = [*itertools.product((0.1, 0.5), (4, 8)), (0.05, None), (0.1, None)]
# The paper's 24 long runs, each 200×200 for 1,000 generations.
LONG_RUNS: dict[str, dict[str, float | None]] = {
    f"f{founders}-t{threshold}-i{inherit_prob}-b{budget or 0}": {
        "founders": founders,
        "threshold": threshold,
        "inherit_prob": inherit_prob,
        "budget": budget,
    }
    for founders, threshold, (inherit_prob, budget) in itertools.product((0.02, 0.08), (0.5, 0), _TURNOVER)
}
PRESETS = {"budget-4": LONG_RUNS["f0.02-t0.5-i0.1-b4"], "no-budget": LONG_RUNS["f0.02-t0.5-i0.1-b0"], **LONG_RUNS}
_GRID_SETTINGS = ("preset", "height", "width", "seed")
DEFAULT_PRESET = "budget-4"
DEFAULT_HEIGHT = 200
DEFAULT_GENERATIONS = 1000
MAX_GENERATIONS = 10**12


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that determine a run's world and metrics. The command line and sweeps read these fields."""

    preset: str | None = None
    """budget-4 (the default), no-budget, or any of the paper's long runs, which `nca list` names.
    The options below override it. A study's default is f0.08-t0.5-i0.1-b8, which small worlds survive."""
    height: int | None = None
    """By default 200; 50 for the trade-off, and 100 for the genome's width."""
    width: int | None = None
    """By default, the height."""
    generations: int | None = None
    """By default 1,000; 300 for the trade-off, and 500 for the genome's width."""
    founders: float | None = None
    """The fraction of cells that start alive."""
    inherit_prob: float | None = None
    """The probability that a cell with a living neighbor copies such a neighbor's genome."""
    mutate_prob: float | None = None
    """The probability that each weight of a newborn changes."""
    mutation_size: float | None = None
    """The maximum magnitude of a mutation. By default 1."""
    budget: int | None = None
    """The age at which a cell dies; 0 or None for no limit. By default, the preset's."""
    threshold: float | None = None
    """The alpha that a living cell must exceed."""
    hidden_activation: Literal["sigmoid", "tanh"] | None = None
    board_activation: Literal["sigmoid", "tanh"] | None = None
    hidden: int | None = None
    """The hidden units of a cell's network. By default 2."""
    channels: int | None = None
    """The number of channels in a cell's state. By default 2."""
    seed: int | None = None
    """By default 0."""
    survival: CustomComponent | None = None
    """module:function of a custom survival rule."""
    inheritance: CustomComponent | None = None
    """module:function of a custom inheritance rule."""
    mutation: CustomComponent | None = None
    """module:function of a custom mutation operator."""
    measures: Kwargs = ()
    """Further metrics, each as name=module:object of a DiversityMeasure or a function of the world."""


@dataclass(frozen=True, kw_only=True)
class SweepSettings(Settings):
    """The settings of a substrate run in a sweep."""

    genealogy: bool = False
    """Record every birth, for custom rules and measures that read the genealogy."""
    samples: int = 20
    """The number of evenly spaced generations that are measured, besides the initial one."""


# The settings that hold functions, or module:name references to them.
CODE_SETTINGS = ("survival", "inheritance", "mutation", "measures")
# The settings of the cells' rule, which override a preset's.
RULE_SETTINGS = tuple(
    name for name in Settings.__annotations__ if name not in (*_GRID_SETTINGS, *CODE_SETTINGS, "generations")
)
WORLD_SETTINGS = (*_GRID_SETTINGS, *RULE_SETTINGS)


def check_settings(overrides: Mapping[str, object]) -> None:
    """Raise a ValueError for an unknown setting, or for a rule setting other than `budget` that is None."""
    for name, value in overrides.items():
        if name not in (*WORLD_SETTINGS, "generations"):
            raise ValueError(f"a substrate setting must be one of {', '.join(WORLD_SETTINGS)}, got {name!r}")
        if value is None and name in RULE_SETTINGS and name != "budget":
            raise ValueError(f"`{name}` cannot be none: pass a value or omit it")


def reject_options(overrides: Collection[str], names: Collection[str], reason: str) -> None:
    """Raise a ValueError that states `reason` if any of `names` is in `overrides`."""
    for name in names:
        if name in overrides:
            raise ValueError(f"`{name}` cannot be given here: {reason}")


def get_world_kwargs(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the kwargs for `Substrate`: the preset's, updated with `overrides`.

    A `budget` of None or 0 means no limit. Any other None selects the default.
    """
    settings = {name: value for name, value in overrides.items() if value is not None or name == "budget"}
    preset = settings.get("preset", DEFAULT_PRESET)
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(f"`preset` must be one of {', '.join(PRESETS)}, got {preset!r}")
    height = settings.get("height", DEFAULT_HEIGHT)
    kwargs = {"height": height, "width": height, "seed": 0} | PRESETS[preset]
    kwargs |= {name: settings[name] for name in ("width", "seed", *RULE_SETTINGS) if name in settings}
    return kwargs | {"budget": kwargs["budget"] or None}
