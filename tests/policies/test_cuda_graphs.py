"""`GraphedFunction`, on a GPU if there is one, and otherwise with simulated graphs."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch

from nca_policies import cuda_graphs
from nca_policies.cuda_graphs import GraphedFunction


class Walker:
    """A random walk whose state is updated in place. `call_count` counts the calls that ran Python code."""

    def __init__(self, device, fault=None):
        torch.manual_seed(0)
        self.position = torch.zeros(3, device=device)
        self.generator = torch.Generator(device).manual_seed(1)
        self.fault = fault
        self.call_count = 0
        self.graphed = GraphedFunction(self.advance, self.get_state, name="The walk", generators=[self.generator])

    def get_state(self):
        return [self.position]

    def advance(self, drift, repeats):
        self.call_count += 1
        for _ in range(repeats):
            noise = torch.randn(3, device=drift.device, generator=self.generator)
            self.position.add_(drift.sum() + noise + torch.rand(3, device=drift.device))
        if self.fault is not None:
            self.fault(self)
        return {"position": self.position * 1, "repeats": repeats}


def run_walk(function, device):
    """Return the positions after calls with four signatures, each of which occurs three times."""
    arguments = list(itertools.product((1, 2), (1, 3))) * 3
    results = [function(torch.full((size,), index / 8, device=device), n) for index, (size, n) in enumerate(arguments)]
    return torch.stack([result["position"] for result in results])


def test_replays_equal_eager_calls(graph_device):
    expected = run_walk(Walker(graph_device).advance, graph_device)
    walker = Walker(graph_device)
    assert torch.equal(run_walk(walker.graphed, graph_device), expected)
    assert walker.graphed.graph_count == 4


def test_replay_runs_no_python(graph_device):
    walker = Walker(graph_device)
    run_walk(walker.graphed, graph_device)
    walker.call_count = 0
    run_walk(walker.graphed, graph_device)
    assert walker.call_count == 0


def read_on_host(walker):
    walker.position.sum().item()


def replace_state(walker):
    walker.position = walker.position.clone()


def synchronize_device(walker):
    """This is not detected before the capture, so it invalidates the capture."""
    if walker.position.is_cuda:
        torch.cuda.synchronize()
    else:
        read_on_host(walker)


@pytest.mark.parametrize("fault", [read_on_host, synchronize_device])
def test_uncapturable_function_runs_eagerly_and_warns_once(graph_device, fault):
    expected = run_walk(Walker(graph_device).advance, graph_device)
    walker = Walker(graph_device, fault)
    with pytest.warns(RuntimeWarning, match="The walk runs without a CUDA graph.*capture failed") as caught:
        actual = run_walk(walker.graphed, graph_device)
    assert len(caught) == 1
    assert torch.equal(actual, expected)


def test_function_that_replaces_its_state_runs_eagerly(graph_device):
    expected = run_walk(Walker(graph_device).advance, graph_device)
    assert torch.equal(run_walk(Walker(graph_device, replace_state).graphed, graph_device), expected)


def test_capture_succeeds_after_invalid_capture(graph_device):
    with warnings.catch_warnings(action="ignore"):
        run_walk(Walker(graph_device, synchronize_device).graphed, graph_device)
    walker = Walker(graph_device)
    run_walk(walker.graphed, graph_device)
    assert walker.graphed.graph_count == 4


@pytest.mark.parametrize("affects_state", [False, True])
def test_dependence_on_python_value_is_rejected(graph_device, affects_state):
    state = torch.full((2,), 1000.0, device=graph_device)
    counter = itertools.count(1)

    def function():
        if affects_state:
            state.add_(next(counter))
            return None
        return state * next(counter)

    graphed = GraphedFunction(function, lambda: [state], name="It")
    graphed()
    with pytest.warns(RuntimeWarning, match="results differ"):
        graphed()
    assert graphed.graph_count == 0


def test_state_replaced_between_calls_is_captured_again(graph_device):
    walker = Walker(graph_device)
    run_walk(walker.graphed, graph_device)
    walker.position = torch.full((3,), 1000.0, device=graph_device)
    positions = run_walk(walker.graphed, graph_device)
    assert positions.min() > 900
    assert walker.graphed.graph_count == 4


def test_graph_count_is_bounded(graph_device):
    graphed = GraphedFunction(torch.neg, name="It", max_graphs=2)
    for size in [1, 2, 3] * 3:
        assert graphed(torch.ones(size, device=graph_device)).sum() == -size
    assert graphed.graph_count == 2


def test_nested_function_is_captured_with_its_caller(graph_device):
    inner = GraphedFunction(torch.neg, name="The inner function")
    outer = GraphedFunction(lambda values: inner(values) + 1, name="The outer function")
    for value in range(5):
        assert outer(torch.full((1,), value, device=graph_device)) == 1 - value
    assert outer.graph_count == 1


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_has_no_graphs(graph_device, make_copy):
    graphed = GraphedFunction(torch.neg, name="It")
    for _ in range(2):
        graphed(torch.ones(1, device=graph_device))
    copied = make_copy(graphed)
    assert (graphed.graph_count, copied.graph_count) == (1, 0)
    assert copied(torch.ones(1, device=graph_device)) == -1


def test_cpu_is_never_captured():
    assert not cuda_graphs.can_capture(torch.device("cpu"))
