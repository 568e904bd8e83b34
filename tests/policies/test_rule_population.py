import copy

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nca_envs import FixedMaskPhysics, GrowingPhysics, Physics
from nca_policies import GrowingRule
from nca_policies.kernels import apply_mlp, grouped, population_rollout
from nca_policies.rules import population
from nca_policies.rules.population import RulePopulation

# An empty group, a single row, and a group of more than one chunk.
ROW_STARTS = np.array([0, 0, 1, 140, 140, 147])
GROUP_COUNT = len(ROW_STARTS) - 1


def get_group_rows(group):
    return slice(ROW_STARTS[group], ROW_STARTS[group + 1])


def make_mlp_case(inputs=7, hidden=19, outputs=5):
    torch.manual_seed(0)
    shapes = (hidden, inputs), (hidden,), (outputs, hidden), (outputs,)
    weights = [torch.randn(GROUP_COUNT, *shape) for shape in shapes]
    layers = grouped.make_grouped_layer(*weights[:2]), grouped.make_grouped_layer(*weights[2:])
    return torch.randn(ROW_STARTS[-1], inputs), weights, layers


def make_rollout_case(rule, physics, count=5, steps=6):
    torch.manual_seed(0)
    shape = (7, 6, 5)[: rule.dimensions]
    mean = parameters_to_vector(rule.parameters()).detach()
    vectors = mean + 0.05 * torch.randn(count, len(mean))
    grid = torch.rand(count, rule.state_channels, *shape) * (torch.rand(count, 1, *shape) < 0.2)
    grid[1] = 0
    kwargs = {"physics": physics, "fire": torch.rand(steps, count, 1, *shape) < 0.5}
    return vectors, grid, kwargs | {"inputs": torch.randn(count, rule.input_channels, *shape)}


@pytest.mark.parametrize("sizes", [(7, 19, 5), (48, 128, 16)])
@pytest.mark.parametrize("part_count", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_grouped_mlp_matches_reference(monkeypatch, sizes, part_count):
    monkeypatch.setattr(grouped, "choose_thread_count", lambda *_: part_count)
    x, weights, layers = make_mlp_case(*sizes)
    expected = [
        apply_mlp.reference(x[get_group_rows(group)].double(), *(weight[group].double() for weight in weights), "relu")
        for group in range(GROUP_COUNT)
    ]
    np.testing.assert_allclose(grouped.apply_grouped_mlp(x, ROW_STARTS, *layers), torch.cat(expected), atol=2e-4)


@pytest.mark.parametrize("row_starts", [[0, 147], [0, 0, 1, 2, 3, 148], [0, 9, 1, 2, 3, 147], [1, 1, 1, 2, 3, 147]])
def test_grouped_mlp_rejects_invalid_row_starts(row_starts):
    x, _, layers = make_mlp_case()
    with pytest.raises(ValueError, match="`row_starts` must"):
        grouped.apply_grouped_mlp(x, np.array(row_starts), *layers)


@pytest.mark.parametrize(
    ("rule_kwargs", "physics", "input_channels", "is_batched"),
    [
        ({}, GrowingPhysics(), 0, True),
        ({"perception": "learned"}, GrowingPhysics(torus=True, max_update=0.1), 2, True),
        ({"perception": "isotropic"}, GrowingPhysics(), 0, True),
        ({"dimensions": 3}, GrowingPhysics(), 0, True),
        ({"perception": "laplacian"}, Physics(torus=True), 0, True),
        ({"perception": "learned"}, FixedMaskPhysics(), 2, True),
        ({"perception": "isotropic"}, Physics(), 0, False),
    ],
)
@torch.no_grad()
def test_population_rollout_matches_float64_reference(monkeypatch, rule_kwargs, physics, input_channels, is_batched):
    if is_batched:
        monkeypatch.delattr(population, "_run_one_by_one")
    rule = GrowingRule(8, hidden=12, **rule_kwargs)
    rule.input_channels = input_channels
    rule.physics = physics
    vectors, grid, kwargs = make_rollout_case(rule, physics)
    actual = RulePopulation(rule, vectors).rollout(grid, 6, **kwargs)
    for index, vector in enumerate(vectors):
        member = copy.deepcopy(rule).double()
        vector_to_parameters(vector.double(), member.parameters())
        inputs, fire = kwargs["inputs"][index, None].double(), kwargs["fire"][:, index, None]
        expected = member.rollout(grid[index, None].double(), 6, inputs=inputs, fire=fire)
        np.testing.assert_allclose(actual[index], expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("rule_kwargs", "torus", "input_channels"),
    [
        ({"channels": 8, "perception": "laplacian"}, False, 0),
        ({"channels": 5}, True, 0),
        ({"channels": 19}, False, 4),
        ({"channels": 11, "perception": "learned", "filter_count": 5}, True, 2),
        ({"channels": 6, "perception": "patch"}, False, 0),
        ({"channels": 6, "dimensions": 1}, False, 0),
        ({"channels": 6, "dimensions": 3}, True, 1),
    ],
)
@torch.no_grad()
def test_fused_population_rollout_equals_sparse_rollout(monkeypatch, rule_kwargs, torus, input_channels):
    """Alpha stays near its threshold, so cells die and are born, and dead neighbors decide survival."""
    monkeypatch.delattr(population, "_run_sparse_on_threads")
    monkeypatch.delattr(population, "_run_one_by_one")
    torch.manual_seed(0)
    rule = GrowingRule(hidden=19, **rule_kwargs)
    rule.input_channels = input_channels
    rule.physics = GrowingPhysics(torus=torus, max_update=0.15)
    vectors, grid, kwargs = make_rollout_case(rule, rule.physics, count=24, steps=12)
    grid[:, 3] *= 0.2
    grid[:, 0] *= 32
    actual = RulePopulation(rule, vectors).rollout(grid, 12, **kwargs)
    expected = []
    for index, vector in enumerate(vectors):
        vector_to_parameters(vector, rule.parameters())
        inputs, fire = kwargs["inputs"][index, None], kwargs["fire"][:, index, None]
        expected.append(rule.rollout(grid[index, None], 12, inputs=inputs, fire=fire))
    assert actual.any()
    assert torch.equal(actual, torch.cat(expected))


@pytest.mark.parametrize("perception", ["isotropic", pytest.param("sobel", marks=pytest.mark.slow)])
def test_population_rollout_split_between_threads_is_identical(monkeypatch, perception):
    rule = GrowingRule(8, hidden=12, perception=perception)
    vectors, grid, kwargs = make_rollout_case(rule, GrowingPhysics())
    expected = RulePopulation(rule, vectors).rollout(grid, 6, **kwargs)
    monkeypatch.setattr(population, "choose_thread_count", lambda *_: 2)
    monkeypatch.setattr(population_rollout, "choose_thread_count", lambda *_: 2)
    monkeypatch.setattr("nca_envs.jit.threads.choose_thread_count", lambda *_: 2)
    assert torch.equal(RulePopulation(rule, vectors).rollout(grid, 6, **kwargs), expected)


def test_population_rollout_rejects_other_grid_count():
    rule = GrowingRule(8, hidden=12)
    vectors, grid, _ = make_rollout_case(rule, GrowingPhysics())
    with pytest.raises(ValueError, match="one grid per parameter vector, 5, got 4"):
        RulePopulation(rule, vectors).rollout(grid[:4], 1)
