"""The sparse rollout and `predict`, for each physics option and perception, compared with dense convolutions."""

import copy

import numpy as np
import pytest
import torch

from nca_envs import GrowingPhysics
from nca_policies import GrowingRule, load, save
from nca_policies.rules.rollout import Rollout
from tests.oracles.worlds import compute_features, run_dense_rollout

STEPS = 4


def make_random_rule(channels=16, **settings):
    """Return a rule under which cells are born and die at every step."""
    torch.manual_seed(0)
    rule = GrowingRule(channels, hidden=24, **settings)
    torch.nn.init.normal_(rule.out.weight, std=0.15)
    torch.nn.init.normal_(rule.hidden.bias, std=0.3)
    return rule


def make_sparse_grid(spatial_shape):
    """Return two grids with a few living cells, one of which is in a corner."""
    grid = 0.5 * torch.randn(2, 16, *spatial_shape)
    grid[:, 3] = 0.15 + grid[:, 3].abs()
    living = torch.rand(2, 1, *spatial_shape) < 0.06
    living.flatten(2)[..., 0] = True
    return grid * living


@pytest.mark.parametrize(
    ("spatial_shape", "perception", "input_type", "torus", "state_noise"),
    [
        ((7, 12), "sobel", None, True, 0),
        ((7, 12), "sobel", "goal", False, 0),
        ((7, 12), "sobel", "random", True, 0.05),
        ((1, 9), "sobel", None, True, 0),
        ((7, 12), "isotropic", None, False, 0.05),
        ((7, 12), "steerable", "goal", True, 0),
        ((5, 7, 4), "sobel", None, False, 0),
        ((5, 7, 4), "sobel", "random", True, 0.05),
        ((5, 7, 4), "isotropic", None, False, 0),
    ],
)
@pytest.mark.parametrize("start_has_gradient", [False, True])
def test_sparse_rollout_matches_dense_convolutions(
    monkeypatch, spatial_shape, perception, input_type, torus, state_noise, start_has_gradient
):
    monkeypatch.delattr(Rollout, "run_reference")
    rule = make_random_rule(16 if input_type is None else 18, perception=perception, dimensions=len(spatial_shape))
    rule.torus = torus
    inputs = None
    if input_type is not None:
        rule.input_channels = 2
        goals = torch.eye(2).view(2, 2, *[1] * len(spatial_shape)).expand(2, 2, *spatial_shape)
        inputs = goals if input_type == "goal" else torch.randn(2, 2, *spatial_shape).round()
    grid = make_sparse_grid(spatial_shape).requires_grad_(start_has_gradient)
    fire = torch.rand(STEPS, 2, 1, *spatial_shape) < 0.6
    normals = torch.randn(STEPS, *grid.shape) if state_noise else None
    physics = GrowingPhysics(max_update=0.4, torus=torus, state_noise=state_noise)

    actual = rule.rollout(grid, STEPS, physics=physics, inputs=inputs, fire=fire, noise=normals)
    added = None if normals is None else state_noise * normals
    expected = run_dense_rollout(rule, grid, fire, inputs=inputs, noise=added, max_update=0.4, torus=torus)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert actual.any()
    assert (actual.any(1) != grid.any(1)).any()
    leaves = [*rule.parameters(), *[grid] * start_has_gradient]
    for actual_grad, expected_grad in zip(
        *(torch.autograd.grad(final.square().sum(), leaves) for final in (actual, expected)), strict=True
    ):
        assert (actual_grad - expected_grad).norm() < 2e-4 * expected_grad.norm()


@pytest.mark.parametrize("torus", [False, True])
@pytest.mark.parametrize(
    ("spatial_shape", "perception"), [((6, 9), "steerable"), ((4, 6, 5), "sobel"), ((4, 6, 5), "isotropic")]
)
def test_predict_forward_and_advance_match_oracle(spatial_shape, perception, torus):
    rule = make_random_rule(perception=perception, dimensions=len(spatial_shape))
    rule.torus = torus
    grid = make_sparse_grid(spatial_shape)
    with torch.no_grad():
        by_cell = compute_features(grid, perception, torus).movedim(1, -1)
        expected = rule.out(rule.hidden(by_cell).relu()).movedim(-1, 1)
        torch.testing.assert_close(copy.deepcopy(rule).double()(grid.double()).float(), expected, rtol=1e-4, atol=1e-5)
        updates, _ = rule.predict(grid.numpy())
        np.testing.assert_allclose(updates, expected, atol=1e-5)
        np.testing.assert_array_equal(rule.predict(grid[0].numpy())[0], updates[0])

        fire = torch.rand(1, 2, 1, *spatial_shape) < 0.6
        stepped = grid.numpy().copy()
        GrowingPhysics(torus=torus).advance(stepped, updates, fire[0].numpy(), stepped[:, :0])
        np.testing.assert_allclose(stepped, run_dense_rollout(rule, grid, fire, torus=torus), atol=1e-5)


def test_sparse_rollout_noise_is_scaled_and_seeded():
    grid = torch.zeros(1, 16, 20, 20)
    grid[:, 3, :10] = 1

    def compute_noise(seed):
        generator = torch.Generator().manual_seed(seed)
        return GrowingRule().rollout(grid, 1, physics=GrowingPhysics(state_noise=0.02), generator=generator) - grid

    assert compute_noise(0)[:, :, :10].std().item() == pytest.approx(0.02, rel=0.05)
    assert not compute_noise(0)[:, :, 10:].any()
    assert torch.equal(compute_noise(0), compute_noise(0))
    assert not torch.equal(compute_noise(0), compute_noise(1))


@pytest.mark.parametrize("transform", [lambda grid: grid.rot90(1, (2, 3)), lambda grid: grid.flip(3)])
def test_isotropic_rule_is_equivariant_unlike_sobel(transform):
    grid = make_sparse_grid((9, 9))
    differences = {}
    for perception in ("isotropic", "sobel"):
        rule = make_random_rule(perception=perception)
        differences[perception] = (rule(transform(grid)) - transform(rule(grid))).abs().max()
    assert differences["isotropic"] < 1e-5
    assert differences["sobel"] > 0.01


def test_steerable_rule_rotates_with_heading():
    rule = make_random_rule(perception="steerable")
    rule.torus = True
    grid = torch.randn(1, 16, 6, 6)
    rotated = grid.rot90(1, (2, 3)).clone()
    assert (rule(rotated) - rule(grid).rot90(1, (2, 3))).abs().max() > 0.01
    rotated[:, 4] += 0.5
    torch.testing.assert_close(rule(rotated), rule(grid).rot90(1, (2, 3)), rtol=1e-4, atol=1e-5)


def test_rule_stores_and_checks_dimensions(tmp_path):
    save(make_random_rule(dimensions=3, perception="isotropic"), tmp_path / "rule.safetensors")
    rule = load(tmp_path / "rule.safetensors")
    assert (rule.dimensions, rule.perception) == (3, "isotropic")
    with pytest.raises(ValueError, match=r"\(B, 16, D, H, W\)"):
        rule.rollout(torch.zeros(1, 16, 4, 4), 1)
    with pytest.raises(ValueError, match="must have 2 spatial dimensions"):
        GrowingRule().rollout(torch.zeros(1, 16, 4, 4, 4), 1)
    with pytest.raises(ValueError, match="requires two dimensions"):
        GrowingRule(perception="steerable", dimensions=3)
