"""Conversion of a user's class or instance, of `Rule` or of any torch module, to a rule."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from nca_envs.checks import check_kwargs
from nca_envs.errors import ArgumentTypeError

from .base import Rule, bind_constructor_kwargs

# A class, a class with some arguments fixed by `functools.partial`, or an instance.
RuleSource = nn.Module | Callable[..., nn.Module]


class ModuleRule(Rule):
    """A torch module from grids to updates, as a rule. `kwargs` constructed `module`, or is None if it is unknown."""

    def __init__(self, module: nn.Module, channels: int, kwargs: dict[str, Any] | None = None) -> None:
        super().__init__(channels)
        self.module = module
        self.kwargs = kwargs

    def settings(self) -> dict[str, Any]:
        return (self.kwargs or {}) | {"channels": self.channels}

    def forward(self, grid: Tensor) -> Tensor:
        update = self.module(grid)
        if update.shape[2:] != grid.shape[2:] or update.shape[1] not in (self.channels, self.state_channels):
            raise ValueError(f"`rule` must return updates of shape {tuple(grid.shape)}, got {tuple(update.shape)}")
        return update


def make_rule(
    source: RuleSource, settings: dict[str, Any], max_update: float, input_channels: int = 0, dimensions: int = 2
) -> Rule:
    """Return a new rule for an env with the given `max_update`, `input_channels` and `dimensions`.

    A class receives `settings`, with `channels` and `dimensions` only if it accepts them. An instance is copied.
    A ValueError is raised if `source` is not a torch module, or is incompatible with `settings`.
    """
    if isinstance(source, nn.Module):
        if len(settings) > 1:
            raise ValueError(f"a `rule` instance is already built, so it takes only `channels`, got {list(settings)}")
        module = copy_uncompiled(source)
        kwargs = None
    else:
        if dimensions != 2 and _accepts_parameter(source, "dimensions"):
            settings = settings | {"dimensions": dimensions}
        module, kwargs = build_module(source, settings)
    rule = as_rule(module, kwargs, settings["channels"], max_update, input_channels)
    # Only a custom rule that declares no `dimensions` adopts the env's.
    declares_dimensions = any("dimensions" in vars(owner) for owner in (rule, type(rule)))
    if declares_dimensions and rule.dimensions != dimensions:
        raise ValueError(f"`rule` is for {rule.dimensions} dimensions, but its env has {dimensions}")
    rule.dimensions = dimensions
    return rule


def _accepts_parameter(source: RuleSource, name: str) -> bool:
    """Return whether a class has the parameter `name`, or forwards `**kwargs` to a parent that has it."""
    cls = source.func if isinstance(source, functools.partial) else source
    for parent in getattr(cls, "__mro__", ()):
        parameters = inspect.signature(parent.__init__).parameters
        if name in parameters or not _has_var_kwargs(parameters):
            return name in parameters
    return False


def _has_var_kwargs(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def as_rule(
    module: nn.Module, kwargs: dict[str, Any] | None, channels: int, max_update: float, input_channels: int
) -> Rule:
    """Return `module`, which was constructed with `kwargs`, as a rule for an env. A `Rule` is modified in place."""
    rule = module if isinstance(module, Rule) else ModuleRule(module, channels, kwargs)
    if rule.channels != channels:
        raise ValueError(f"`rule` must have the env's {channels} channels, got {rule.channels} channels")
    rule.max_update = max_update
    rule.input_channels = input_channels
    return rule


def build_module(source: object, settings: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Return an instance of a class or of a `functools.partial` of one, and all its arguments by name."""
    cls = source
    args: tuple[Any, ...] = ()
    kwargs = dict(settings)
    if isinstance(source, functools.partial):
        source = to_keyword_partial(source)
        cls = source.func
        args = source.args
        # Modules are copied, since training or loading would otherwise modify the caller's weights.
        items = source.keywords.items()
        fixed_kwargs = {key: copy_uncompiled(value) if isinstance(value, nn.Module) else value for key, value in items}
        kwargs = fixed_kwargs | settings
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise ArgumentTypeError(f"`rule` must be a subclass of nca_policies.Rule or torch.nn.Module, got {cls!r}")
    constructor = types.MethodType(cls.__init__, cls)  # Bound, so that its signature omits `self`.
    parameters = inspect.signature(constructor).parameters
    forwards_kwargs = issubclass(cls, Rule) and _has_var_kwargs(parameters)
    if "channels" not in parameters and not forwards_kwargs:
        kwargs.pop("channels", None)
    check_kwargs(f"a setting of {cls.__name__}", kwargs, constructor)
    return cls(*args, **kwargs), bind_constructor_kwargs(cls, args, kwargs)


def to_keyword_partial(source: functools.partial[nn.Module]) -> functools.partial[nn.Module]:
    """Return `source` with its positional arguments converted to kwargs, if all of them have names."""
    parameters = inspect.signature(source.func).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    if len(names) < len(source.args):
        return source
    return functools.partial(source.func, **dict(zip(names, source.args, strict=False)), **source.keywords)


def unwrap_compiled[AnyT](module: AnyT) -> AnyT:
    """Return the module that `torch.compile` wrapped, or `module` itself if it is not compiled."""
    return getattr(module, "_orig_mod", module)


def copy_uncompiled[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return an uncompiled deep copy of `module`."""
    return copy.deepcopy(unwrap_compiled(module))
