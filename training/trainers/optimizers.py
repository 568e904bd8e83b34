"""The optimizer that a recipe's `optimizer` and `optimizer_settings` describe."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nca_envs.checks import check_choice, check_kwargs
from nca_envs.errors import ArgumentTypeError
from nca_policies.soap import Soap

from .. import user_code
from ..recipes.base import OptimizerSettings, as_keywords


def resolve_optimizer(settings: OptimizerSettings, **soap_kwargs: Any) -> tuple[type[Optimizer], dict[str, Any]]:
    """Return the optimizer's class and its kwargs, without `lr`. `soap_kwargs` are the recipe's defaults for `Soap`."""
    source = user_code.resolve(settings.optimizer)
    kwargs = as_keywords(settings.optimizer_settings)
    if isinstance(source, str):
        classes = {name.lower(): cls for name, cls in vars(torch.optim).items() if _is_optimizer_class(cls)}
        classes = {"soap": Soap} | classes
        source = classes[check_choice("`optimizer`, unless it is a class,", source.lower(), classes)]
    if isinstance(source, functools.partial):
        kwargs = source.keywords | kwargs
        source = source.func
    if not _is_optimizer_class(source):
        raise ArgumentTypeError(f"`optimizer` must be a subclass of torch.optim.Optimizer, got {settings.optimizer!r}")
    closure = inspect.signature(source.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(f"`optimizer` must be able to step without a closure, got {source.__name__}")
    if "lr" in kwargs:
        raise ValueError(f"the optimizer's settings must not contain lr, got {kwargs['lr']!r}; set `learning_rate`")
    check_kwargs(f"a setting of {source.__name__}", kwargs, source)
    return source, soap_kwargs | kwargs if source is Soap else kwargs


def make_optimizer(
    settings: OptimizerSettings, parameters: Iterable[Tensor], learning_rate: float, **soap_kwargs: Any
) -> Optimizer:
    """Return the optimizer of `parameters`. `soap_kwargs` are the recipe's defaults for `Soap`."""
    cls, kwargs = resolve_optimizer(settings, **soap_kwargs)
    kwargs = {"lr": learning_rate, **kwargs}
    return cls(parameters, **kwargs)


def get_policy_kwargs(settings: OptimizerSettings, **soap_kwargs: Any) -> dict[str, Any]:
    """Return the entries of SB3's `policy_kwargs` that select the optimizer."""
    cls, kwargs = resolve_optimizer(settings, **soap_kwargs)
    return {"optimizer_class": cls, "optimizer_kwargs": kwargs}


def _is_optimizer_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
