"""The neighborhood of each cell of a built-in rule, and the traced program that computes its update."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from nca_policies.kernels.attention import NO_EDGE
from nca_policies.kernels.tables import gather_all_cells
from nca_policies.rules.base import LocalRule, Rule
from nca_policies.rules.brainca import BraiNCARule, PatternRule
from nca_policies.rules.cell import CellRule
from nca_policies.rules.growing import GrowingRule

from .packing import JsonValue, encode_integers
from .program import Program, serialize_matrix


class CellGroup(NamedTuple):
    """Cells that share a program. Cell indices are row-major from 1; index 0 is the zero padding outside the grid."""

    cell_indices: Tensor  # (N,)
    neighborhoods: Tensor  # (N, K)
    program: Program


def compute_patch_indices(height: int, width: int, *, torus: bool) -> Tensor:
    """Return the cell indices (height * width, 9) of each cell's 3×3 patch."""
    return gather_all_cells(torch.zeros(1, 1, height, width), torus=torus).patches


def check_built_in(rule: object) -> Rule:
    """Return `rule` if a live page supports its class and perception. Otherwise raise a ValueError."""
    class_name = type(rule).__name__
    if not isinstance(rule, Rule):
        raise ValueError(f"a live page requires an update rule, got {class_name}; export a policy to .onnx")
    if type(rule) not in (GrowingRule, CellRule, BraiNCARule, PatternRule):
        raise ValueError(f"a live page requires a built-in rule, got the custom class {class_name}; export it to .onnx")
    if not isinstance(getattr(rule, "perception", ""), str):
        raise ValueError("a live page requires a built-in `perception`, got a custom function; export it to .onnx")
    return rule


def serialize_rule(rule: Rule, height: int, width: int) -> JsonValue:
    """Return a built-in rule in the format of page/program.js."""
    matrices: list[Tensor] = []
    if isinstance(rule, PatternRule):
        groups = list(_trace_groups_by_in_degree(rule, matrices))
    else:
        assert isinstance(rule, LocalRule)
        patch_indices = torch.arange(9, dtype=torch.int32)[None]
        program = Program(lambda states: rule.update(states, patch_indices), (9, rule.channels), matrices)
        neighborhoods = compute_patch_indices(height, width, torus=rule.torus)
        groups = [CellGroup(torch.arange(height * width) + 1, neighborhoods, program)]
    return {
        "matrices": [serialize_matrix(matrix) for matrix in matrices],
        "groups": [
            {
                "cellIndices": encode_integers(cell_indices),
                "neighborhoods": [encode_integers(slot) for slot in neighborhoods.T],
                "program": program.serialize(),
            }
            for cell_indices, neighborhoods, program in groups
        ],
    }


def _trace_groups_by_in_degree(rule: PatternRule, matrices: list[Tensor]) -> Iterator[CellGroup]:
    """Yield a group for each long-range in-degree. A neighborhood is the cell, its neighbors, then its sources."""
    tissue = rule.tissue
    cell_indices = torch.arange(tissue.cells)
    neighbors, wiring, _ = tissue.edges()
    if wiring is None:
        wiring = neighbors[:, :0]
    wiring = wiring.sort(descending=True).values  # Move the NO_EDGE entries of lesioned edges to the end.
    # Map the tissue's padding index, `tissue.cells`, to 0.
    neighborhoods = (torch.cat([cell_indices[:, None], neighbors, wiring], 1) + 1) % (tissue.cells + 1)
    in_degrees = (wiring != NO_EDGE).sum(1)
    for in_degree in in_degrees.unique().tolist():
        slot_count = 1 + neighbors.shape[1] + in_degree
        program = Program(partial(_compute_center_update, rule), (slot_count, rule.channels), matrices)
        in_group = in_degrees == in_degree
        yield CellGroup(cell_indices[in_group] + 1, neighborhoods[in_group, :slot_count], program)


def _compute_center_update(rule: PatternRule, states: Tensor) -> Tensor:
    """Return the update of the cell `states[0]`, given the states (K, C) of its neighborhood."""
    slots = torch.arange(len(states), dtype=torch.int32)[None]
    _, neighbors, sources = slots.tensor_split([1, 1 + rule.tissue.neighbours.shape[1]], 1)
    self_state = states[None, :1]
    wiring = sources if sources.numel() else torch.tensor([[NO_EDGE]], dtype=torch.int32)
    messages = rule.cell.aggregate(self_state, states[None], neighbors, wiring)
    return rule.cell(self_state, [self_state, *messages], rule.cell.fold_layers()) - self_state
