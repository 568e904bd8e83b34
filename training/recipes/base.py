"""The base classes of recipe settings. The command line is built from them, so they import no large library."""

import ast
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from .. import user_code

# In Python these settings accept objects. The command line and sweeps read the types at run time, and pass strings.
if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from PIL import Image

    Target = str | os.PathLike[str] | Image.Image | ArrayLike
    Targets = Sequence[Target] | Mapping[str, Target]
    CustomComponent = Any  # module:name, or the function, class or instance itself.
    DamageTypes = Sequence[str | Callable[..., Any]]
    Kwargs = Mapping[str, Any] | Sequence[str]
    KwargsSequence = Sequence[Mapping[str, Any] | str]
else:
    Target = CustomComponent = str
    Targets = DamageTypes = Kwargs = KwargsSequence = tuple[str, ...]

# The settings whose strings may be module:name references.
_CODE_SETTINGS = {"env", "task", "damage", "start", "objective", "physics"}
_CODE_SETTINGS |= {"rule", "rule_settings", "policy", "policy_settings", "loss", "perception"}
_CODE_SETTINGS |= {"optimizer", "optimizer_settings", "env_variants", "replacement"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A subclass defines the settings of one training method, and has an entry in `trainers.TRAINERS`."""

    method: ClassVar[str] = "PPO"
    learned_from: ClassVar[str] = "env-reward"
    seed: int = 0
    device: str = "cpu"
    """A torch device, such as cuda."""

    def changed(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. A tuple setting also accepts a list or a single value."""
        names = [field.name for field in dataclasses.fields(self)]
        values: dict[str, Any] = {}
        for name, value in changes.items():
            if name not in names:
                raise ValueError(f"{name!r} is not a setting of this recipe; expected one of {', '.join(names)}")
            if isinstance(getattr(self, name), tuple) and not isinstance(value, list | tuple | Mapping):
                value = () if value is None else (value,)
            values[name] = tuple(value) if isinstance(value, list) and name != "target" else value
        return dataclasses.replace(self, **values)

    def check_given(self, names: Collection[str]) -> None:
        """Raise a ValueError if one of the explicitly passed settings `names` would have no effect."""

    def described(self) -> dict[str, Any]:
        """Return the settings that determine the result, as plain data. Objects are replaced by qualified names."""
        return {name: _to_literal(value) for name, value in vars(self).items() if name != "device"}

    def objects(self) -> list[str]:
        """Return the names of the settings that contain objects, which `described` replaces by names."""
        return [name for name, value in vars(self).items() if _contains_object(value)]


def _contains_object(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_contains_object, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_object, value))
    is_numpy_scalar = getattr(value, "shape", None) == ()
    return not (is_numpy_scalar or isinstance(value, bool | int | float | str | os.PathLike | None))


def _to_literal(value: Any) -> Any:
    if isinstance(value, Mapping):
        return tuple(f"{key}={_to_literal(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_to_literal, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return user_code.get_qualified_name(value) if _contains_object(value) else value


def as_keywords(assignments: Kwargs) -> dict[str, Any]:
    """Convert a mapping, or strings such as hidden=64, to kwargs. A value is a literal, module:name, or a string."""
    if isinstance(assignments, Mapping):
        return dict(assignments)
    kwargs = {}
    for assignment in assignments:
        name, equals, text = str(assignment).partition("=")
        name = name.replace("-", "_")
        if not equals or name in kwargs:
            raise ValueError(f"each keyword must appear once, as name=value, got {assignment!r}")
        kwargs[name] = user_code.resolve(text)
        with contextlib.suppress(ValueError, SyntaxError):
            # "false" would otherwise stay a string, which is truthy.
            kwargs[name] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    return kwargs


def split_assignments(text: str) -> list[str]:
    """Split text such as "size=9 shape=(2, 3)" into the strings that `as_keywords` accepts."""
    return re.split(r"\s+(?=[\w-]+=)", text.strip()) if text.strip() else []


def is_code_reference(name: str, value: object) -> bool:
    """Return whether resolving `value` of the setting `name` would import a module."""
    values = value if isinstance(value, list | tuple) else [value]
    return name in _CODE_SETTINGS and any(":" in str(item) for item in values)


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """The settings of a recipe that follows gradients."""

    optimizer: CustomComponent = "soap"
    """soap, the name of a class in torch.optim, such as adam or adamw, or module:Class of an optimizer."""
    optimizer_settings: Kwargs = ()
    """Keyword arguments for the optimizer, such as weight_decay=0.01."""


@dataclass(frozen=True, kw_only=True)
class GridSettings(Settings):
    """The env settings of a recipe for a grid env. A subclass adds those of its id, and overrides `get_env_kwargs`."""

    env: str = "NCA/Regenerate-v0"
    """The id of the env that the rule is trained for."""
    task: CustomComponent | None = None
    """module:Class of a custom Task, which replaces the env and all its settings."""
    fire_rate: float | None = None
    """The probability that a cell applies its update in a step. Default: the env's."""

    def get_env_kwargs(self) -> dict[str, Any]:
        """Return the kwargs of `env` that the subclass's settings determine."""
        return {}

    def check_given(self, names: Collection[str]) -> None:
        if self.task is None:
            return
        env_settings = {field.name for field in dataclasses.fields(Picture)} - {"seed", "device", "task"}
        env_settings |= {"channels", "morphogen", "env_variants", *self.get_env_kwargs()}
        for name in sorted(env_settings & set(names)):
            raise ValueError(f"`{name}` must be omitted if `task` is set, because the task defines it")


@dataclass(frozen=True, kw_only=True)
class Picture(GridSettings):
    """The env settings of a recipe that grows or regenerates an image."""

    accepts_any_grid_env: ClassVar[bool] = False  # If True, `env` may have no image, and then no setting below applies.
    target: Target = "gecko"
    """A built-in name, an image file or an emoji."""
    background: str | None = None
    """A background color to remove from around the image, such as white or '#f0e8d8'."""
    target_size: int | None = None
    """The image's size in cells. Default: the env's. A larger size lengthens episodes and delays the damage."""
    grid_size: int | tuple[int, int] | None = None
    """The grid's side length, or its rows and columns. Default: the image plus the env's margin."""
    damage: DamageTypes = ("disc",)
    """The damage families to train on, or module:function of a custom one."""
    start: CustomComponent | None = None
    """The initial state: target, seed, or module:function. Default: the env's."""
    seed_points: int = 1
    """The number of distinct points in the seed."""
    angle: float | Literal["random"] = 0
    """Rotate the image and the seed by this many degrees, or by a random angle in each episode."""
    torus: bool = False
    """Use periodic boundaries."""
    state_noise: float = 0
    """The standard deviation of the noise that each step adds to every nonempty cell."""
    objective: CustomComponent | None = None
    """any-rotation, or module:Class of an Objective. Default: the squared RGBA error."""
    physics: CustomComponent | None = None
    """always-alive, or module:name of a Physics class or instance. Default: Growing NCA's physics."""
