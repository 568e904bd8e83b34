"""Damaged copies of a trained policy.

Each function takes the policy, the fraction `share` to remove (from 0 to 1) and a generator, and returns the copy.
For temporary damage during an episode, see `MidFlightDamage`.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from nca_envs.checks import check_float
from nca_envs.errors import ArgumentTypeError

from .brainca.base import TissuePolicy
from .brainca.tissue import find_tissues
from .kernels.attention import NO_EDGE
from .rules.brainca import PatternRule
from .sb3.zone_policy import ZonePolicy


def _select_fraction(order: np.ndarray, fraction: float) -> list[int]:
    """Return the first `fraction` of `order`."""
    return order[: round(check_float("share", fraction, 0, 1) * len(order))].tolist()


def _remove_cells[Policy: TissuePolicy](policy: Policy, cells: list[int]) -> Policy:
    return policy.rebuilt(lesion=sorted({*cells, *policy.settings["lesion"]}))


def scattered[Policy: TissuePolicy](policy: Policy, share: float, rng: Generator) -> Policy:
    """Return a copy without randomly selected cells."""
    return _remove_cells(policy, _select_fraction(rng.permutation(policy.tissue.cells), share))


def disc[Policy: TissuePolicy](policy: Policy, share: float, rng: Generator) -> Policy:
    """Return a copy without the cells nearest to a random cell."""
    coordinates = policy.tissue.cell_coordinates
    distances = np.square(coordinates - rng.choice(coordinates)).sum(1)
    return _remove_cells(policy, _select_fraction(np.argsort(distances, kind="stable"), share))


def edges[Wired: TissuePolicy | PatternRule](policy: Wired, share: float, rng: Generator) -> Wired:
    """Return a copy without randomly selected edges, local and long-range. `share=1` isolates every cell.

    Edges are directed: removing one leaves the reverse edge. `policy` may also be a `PatternRule`.
    """
    return _sever_edges(policy, policy.tissue.speakers() != NO_EDGE, share, rng)


def long_range_edges[Wired: TissuePolicy | PatternRule](policy: Wired, share: float, rng: Generator) -> Wired:
    """Return a copy without randomly selected long-range edges. Raise a ValueError if `policy` has none."""
    if not policy.tissue.wired:
        raise ValueError("`policy` must have long-range edges, got a tissue with no long-range edges")
    candidates = policy.tissue.speakers() != NO_EDGE
    candidates[:, : policy.tissue.neighbours.shape[1]] = False
    return _sever_edges(policy, candidates, share, rng)


def _sever_edges[Wired: TissuePolicy | PatternRule](
    policy: Wired, candidates: torch.Tensor, fraction: float, rng: Generator
) -> Wired:
    mask = torch.zeros_like(candidates)
    mask.view(-1)[_select_fraction(rng.permutation(np.flatnonzero(candidates.cpu().numpy())), fraction)] = True
    damaged: Any = _remove_cells(policy, []) if isinstance(policy, TissuePolicy) else copy.deepcopy(policy)
    for tissue in find_tissues(damaged):
        tissue.sever(mask)
    return damaged


def redealt[Policy: TissuePolicy](policy: Policy, share: float, rng: Generator) -> Policy:
    """Return a copy with the features and tags of a fraction `share` of the sensor cells permuted among them.

    Raises:
        ValueError: the cells of `policy` do not receive different features.
    """
    sensors = policy.tissue.sensors
    if sensors is None or not policy.tissue.tagged:
        raise ValueError("`policy` must have sensors='scattered' or a 3-D `sensors` map, got untagged sensors")
    cells = _select_fraction(rng.permutation(np.flatnonzero(sensors.any(1).cpu().numpy())), share)
    permuted = sensors.clone()
    permuted[cells] = sensors[rng.permutation(cells).tolist()]
    damaged = _remove_cells(policy, [])
    for tissue in find_tissues(damaged):
        tissue.sensors = permuted.clone()
    return damaged


def units(policy: ActorCriticPolicy, share: float, rng: Generator) -> ActorCriticPolicy:
    """Return a copy of an MLP or zone policy without a fraction `share` of each hidden layer of its actor."""
    # A deep copy of the policy would fail on its last distribution, which may still hold an autograd graph.
    damaged = copy.copy(policy)
    damaged._modules = copy.deepcopy(policy._modules)
    consumers: list[Any]  # For each hidden layer, the layers that read it.
    if isinstance(damaged, ZonePolicy):
        actor = damaged.actor
        consumers = [*zip(actor.layers[1:], actor.contexts, strict=True), [actor.output]]
    else:
        layers = [layer for layer in damaged.mlp_extractor.policy_net if isinstance(layer, nn.Linear)]
        consumers = [[layer] for layer in [*layers, damaged.action_net][1:]]
    with torch.no_grad():
        # Remove a unit by zeroing its column in the next layer.
        for next_layers in consumers:
            removed = _select_fraction(rng.permutation(next_layers[0].weight.shape[1]), share)
            for next_layer in next_layers:
                next_layer.weight[:, removed] = 0
    return damaged


def kinds(policy: object) -> dict[str, Callable[[Any, float, Generator], Any]]:
    """Return the lesion functions that apply to `policy`, by name.

    Raises:
        ValueError: the policy is neither a tissue nor an MLP.
    """
    if isinstance(policy, TissuePolicy):
        wired = {"long-range edges": long_range_edges} if policy.tissue.wired else {}
        tagged = {"senses dealt anew": redealt} if policy.tissue.tagged else {}
        return {"scattered cells": scattered, "a disc of cells": disc, "edges": edges, **wired, **tagged}
    if isinstance(policy, ActorCriticPolicy):
        return {"hidden units": units}
    raise ArgumentTypeError(f"`policy` must be a BraiNCA or MLP policy for lesions, got a {type(policy).__name__}")
