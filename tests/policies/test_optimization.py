"""The shared learning-rate schedule and gradient normalization."""

import pytest
import torch

from nca_policies.optimization import compute_lr_factors, compute_normalized_gradients


@pytest.mark.parametrize(
    ("update_number", "progress_remaining", "expected"),
    [(1, 1.0, (0.1, 1)), (10, 0.8, (1, 1)), (60, 0.4, (1, 0.5)), (5, 0.2, (0.5, 0.25)), (101, 0.0, (1, 0))],
)
def test_compute_lr_factors_matches_hand_computed_values(update_number, progress_remaining, expected):
    factors = compute_lr_factors(update_number, progress_remaining, warmup_updates=10, hold_fraction=0.2)
    assert factors == pytest.approx(expected)


def test_compute_normalized_gradients_scales_each_tensor_and_skips_unused():
    module = torch.nn.ParameterList(torch.ones(2) for _ in range(3))
    module[0].grad = torch.ones(2)  # A stale gradient.
    assert compute_normalized_gradients(module, module[0] @ torch.tensor([3.0, 4.0]) + 0 * module[1].sum())
    assert module[0].grad.tolist() == pytest.approx([0.6, 0.8])
    assert module[1].grad.tolist() == [0, 0]
    assert module[2].grad is None


def test_compute_normalized_gradients_reports_nan():
    module = torch.nn.ParameterList([torch.ones(2)])
    assert not compute_normalized_gradients(module, module[0].sum() * torch.nan)
