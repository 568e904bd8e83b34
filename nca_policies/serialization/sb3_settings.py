"""An SB3 policy's class and constructor arguments as plain data, and back."""

import functools
import inspect
import pkgutil
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from nca_envs.errors import ArgumentTypeError

from ..brainca.base import TissuePolicy
from ..brainca.observations import get_default_extractor
from ..record import is_serializable
from ..rules.cell import ACTIVATIONS
from ..rules.custom import unwrap_compiled
from ..sb3 import normalisation
from . import arguments
from .class_registry import CUSTOM_POLICY, POLICIES

_SPACES = ("observation_space", "action_space")
# These do not change how a policy acts.
_TRAINING_KWARGS = ("optimizer_class", "optimizer_kwargs")
_WEIGHTED_EXTRACTOR_KWARGS = ("features_extractor_kwargs", "share_features_extractor")
_EXTRACTOR_KWARGS = ("features_extractor_class", "features_extractor_kwargs")
_STOCK_EXTRACTORS = {cls.__name__: cls for cls in (FlattenExtractor, CombinedExtractor, NatureCNN)}
_KINDS_BY_CLASS_PATH = {class_path: kind for kind, class_path in POLICIES.items()}


def is_built_in(cls: type) -> bool:
    """Return whether a file can name this class of policy."""
    return _get_kind(cls) != CUSTOM_POLICY


def _get_kind(cls: type) -> str:
    """Return the document's `kind` for a policy class."""
    return _KINDS_BY_CLASS_PATH.get(f"{cls.__module__}:{cls.__name__}", CUSTOM_POLICY)


def has_custom_constructor(cls: type) -> bool:
    """Return whether a class of policy overrides the constructor of its built-in parents."""
    return all(cls.__init__ is not parent.__init__ for parent in cls.__mro__ if is_built_in(parent))  # type: ignore[misc]


def check_serializable(policy: BasePolicy) -> None:
    """Raise a ValueError if a policy has parts that neither its settings nor a rule could reproduce."""
    _check_no_gsde(policy)
    _check_stock_extractor(policy)
    activation: Any = policy.activation_fn
    if activation not in ACTIVATIONS.values():
        raise ValueError(f"`activation_fn` must be one of {', '.join(ACTIVATIONS)}, got {activation.__name__}")


def _check_no_gsde(policy: BasePolicy) -> None:
    # SAC keeps `use_sde` on its actor.
    if any(getattr(module, "use_sde", False) for module in policy.modules()):
        raise ValueError("an agent file cannot store a policy with gSDE (use_sde=True); use SB3's model.save")


def _check_stock_extractor(policy: BasePolicy) -> None:
    declared = policy.features_extractor_class
    if declared not in (*_STOCK_EXTRACTORS.values(), normalisation.NormalisingExtractor):
        raise ValueError(
            f"`features_extractor_class` must be one of {', '.join(_STOCK_EXTRACTORS)} to be saved, got "
            f"{declared.__name__}; a custom extractor requires SB3's model.save"
        )
    if declared is not normalisation.NormalisingExtractor and not is_serializable(policy.features_extractor_kwargs):
        raise ValueError(
            f"`features_extractor_kwargs` must be serializable, got {policy.features_extractor_kwargs}; use model.save"
        )
    # An off-policy algorithm's policy keeps its extractors in its networks.
    extractors = [module.features_extractor for module in policy.modules() if isinstance(module, BaseModel)]
    for actual in (type(unwrap_compiled(extractor)) for extractor in extractors if extractor is not None):
        if actual is not declared:
            raise ValueError(f"the policy's {declared.__name__} was replaced by a {actual.__name__}; use model.save")


def _get_default_extractor_class(policy: BasePolicy) -> type | None:
    """Return the default `features_extractor_class` of the policy's class."""
    if isinstance(policy, TissuePolicy):
        return get_default_extractor(policy.observation_space)
    return getattr(inspect.signature(type(policy).__init__).parameters.get("features_extractor_class"), "default", None)


def describe(policy: BasePolicy) -> dict[str, Any]:
    """Return a policy's document, without its weights and its record."""
    cls = type(policy)
    if not isinstance(policy, TissuePolicy) and not any(map(is_built_in, cls.__mro__)):
        raise ArgumentTypeError(
            f"`agent` must be a Rule, or a policy or model with GridPolicy, {', '.join(POLICIES)} or a subclass of "
            f"one, got {cls.__name__}"
        )
    is_custom = has_custom_constructor(cls)
    document = arguments.split(_get_custom_kwargs(policy)) if is_custom else _describe_built_in(policy)
    normalisation.warn_if_normalization_unknown(policy)
    document["settings"] |= {name: _describe_space(getattr(policy, name)) for name in _SPACES}
    statistics = normalisation.get_statistics(policy)
    if statistics is not None:
        document["normalisation"] = vars(statistics)
    return document | {"kind": _get_kind(cls)} | ({} if is_built_in(cls) else {"class": cls.__name__})


