"""Each fused kernel equals its reference implementation in float64."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from nca_envs.jit.simd import AVX512
from nca_policies.kernels import apply_mlp, attend, compute_regional_vote, perceive, update
from nca_policies.kernels.tables import find_occupied_cells, gather_cells, scatter_rows
from nca_policies.soap import Soap


def sample_normal(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def make_mlp_case(shape, units, outputs, activation, *, shared=False, scale=0.3):
    b1 = sample_normal(shape[0], 1, units) if shared else sample_normal(units)
    weights = (
        sample_normal(units, shape[-1], scale=scale),
        b1,
        sample_normal(outputs, units, scale=0.3),
        sample_normal(outputs),
    )
    return apply_mlp, (sample_normal(*shape), *weights, activation)


def make_update_case(
    samples, cells, size, context, message_size, units=64, *, zero_state=False, project=True, shared=True, scale=0.3
):
    x = sample_normal(samples, cells, context if zero_state else size + context)
    message = (
        sample_normal(units, x.shape[-1] + message_size, scale=0.3),
        sample_normal(samples, 1, units) if shared else sample_normal(units),
    )
    gates = (
        sample_normal(3 * size, units, scale=scale),
        sample_normal(3 * size),
        sample_normal(3 * size, size, scale=0.3),
        sample_normal(3 * size),
    )
    square = [
        tensor for _ in range(2 + project) for tensor in (sample_normal(size, size, scale=0.3), sample_normal(size))
    ]
    return update, (
        x,
        sample_normal(samples, cells, message_size),
        *message,
        *gates,
        *square,
        *[None] * (6 - len(square)),
        zero_state,
    )


def make_vote_case(scale):
    voting = torch.rand(5, 9) < 0.7
    voting[0] = False
    return compute_regional_vote, (sample_normal(3, 40, 2, scale=scale), torch.randint(40, (5, 9)), voting)


def make_attend_case(samples, cells, source_count, edges, inputs, units, size, scale=0.4):
    neighbors = torch.randint(-1, source_count + 1, (cells, edges), dtype=torch.int32)
    neighbors[0] = -1
    weights = (
        sample_normal(units, inputs, scale=0.4),
        sample_normal(units, inputs, scale=0.4),
        sample_normal(units),
        sample_normal(units, scale=scale),
    )
    return attend, (
        sample_normal(samples, cells, inputs),
        sample_normal(samples, source_count, inputs),
        neighbors,
        *weights,
        sample_normal(edges),
        size,
    )


def make_perceive_case(cells, rows, size):
    return perceive, (sample_normal(rows, size), torch.randint(0, rows, (cells, 9), dtype=torch.int32))


CASES = {
    "mlp growing": lambda: make_mlp_case((1001, 48), 128, 16, "relu"),
    "mlp shared input": lambda: make_mlp_case((70, 33, 27), 64, 36, "gelu", shared=True),
    "mlp ragged": lambda: make_mlp_case((5, 70), 13, 2, "gelu"),
    "mlp saturated": lambda: make_mlp_case((50, 9), 20, 3, "gelu", scale=10),
    "mlp no rows": lambda: make_mlp_case((0, 48), 128, 16, "relu"),
    "update": lambda: make_update_case(9, 255, 12, 3, 12),
    "update, last": lambda: make_update_case(2, 70, 16, 0, 5, project=False, shared=False),
    "update, zero state": lambda: make_update_case(5, 33, 12, 3, 0, zero_state=True),
    "update, zero state and last": lambda: make_update_case(5, 3, 1, 3, 20, zero_state=True, project=False),
    "update, wide and saturated": lambda: make_update_case(2, 7, 37, 19, 40, units=21, scale=2),
    "update, no cells": lambda: make_update_case(1, 0, 16, 0, 64, project=False, shared=False),
    "vote": lambda: make_vote_case(2),
    "vote with weights that underflow": lambda: make_vote_case(200),
    "attend": lambda: make_attend_case(7, 100, 100, 8, 15, 64, 12),
    "attend ragged": lambda: make_attend_case(2, 9, 30, 24, 37, 21, 35),
    "attend sharp": lambda: make_attend_case(2, 9, 30, 6, 5, 64, 5, scale=5),
    "perceive": lambda: make_perceive_case(300, 200, 16),
    "perceive ragged": lambda: make_perceive_case(11, 5, 21),
}


def to_float64(args):
    return [a.detach().double().requires_grad_() if getattr(a, "requires_grad", False) else a for a in args]


def compute_gradients(out, args, weights, **options):
    return torch.autograd.grad(out, [a for a in args if getattr(a, "requires_grad", False)], weights, **options)


def assert_close(actual, expected):
    size = max(float(expected.detach().abs().max()), 1e-3) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=5e-5 * size)


@pytest.mark.parametrize("case", CASES)
def test_kernel_outputs_and_gradients_match_reference(case):
    torch.manual_seed(0)
    primitive, args = CASES[case]()
    args64 = to_float64(args)
    out, expected = primitive(*args), primitive.reference(*args64)
    assert "Kernel" in out.grad_fn.name()
    assert_close(out, expected)
    with torch.no_grad():
        assert torch.equal(primitive(*args), out)
    weights = torch.randn_like(out)
    for grad, expected_grad in zip(
        compute_gradients(out, args, weights), compute_gradients(expected, args64, weights.double()), strict=True
    ):
        assert_close(grad, expected_grad)


@pytest.mark.parametrize("case", ["mlp shared input", "update", "attend"])
def test_kernel_gradients_match_with_zero_gradient_samples(case):
    torch.manual_seed(0)
    primitive, args = CASES[case]()
    args64 = to_float64(args)
    out = primitive(*args)
    weights = torch.randn_like(out)
    weights[1:6] = 0
    weights[3, -1, -1] = 5
    expected = compute_gradients(primitive.reference(*args64), args64, weights.double())
    for grad, expected_grad in zip(compute_gradients(out, args, weights), expected, strict=True):
        assert_close(grad, expected_grad)


def test_gelu_and_derivative_match_erf():
    x = torch.cat([torch.linspace(-8, 8, 100_001), torch.tensor([-1e30, -1e4, 0, 1e4, 1e30])])[:, None].requires_grad_()
    y = apply_mlp(x, torch.ones(1, 1), torch.zeros(1), torch.ones(1, 1), torch.zeros(1), "gelu")
    x64 = x.detach().double()
    cdf = (1 + torch.erf(x64 / 2**0.5)) / 2
    density = torch.exp(-(x64**2) / 2) / (2 * torch.pi) ** 0.5
    torch.testing.assert_close(y.double(), x64 * cdf, rtol=0, atol=2e-6)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].double(), cdf + x64 * density, rtol=0, atol=3e-5)


@pytest.mark.skipif(not AVX512, reason="the other tests already run the kernels without AVX-512")
def test_kernels_match_reference_without_avx512(tmp_path):
    avx2_env = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    code = (
        "from tests.policies import test_kernels as tests; assert not tests.AVX512;"
        "tests.test_gelu_and_derivative_match_erf();"
        "tests.test_kernel_outputs_and_gradients_match_reference('mlp ragged')"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | avx2_env, cwd=Path(__file__).parents[2], check=True)


def test_soap_fused_matches_reference():
    def train_weights(fused):
        torch.manual_seed(0)
        weights = [torch.zeros(shape) for shape in [(20, 17), (5,), (), (3, 2, 2), (600, 3), (3, 600)]]
        optimizer = Soap(weights, refresh=8, fused=fused)
        for _ in range(20):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weights

    for fused, reference in zip(train_weights(True), train_weights(False), strict=True):
        assert_close(fused, reference.double())


def test_soap_settle_decays_rate_to_quarter():
    weight = torch.zeros(1, dtype=torch.float64)
    weight.grad = torch.ones_like(weight)
    optimizer = Soap([weight], lr=1, settle=1)
    steps = []
    for _ in range(20):
        weight.zero_()
        optimizer.step()
        steps.append(-weight.item())
    assert [steps[2], steps[7], steps[19]] == pytest.approx([1 / 2, 1 / 3, 1 / 4])


def test_attend_second_derivative_with_repeated_argument():
    torch.manual_seed(0)
    _, (x, _, *rest) = make_attend_case(2, 9, 9, 4, 5, 8, 3)

    def compute_curvature(x, *rest):
        (slope,) = torch.autograd.grad(attend(x, x, *rest).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    assert_close(compute_curvature(x, *rest), compute_curvature(*to_float64([x, *rest])))


@pytest.mark.parametrize("case", ["mlp growing", "mlp ragged", "update", "vote", "perceive"])
def test_kernel_propagates_nan(case):
    primitive, args = CASES[case]()
    with torch.no_grad():
        args[0][..., 0] = torch.nan
        assert torch.equal(primitive(*args).isnan(), primitive.reference(*args).isnan())


def test_kernel_invalid_shape_or_index_raises():
    _, (x, *rest) = CASES["mlp growing"]()
    with pytest.raises(ValueError, match=r"`w1` must have shape \(128, 40\), got \(128, 48\)"):
        apply_mlp(x[:, :40], *rest)
    with pytest.raises(ValueError, match="got 7 to 7"):
        perceive(torch.zeros(7, 4), torch.full((2, 9), 7, dtype=torch.int32))


def run_threaded_mlp(_=None):
    with torch.no_grad():
        x, w1, w2 = torch.ones(600, 48), torch.ones(128, 48), torch.ones(16, 128)
        return float(apply_mlp(x, w1, torch.ones(128), w2, torch.ones(16), "relu").numpy()[-1, -1])


def test_kernel_in_threads_keeps_torch_thread_count():
    before = torch.get_num_threads()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run_threaded_mlp, range(32))) == {49 * 128 + 1}
    assert torch.get_num_threads() == before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_kernel_runs_in_child_forked_after_threading():
    expected = run_threaded_mlp()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=lambda: results.put(run_threaded_mlp()), daemon=True).start()
    assert results.get(timeout=60) == expected


@pytest.mark.parametrize("shape", [(3, 5, 7, 4), (1, 16, 1, 1), (2, 4, 9, 9)])
def test_table_kernels_match_reference(shape):
    grids = torch.randn(shape) * (torch.rand(shape) < 0.02)
    assert torch.equal(find_occupied_cells(grids), find_occupied_cells(grids.double()))
    for where in (find_occupied_cells(grids), torch.rand(grids[:, :1].shape) < 0.3, grids[:, :1] > 99):
        fast, reference = gather_cells(grids, where), gather_cells(grids.double(), where)
        assert all(torch.equal(actual, target.to(actual)) for actual, target in zip(fast, reference, strict=True))
        rows, fill = torch.randn(len(fast.cells), shape[1]), torch.randn(1, shape[1])
        expected = scatter_rows(rows.double(), fast.cells, fill.double(), grids.shape)
        assert torch.equal(scatter_rows(rows, fast.cells, fill, grids.shape), expected.float())
