"""An agent's training cost, which includes that of its parents: the trained networks that its run started from.

`record.training` holds:

- `run_env_steps`, `run_seconds`: the cost of the last run alone.
- `run_env_steps`, `run_seconds`: the last run's own part.
- `parents`: a `Parent` for each network. It is empty for a run from random weights.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from .. import user_code
from ..recipes.base import Settings
from .hashing import hash_weights
from .object_graph import NETWORK_SETTINGS, Node, get_training_info, is_array, is_torch_module, walk_code, walk_setting

COST_KEYS = ("env_steps", "seconds")
# A network class that calls one of these may load trained weights in its constructor.
_WEIGHT_LOADERS = {"load", "load_file", "load_state_dict", "from_arrays", "from_state_dict", "from_pretrained"}


class Parent(TypedDict):
    """A network that a run started from, with its total cost. None means unknown."""

    recipe: str | None
    weights_sha256: str | None
    env_steps: float | None
    seconds: float | None


def make_unknown_parent() -> Parent:
    """Return the parent of a run whose initial weights have no training history."""
    return {"recipe": None, "weights_sha256": None, "env_steps": None, "seconds": None}


def find_parents(settings: Settings) -> list[Parent]:
    """Return the networks in `settings` whose weights initialize the run.

    Weights without a training history may have been trained elsewhere, so their cost is unknown and not zero.
    """
    parents: dict[object, Parent] = {}
    for name in sorted(NETWORK_SETTINGS & vars(settings).keys()):
        module_prefixes: tuple[str, ...] = ()
        for node in walk_setting(name, getattr(settings, name)):
            if node.path.startswith(module_prefixes):
                continue  # It is part of a network that is already counted.
            if is_torch_module(node.value) and next(node.value.parameters(), None) is not None:
                module_prefixes += (f"{node.path}.",)
                parent = _describe_parent(node.value)
                parents[parent["weights_sha256"]] = parent
            elif _may_supply_weights(node):
                parents[None] = make_unknown_parent()
    return list(parents.values())


def summarize_cost(run_env_steps: int | None, run_seconds: float, parents: Sequence[Parent]) -> dict[str, Any]:
    """Return the cost's entries of `record.training`. `run_env_steps` is None until the run has finished."""
    env_steps = _sum_if_known([run_env_steps, *(parent["env_steps"] for parent in parents)])
    seconds = _sum_if_known([run_seconds, *(parent["seconds"] for parent in parents)])
    return {
        "env_steps": env_steps,
        "seconds": None if seconds is None else round(seconds, 1),
        "run_env_steps": run_env_steps,
        "run_seconds": round(run_seconds, 1),
        "parents": list(parents),
    }


def get_parents(training: Mapping[str, Any]) -> list[Parent]:
    """Return the parents in a `record.training` of any release."""
    if "parents" in training:
        return training["parents"]
    # Files without the key name a trained instance by its class, just as they name the class itself.
    return [make_unknown_parent()] if user_code.is_reference(training.get("recipe", {}).get("rule")) else []


def get_total_cost(training: Mapping[str, Any], key: str) -> float | None:
    """Return the total of one of `COST_KEYS` in a `record.training` of any release, or None if it is unknown."""
    return None if any(parent.get(key) is None for parent in get_parents(training)) else training.get(key)


def get_min_cost(training: Mapping[str, Any], key: str) -> float:
    """Return the sum of the known parts of one of `COST_KEYS`."""
    parts: list[Any] = [training.get(f"run_{key}", training.get(key))]
    parts += [parent.get(key) for parent in get_parents(training)]
    return round(sum(filter(None, parts)), 1)


def _describe_parent(module: Any) -> Parent:
    module = getattr(module, "_orig_mod", module)  # `torch.compile` renames the weights.
    training = get_training_info(module)
    return {
        "recipe": training.get("recipe", {}).get("name"),
        "weights_sha256": hash_weights(module.state_dict()),
        "env_steps": get_total_cost(training, "env_steps"),
        "seconds": get_total_cost(training, "seconds"),
    }


def _may_supply_weights(node: Node) -> bool:
    if isinstance(node.value, types.CodeType):
        return any(_WEIGHT_LOADERS.intersection(code.co_names) for code in walk_code(node.value))
    # An array that code captures is a constant, such as a filter. One that is passed as an argument may be weights.
    return is_array(node.value) and not node.is_captured and "float" in str(node.value.dtype)


def _sum_if_known(parts: Sequence[float | None]) -> float | None:
    return None if None in parts else sum(filter(None, parts))
