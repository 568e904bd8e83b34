"""The plan of a sweep, merged from a TOML file and the caller's arguments."""

import dataclasses
import itertools
import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from nca_envs.checks import MAX_SEED, check_choice, check_int
from nca_envs.errors import MissingFileError
from nca_envs.morphogenesis.target import BUILT_IN

from ..evaluation import EPISODES_PER_FAMILY, TUNING_SEED
from ..recipes import RECIPES
from ..reports.spreadsheet import format_setting
from ..runs.run_directory import PathLike
from .values import SUBSTRATE, Grid, is_code_reference, is_object, normalize_setting_name, parse_values, to_label

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.toml"))}
MAX_RUNS = 200_000
_RUN_NAMES = (SUBSTRATE, *RECIPES)


@dataclasses.dataclass
class Plan:
    """The Cartesian product of the values in `grid` and a range of seeds.

    Attributes:
        run: a recipe's name, or "substrate".
        grid: each setting's values. A setting with a single one is fixed.
        seed, seeds: the first seed and the number of seeds.
        episodes, evaluation_seed: the number of evaluation episodes for a trained agent, and the first one's seed.
        objects: the settings that hold Python objects.
    """

    run: str
    grid: Grid
    seed: int = 0
    seeds: int = 1
    episodes: int = EPISODES_PER_FAMILY
    evaluation_seed: int = TUNING_SEED
    objects: list[str] = dataclasses.field(default_factory=list)

    @property
    def varied(self) -> list[str]:
        """The settings that have several values."""
        return [name for name, values in self.grid.items() if len(values) > 1]

    def runs(self) -> list[dict[str, Any]]:
        """Return each run's settings. The seed changes fastest."""
        axes = self.grid | {"seed": list(range(self.seed, self.seed + self.seeds))}
        return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]

    def to_serializable(self) -> Self:
        """Return a JSON-serializable copy, in which objects are replaced by their names."""
        grid = {name: _make_labels(self.run, name, values) for name, values in self.grid.items()}
        return dataclasses.replace(self, grid=grid)

    def find_label(self, name: str, value: object) -> Any:
        """Return the label in `to_serializable` of a `value` of the setting `name`, which may also be that label."""
        labels = _make_labels(self.run, name, self.grid[name])
        for candidate, label in zip(self.grid[name], labels, strict=True):
            if value is candidate or (isinstance(value, str) and value == label):
                return label
        (parsed,) = parse_values(self.run, name, [value])
        parsed_label = to_label(self.run, name, parsed)
        matches = [
            label
            for candidate, label in zip(self.grid[name], labels, strict=True)
            if to_label(self.run, name, candidate) == parsed_label
        ]
        if len(matches) != 1:
            raise ValueError(f"{name} must be one of the sweep's values, {labels}, got {value!r}")
        return matches[0]

    def validate(self) -> Self:
        """Return a copy whose counts are ints, or raise a ValueError if one is out of range."""
        check_choice("`run`", self.run, _RUN_NAMES)
        seeds = check_int("seeds", self.seeds, 1, MAX_RUNS)
        check_int("the number of runs", math.prod(map(len, self.grid.values())) * seeds, 1, MAX_RUNS)
        return dataclasses.replace(
            self,
            seeds=seeds,
            seed=check_int("seed", self.seed, 0, 999_999),
            episodes=check_int("episodes", self.episodes, 1, 100_000),
            evaluation_seed=check_int("evaluation_seed", self.evaluation_seed, 0, MAX_SEED),
        )

    def find_image_files(self) -> dict[str, Path]:
        """Return the path of each `target` value that names an existing file."""
        files = {name: Path(name).expanduser() for name in self.grid.get("target", ()) if _is_possible_path(name)}
        return {name: path for name, path in files.items() if path.is_file()}


def make_plan(source: PathLike, grid: Mapping[str, object], **counts: int | None) -> Plan:
    """Return the plan of a new sweep.

    Args:
        source: a recipe's name, "substrate", a preset's name or a TOML file.
        grid: values that override the file's.
        **counts: `seed`, `seeds`, `episodes` and `evaluation_seed`. None selects the file's value, or the default.
    """
    run, full_grid, requested_counts = _merge_arguments(source, grid, counts)
    objects = [name for name, values in full_grid.items() if any(is_object(run, name, value) for value in values)]
    return Plan(run, full_grid, objects=objects, **requested_counts).validate()


