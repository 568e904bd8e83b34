"""CUDA graphs of the BraiNCA policies. Without them, a GPU spends most of its time waiting for kernel launches.

A `BraiNCAPolicy` is replayed as a whole. In any other policy, only the `Controller` is.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn
from torch.distributions import Distribution

from .. import cuda_graphs
from ..graphed_module import GraphedModule, Outputs, is_nested_call
from ..kernels.backend import Backend, select_backend
from .observations import Percept

# The modules that define these classes import this one.
Policy = Any
Controller = Any

_PURE_MODULES = (nn.Linear, nn.GRUCell, nn.Flatten, nn.ModuleList, nn.ModuleDict, FlattenExtractor, CombinedExtractor)
# A batch size is captured on its third use. RecurrentPPO's varies with the number of episodes in a minibatch.
_GRAPH_OPTIONS: dict[str, Any] = {"warmup_calls": 2, "max_graphs": 48}

# Not attributes of the modules, so that no copy, pickle or file of a module includes them.
_graphs_by_module: weakref.WeakKeyDictionary[nn.Module, GraphedModule] = weakref.WeakKeyDictionary()


def replay_policy(policy: Policy, obs: PyTorchObs, actions: Tensor | bool, action_masks: Any) -> Any:
    """Return the results of `policy.evaluate_actions`, or of `policy.forward` if `actions` is its `deterministic`.

    Return None if the eager code must compute them: on the CPU, with custom modules or hooks, or to raise an error.
    """
    graphs = _prepare_graphs(_run_policy, policy, policy.controller)
    # The gradient's graph would sample other actions.
    if graphs is None or (torch.is_grad_enabled() and not isinstance(actions, Tensor)):
        return None
    device = policy.controller.project.weight.device
    masks = None if action_masks is None else torch.as_tensor(action_masks, device=device)
    *results, is_valid = graphs(actions, masks, *_flatten_observation(obs))
    return tuple(results) if is_valid else None


def replay_controller(controller: Controller, percept: Percept, *recurrent_state: Tensor | None) -> Any:
    """Return `controller(percept, *recurrent_state)`, or None if the eager code must compute it."""
    graphs = _prepare_graphs(_run_controller, controller, controller)
    return None if graphs is None else graphs(len(percept), *percept, *recurrent_state)


@contextlib.contextmanager
def _skip_validation() -> Iterator[None]:
    """Skip the distributions' checks of their arguments, which synchronize with the device."""
    was_enabled = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_enabled)


@_skip_validation()
def _run_policy(policy: Policy, actions: Tensor | bool, action_masks: Tensor | None, *observation: Any) -> Outputs:
    """Return the results of `replay_policy`, followed by whether the distribution is valid. Do not synchronize."""
    parameters, values = policy._run_networks(_unflatten_observation(*observation), action_masks)
    is_valid = parameters.isfinite().all()
    if isinstance(actions, Tensor):
        results = policy._evaluate(parameters, values, actions)
    else:
        # Sampling from NaN is a device-side assertion, after which the process cannot use the GPU.
        results = policy._act(parameters.nan_to_num(0, 0, 0), values, actions)
    return *results, is_valid & results[2].isfinite().all()


def _run_controller(controller: Controller, field_count: int, *args: Any) -> Outputs:
    return controller(Percept(*args[:field_count]), *args[field_count:])


def _prepare_graphs(function: Callable[..., Outputs], root: nn.Module, controller: Controller) -> GraphedModule | None:
    """Return the graphs of `function` for `root`, which is or contains `controller`, or None if it must run eagerly."""
    weight = controller.project.weight
    if not cuda_graphs.can_capture(weight.device) or select_backend(weight) is Backend.REFERENCE:
        return None
    if is_nested_call.get():
        return None
    modules = [root]
    for module in modules:
        if not _is_pure(type(module)) or _has_hooks(module):
            return None
        modules += [child for child in module._modules.values() if child is not None]
    if root not in _graphs_by_module:
        _graphs_by_module[root] = GraphedModule(function, root, name=type(root).__name__, **_GRAPH_OPTIONS)
    graphs = _graphs_by_module[root]
    graphs.read_modules(modules, controller.inner_steps, controller.scale)
    return graphs


def _is_pure(cls: type) -> bool:
    """Return whether a module is known to have no side effects and no randomness, so that it can be recomputed."""
    is_activation = cls.__module__ == nn.ReLU.__module__ and cls is not nn.RReLU
    return cls in _PURE_MODULES or is_activation or cls.__module__.rpartition(".")[0] == __package__


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _flatten_observation(obs: PyTorchObs) -> tuple[Any, ...]:
    """Return the keys of `obs`, or None if it is a tensor, followed by its tensors."""
    return (tuple(obs), *obs.values()) if isinstance(obs, dict) else (None, obs)


def _unflatten_observation(keys: tuple[str, ...] | None, *parts: Tensor) -> PyTorchObs:
    return parts[0] if keys is None else dict(zip(keys, parts, strict=True))
