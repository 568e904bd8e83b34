"""The compiled Triton kernels, which `test_triton.py` can only interpret. These tests need a GPU."""

import pytest
import torch

from nca_envs import GrowingPhysics, Physics
from nca_policies import GrowingRule
from nca_policies.cuda_graphs import GraphedFunction
from tests.policies.triton_cases import CASES, compare, compare_population, use_float32_products

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


@pytest.mark.parametrize("case", CASES)
def test_kernels_match_oracle(case):
    with use_float32_products():
        result = compare("cuda", **CASES[case])
    assert result["by_kernels"]
    assert result["difference"] < 2e-5


@pytest.mark.parametrize("perception", ["sobel", "learned"])
def test_population_matches_each_rule(perception):
    with use_float32_products():
        assert compare_population("cuda", perception) < 2e-5


@pytest.mark.parametrize(
    ("perception", "physics"), [("sobel", GrowingPhysics()), ("laplacian", Physics()), ("learned", Physics())]
)
def test_replayed_rollout_equals_eager_rollout(perception, physics):
    """The grid has many tiles and each call has new fire masks, so this also detects races and a frozen seed."""
    torch.manual_seed(0)
    rule = GrowingRule(perception=perception).cuda()
    torch.nn.init.normal_(rule.out.weight, std=0.02)
    grid = torch.rand(4, 16, 70, 70, device="cuda") * (torch.rand(4, 1, 70, 70, device="cuda") < 0.01)

    def compute_gradient():
        return torch.autograd.grad(rule.rollout(grid, 20, physics=physics).square().mean(), rule.hidden.weight)[0]

    def collect_gradients(function):
        torch.manual_seed(1)
        return torch.stack([function() for _ in range(5)])

    graphed = GraphedFunction(compute_gradient, lambda: [grid], name="The rollout")
    actual = collect_gradients(graphed)
    assert graphed.graph_count == 1
    assert torch.equal(actual, collect_gradients(compute_gradient))
    assert not torch.equal(actual[-1], actual[-2])