def make_resumed_plan(stored: Plan, source: PathLike | None, grid: Mapping[str, object], **counts: int | None) -> Plan:
    """Return `stored` with its code and objects from `grid`. Arguments are as for `make_plan`, and must match it."""
    run, requested_grid, requested_counts = _merge_arguments(stored.run if source is None else source, grid, counts)
    if run != stored.run:
        raise ValueError(f"`source` must be {stored.run!r} to resume this sweep, got {run!r}")
    for name, count in requested_counts.items():
        if count != getattr(stored, name):
            raise ValueError(f"`{name}` must be {getattr(stored, name)} to resume this sweep, got {count}")
    for name, values in requested_grid.items():
        labels = _make_labels(run, name, values)
        if labels != stored.grid.get(name):
            expected = stored.grid.get(name, "unset")
            raise ValueError(f"{name} in `grid` must be {expected} to resume this sweep, got {labels!r}")
    for name in stored.objects:
        if name not in requested_grid:
            raise ValueError(f"`grid` must include {name} again, from Python, because objects are not stored")
    _reject_code(stored.grid, overridden=requested_grid)
    return dataclasses.replace(stored, grid=stored.grid | requested_grid)


def _merge_arguments(
    source: PathLike, grid: Mapping[str, object], counts: Mapping[str, int | None]
) -> tuple[str, Grid, dict[str, Any]]:
    """Return the run name, the grid and the counts of `source`, overridden by `grid` and `counts`."""
    document: dict[str, Any] = {"run": source} if source in _RUN_NAMES else _read_sweep_file(os.fspath(source))
    run = check_choice("`run`", document.get("run"), _RUN_NAMES)
    overrides = _index_by_name(dict(grid).items(), "`grid`")
    file_grid = document.get("grid", {})
    _reject_code(file_grid, overridden=overrides)
    full_grid = {name: parse_values(run, name, values) for name, values in (file_grid | overrides).items()}

    requested_counts = {"seeds": document["seeds"]} if "seeds" in document else {}
    requested_counts |= {name: count for name, count in counts.items() if count is not None}
    if run == SUBSTRATE and requested_counts.keys() & {"episodes", "evaluation_seed"}:
        raise ValueError("`episodes` and `evaluation_seed` must be unset for a substrate sweep, which trains no agent")
    return run, full_grid, requested_counts


def _index_by_name(pairs: Iterable[tuple[str, object]], origin: str) -> dict[str, Any]:
    values_by_name = {}
    for key, values in pairs:
        if normalize_setting_name(key) in values_by_name:
            raise ValueError(f"each setting must occur once in {origin}, got {key} twice")
        values_by_name[normalize_setting_name(key)] = values
    return values_by_name


def _make_labels(run: str, name: str, values: list[Any]) -> list[Any]:
    """Return a label for each of `values`. If labels repeat, as for two instances of a class, they are numbered."""
    labels = [to_label(run, name, value) for value in values]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{format_setting(text)} #{number}" for number, text in enumerate(labels, 1)]


def _reject_code(grid: Grid, *, overridden: Mapping[str, object]) -> None:
    for name, values in grid.items():
        if name not in overridden and any(is_code_reference(name, value) for value in values):
            raise ValueError(f"code is imported only when the caller names it: pass {name} in `grid`, not in a file")


def _is_possible_path(target: object) -> bool:
    return isinstance(target, str) and target not in (*BUILT_IN, "smiley")


def _read_sweep_file(source: str) -> dict[str, Any]:
    """Return the content of a sweep file, with its `[settings]` merged into its `[grid]`."""
    path = PRESETS.get(source, Path(source).expanduser())
    if not path.is_file():
        raise MissingFileError(f"`source` must be a file, recipe, 'substrate' or in {list(PRESETS)}, got {source!r}")
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"cannot read {source!r} as TOML in UTF-8: {error}") from error
    for key, value in document.items():
        check_choice(f"a key of {source!r}", key, ("run", "seeds", "settings", "grid"))
        if key in ("settings", "grid") and not isinstance(value, dict):
            raise ValueError(f"{key} in {source!r} must be a table, headed [{key}], got {value!r}")

    fixed = [(key, [value]) for key, value in document.get("settings", {}).items()]
    varied = [(key, value if isinstance(value, list) else [value]) for key, value in document.get("grid", {}).items()]
    grid = _index_by_name([*fixed, *varied], repr(source))
    return document | {
        "grid": {name: [_resolve_file_value(path, name, value) for value in values] for name, values in grid.items()}
    }


def _resolve_file_value(path: Path, name: str, value: Any) -> object:
    """Convert a `value` from the file `path`. A target image next to it takes precedence over the current directory."""
    if isinstance(value, dict):
        return [f"{key}={item}" for key, item in value.items()]
    if name == "target" and _is_possible_path(value) and path.parent != Path() and (path.parent / value).is_file():
        return str(path.parent / value)
    return value