def build(document: dict[str, Any], source: Any) -> BasePolicy:
    """Return the untrained policy of `document`. Raise a ValueError if `source` is incomplete or differs."""
    built_in = None if document["kind"] == CUSTOM_POLICY else pkgutil.resolve_name(POLICIES[document["kind"]])
    name = document["class"] if built_in is None else built_in.__name__
    if built_in is not None and "cell" in document.get("code", {}) and _is_cell(source):
        source = functools.partial(built_in, cell=source)
    source = built_in if source is None else source
    if source is None:
        raise arguments.make_missing_class_error(document, "policy")
    arguments.check_class(source, name)
    if isinstance(source, BasePolicy):
        raise ValueError(f"`rule` must be the class {name} or a functools.partial of it, got an instance")
    policy = _construct(source, document)
    if "normalisation" not in document:
        return policy
    return normalisation.add_normalization(policy, normalisation.Statistics(**document["normalisation"]))


def _is_cell(source: Any) -> bool:
    """Return whether `source` is a tissue's cell class rather than a policy class."""
    source = source.func if isinstance(source, functools.partial) else source
    return callable(source) and not issubclass(arguments.get_class(source), BasePolicy)


def _describe_built_in(policy: Any) -> dict[str, Any]:
    check_serializable(policy)
    settings = {
        "net_arch": policy.net_arch,
        "activation_fn": policy.activation_fn.__name__,
        "normalize_images": policy.normalize_images,
    }
    # `build` replaces a FlattenExtractor by the NormalisingExtractor again.
    extractor_class = (
        policy.features_extractor_class if normalisation.get_statistics(policy) is None else FlattenExtractor
    )
    if extractor_class is not _get_default_extractor_class(policy):
        settings["features_extractor_class"] = extractor_class.__name__
    if extractor_class is not FlattenExtractor:  # Then it may have weights.
        settings |= {name: getattr(policy, name) for name in _WEIGHTED_EXTRACTOR_KWARGS if hasattr(policy, name)}
    if hasattr(policy, "critic_kwargs"):
        settings |= {name: policy.critic_kwargs[name] for name in getattr(policy, "critic_arguments", ("n_critics",))}
    if not isinstance(policy, TissuePolicy):
        return {"settings": settings}
    settings |= policy.settings
    cell = settings.pop("cell")
    return {"settings": settings} | ({} if cell is None else {"code": arguments.split({"cell": cell})["code"]})


def _get_custom_kwargs(policy: BasePolicy) -> dict[str, Any]:
    """Return the `policy_kwargs` of a subclass, and its serializable defaults, since the class may be edited."""
    policy_kwargs = getattr(policy, "constructor_kwargs", None)
    if policy_kwargs is None:
        raise ValueError(f"only its model has the `policy_kwargs` of {type(policy).__name__}; save the model instead")
    _check_no_gsde(policy)
    excluded = (
        _TRAINING_KWARGS if normalisation.get_statistics(policy) is None else _TRAINING_KWARGS + _EXTRACTOR_KWARGS
    )
    defaults = arguments.get_serializable_defaults(type(policy))
    kwargs = {key: value for key, value in (defaults | policy_kwargs).items() if key not in excluded}
    if kwargs.get("activation_fn") in ACTIVATIONS.values():
        kwargs["activation_fn"] = kwargs["activation_fn"].__name__
    return kwargs


def _construct(source: Any, document: dict[str, Any]) -> BasePolicy:
    cls = arguments.get_class(source)
    supplied = arguments.get_partial_kwargs(source)
    kwargs = arguments.read_kwargs(document)
    observation_space, action_space = (_build_space(**kwargs.pop(name)) for name in _SPACES)
    if isinstance(kwargs.get("activation_fn"), str):
        kwargs["activation_fn"] = ACTIVATIONS[kwargs["activation_fn"]]
    if isinstance(kwargs.get("features_extractor_class"), str):
        kwargs["features_extractor_class"] = _STOCK_EXTRACTORS[kwargs["features_extractor_class"]]
    arguments.check_supplied(document | {"settings": kwargs}, cls.__name__, supplied)
    # Positional, as SB3's algorithms pass them.
    policy = source(observation_space, action_space, lambda _: 0, **kwargs)
    if has_custom_constructor(cls):
        policy.constructor_kwargs = supplied | kwargs
    return policy


def _describe_space(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": space.low, "high": space.high}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": space.n, "start": space.start}
    if isinstance(space, spaces.MultiDiscrete):
        return {"kind": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": space.n}
    if isinstance(space, spaces.Dict) and all(isinstance(key, str) for key in space):
        # As pairs, since their order is that of the features.
        return {"kind": "Dict", "parts": [[key, _describe_space(subspace)] for key, subspace in space.items()]}
    raise ValueError(f"a saved space must be Box, Discrete, MultiDiscrete, MultiBinary or Dict, got {space}")


def _build_space(kind: str, **kwargs: Any) -> spaces.Space:
    if kind == "Box":
        return spaces.Box(**kwargs, dtype=np.asarray(kwargs["low"]).dtype.type)
    if kind == "Dict":
        return spaces.Dict([(key, _build_space(**subspace)) for key, subspace in kwargs["parts"]])
    classes = {"Discrete": spaces.Discrete, "MultiDiscrete": spaces.MultiDiscrete, "MultiBinary": spaces.MultiBinary}
    return classes[kind](**kwargs)
