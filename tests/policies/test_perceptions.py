"""The "laplacian" and "learned" perceptions: their features, gradients, settings and files."""

import numpy as np
import pytest
import torch

from nca_envs import FixedMaskPhysics, GrowingPhysics
from nca_policies import GrowingRule, load, save
from nca_policies.kernels.filters import apply_learned_filters
from nca_policies.rules.perception import laplacian
from tests.oracles.fixed_mask import compute_rule_features
from tests.policies.test_fixed_mask_rollout import STEPS, assert_same_results, make_case, run_reference


def test_laplacian_features_of_quadratic():
    y, x = np.mgrid[-1:2, -1:2].reshape(2, 9, 1)
    states = torch.tensor(7 + 2 * x - 3 * y + 5 * x**2, dtype=torch.float32)
    assert laplacian(states, torch.arange(9, dtype=torch.int32)[None]).tolist() == [[7, 2, -3, 5]]


@pytest.mark.parametrize("spatial_shape", [(9,), (5, 7), (3, 4, 5)])
@pytest.mark.parametrize("perception", ["laplacian", "learned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
def test_rule_forward_matches_convolutions(dtype, perception, spatial_shape):
    rule, grid, _ = make_case(spatial_shape, channels=11, input_channels=0, perception=perception, torus=True)
    rule.to(dtype)
    features = compute_rule_features(rule, grid.to(dtype), torus=True).movedim(1, -1)
    expected = rule.out(rule.hidden(features).relu()).movedim(-1, 1)
    assert_same_results(rule(grid.to(dtype)), expected, [grid, *rule.parameters()])


@pytest.mark.parametrize("perception", ["laplacian", "learned"])
def test_growing_rollout_matches_reference(perception):
    rule, grid, kwargs = make_case(input_channels=0, perception=perception)
    rule.physics = GrowingPhysics
    actual = rule.rollout(grid, STEPS, **kwargs)
    assert_same_results(actual, run_reference(rule, grid, **kwargs), [grid, *rule.parameters()])


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_learned_filters_start_as_laplacian_perception(dimensions):
    learned, fixed = (GrowingRule(5, perception=name, dimensions=dimensions) for name in ("learned", "laplacian"))
    assert torch.equal(learned.get_filters(), fixed.get_filters())


def test_learned_filters_beyond_laplacian_are_independent():
    torch.manual_seed(0)
    filters = GrowingRule(5, perception="learned", filter_count=7).filters
    assert torch.linalg.matrix_rank(filters.movedim(2, 0)).tolist() == [7] * 5


@pytest.mark.parametrize("perception", ["isotropic", "steerable", laplacian])
def test_get_filters_of_nonlinear_or_custom_perception(perception):
    assert GrowingRule(perception=perception).get_filters() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filter_count": 4}, "filter_count=4 requires perception='learned', got 'sobel'"),
        ({"perception": "learned", "filter_count": 0}, "filter_count.* 0"),
        ({"perception": "learnt"}, "learned"),
    ],
)
def test_growing_rule_rejects_perception_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        GrowingRule(**settings)


def test_learned_filters_reject_other_channel_count():
    with pytest.raises(ValueError, match=r"`filters` must have shape \(4, 9, 6\), got \(4, 9, 5\)"):
        apply_learned_filters(torch.zeros(1, 6), torch.zeros(2, 9, dtype=torch.int32), torch.zeros(4, 9, 5))


@pytest.mark.parametrize(
    "settings", [{"perception": "laplacian"}, {"perception": "learned", "filter_count": 6, "spatial_shape": (9,)}]
)
def test_agent_file_restores_perception_and_fixed_mask(tmp_path, settings):
    rule, grid, kwargs = make_case(torus=True, **settings)
    save(rule, tmp_path / "rule.safetensors")
    loaded = load(tmp_path / "rule.safetensors")
    assert loaded.settings() == rule.settings()
    assert loaded.physics.matches(FixedMaskPhysics(max_update=0.4, torus=True))
    assert torch.equal(loaded.rollout(grid, STEPS, **kwargs), rule.rollout(grid, STEPS, **kwargs))
