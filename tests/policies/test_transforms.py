"""Under each of torch's transforms, a model gives the value of its reference implementation in float64."""

import copy

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from nca_policies import BraiNCARule, GrowingRule, PatternRule, load

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch no longer has jit.trace")


class Votes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.policy = load("brainca-lander").rebuilt(region_size=2)

    def forward(self, observations):
        controller = self.policy.controller
        return controller(observations)[0]


class TwoSteps(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rule = GrowingRule(5, hidden=8, max_update=0.3)
        torch.nn.init.normal_(self.rule.out.weight, std=0.3)
        self.register_buffer("fire", torch.rand(2, 2, 1, 4, 6) < 0.6)

    def forward(self, grids):
        return self.rule.rollout(grids, 2, fire=self.fire)


MODELS = {
    "tissue": (Votes, (2, 8)),
    "rollout": (TwoSteps, (2, 5, 4, 6)),
    "brainca rule": (lambda: BraiNCARule(5), (2, 5, 4, 6)),
    "pattern rule": (lambda: PatternRule(5, shape=(4, 6)), (2, 5, 4, 6)),
}


@pytest.fixture(params=MODELS)
def case(request):
    """A model, the same in float64, and two inputs. On the grids, different cells are alive in each."""
    torch.manual_seed(0)
    make_model, shape = MODELS[request.param]
    model = make_model()
    return model, copy.deepcopy(model).double(), *(torch.randn(2, *shape) * 0.3 - 0.2)


def assert_close(actual, expected, tolerance=2e-4):
    assert expected.abs().max() > 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize(
    "record",
    [
        pytest.param(lambda model, example: torch.jit.trace(model, example), marks=needs_trace),
        lambda model, example: torch.export.export(model, (example,)).module(),
        lambda model, example: make_fx(model)(example),
    ],
    ids=["trace", "export", "make_fx"],
)
def test_recorded_graph_follows_new_inputs(case, record):
    model, reference, example, new_input = case
    with torch.no_grad():
        assert_close(record(model, example)(new_input), reference(new_input.double()))


@needs_trace
def test_traced_tissue_accepts_other_batch_size():
    model, new_input = Votes(), torch.randn(5, 8)
    with torch.no_grad():
        assert_close(
            torch.jit.trace(model, new_input[:2])(new_input), copy.deepcopy(model).double()(new_input.double())
        )


def test_compiled_rollout_matches_reference():
    torch.manual_seed(0)
    model, grids = TwoSteps(), torch.randn(2, 5, 4, 6) * 0.3
    assert_close(torch.compile(model, backend="eager")(grids), copy.deepcopy(model).double()(grids.double()))


def test_func_forward_ad_and_autocast_match_reference(case):
    model, reference, x, v = case
    expected_jvp = torch.autograd.functional.jvp(reference, x.double(), v.double())[1]
    assert_close(torch.func.jvp(model, (x,), (v,))[1], expected_jvp)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(model(forward_ad.make_dual(x, v))).tangent, expected_jvp)
    assert_close(torch.func.vmap(model)(torch.stack([x, v]))[1], reference(v.double()))
    with torch.autocast("cpu"):
        assert_close(model(x), reference(x.double()), tolerance=0.15)


def test_hvp_and_batched_jacobian_match_reference(case):
    model, reference, x, v = case

    def compute_hvp(function, x, v):
        return torch.autograd.functional.hvp(lambda x: function(x).square().sum(), x, v)[1]

    def compute_jacobian(function, x):
        return torch.autograd.functional.jacobian(lambda x: function(x).flatten(1).sum(1), x, vectorize=True)

    assert_close(compute_hvp(model, x, v), compute_hvp(reference, x.double(), v.double()), tolerance=1e-3)
    assert_close(compute_jacobian(model, x), compute_jacobian(reference, x.double()))
