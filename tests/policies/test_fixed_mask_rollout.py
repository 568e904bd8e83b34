"""The rollouts under `Physics` and `FixedMaskPhysics`, compared with the reference and with dense convolutions."""

import copy

import pytest
import torch

from nca_envs import FixedMaskPhysics, GrowingPhysics, Physics
from nca_policies import BraiNCARule, CellRule, GrowingRule
from nca_policies.kernels import fused_rollout
from nca_policies.rules import fixed_mask_rollout
from nca_policies.rules.rollout import Rollout
from tests.oracles.fixed_mask import run_masked_rollout

STEPS = 4


class StepwiseRule(GrowingRule):
    """Overrides `update`, so that the rollout calls it at each step. It records the number of cells in each call."""

    cell_counts = ()

    def update(self, states, patches):
        self.cell_counts = (*self.cell_counts, len(patches))
        return super().update(states, patches)


both_rollouts = pytest.mark.parametrize("rule_class", [GrowingRule, StepwiseRule])


@torch.no_grad()
def randomize_parameters(rule):
    for parameter in rule.parameters():
        parameter += 0.15 * torch.randn_like(parameter)


def make_case(spatial_shape=(5, 7), channels=6, input_channels=2, batch=3, rule_class=GrowingRule, **settings):
    """Return a random rule, a grid that is nonzero in dead cells too, and the kwargs of their rollout."""
    torch.manual_seed(0)
    physics_settings = {name: settings.pop(name) for name in ("torus", "state_noise") if name in settings}
    physics = (FixedMaskPhysics if input_channels else Physics)(max_update=0.4, **physics_settings)
    rule = rule_class(channels + input_channels, hidden=21, dimensions=len(spatial_shape), **settings)
    rule.input_channels = input_channels
    rule.physics = physics
    randomize_parameters(rule)
    grid = 0.5 * torch.randn(batch, channels, *spatial_shape)
    kwargs = {
        "inputs": 0.4 + torch.randn(batch, input_channels, *spatial_shape),
        "fire": torch.rand(STEPS, batch, 1, *spatial_shape) < 0.6,
        "noise": torch.randn(STEPS, *grid.shape) if physics.state_noise else None,
    }
    return rule, grid.requires_grad_(), kwargs


def run_oracle(rule, grid, *, inputs, fire, noise):
    physics = rule.physics
    return run_masked_rollout(
        rule,
        grid,
        fire,
        alive=inputs[:, :1] > 0 if rule.input_channels else 1,
        inputs=inputs,
        noise=None if noise is None else physics.state_noise * noise,
        max_update=physics.max_update,
        torus=physics.torus,
    )


def run_reference(rule, grid, *, inputs, fire, noise):
    rollout = Rollout(grid, inputs, len(fire), rule.physics, fire, noise, None)
    return rollout.run_reference(lambda observation, fire: rule(observation))


def assert_same_results(actual, expected, leaves):
    """Assert that two final grids are close, and that their gradients with respect to `leaves` are."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    final_gradient = torch.randn_like(expected)
    gradients = (torch.autograd.grad(final, leaves, final_gradient) for final in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() <= 2e-4 * expected_gradient.norm()


@pytest.mark.parametrize(
    "case",
    [
        {"perception": "sobel", "input_channels": 0},
        {"perception": "sobel", "spatial_shape": (1, 2), "torus": True},
        {"perception": "laplacian", "spatial_shape": (23, 25), "channels": 12, "input_channels": 0, "torus": True},
        {"perception": "laplacian", "spatial_shape": (9,), "channels": 1},
        {"perception": "laplacian", "spatial_shape": (3, 4, 5), "torus": True},
        {"perception": "learned", "spatial_shape": (11, 11), "batch": 8},
        {"perception": "learned", "channels": 19, "input_channels": 9, "filter_count": 7, "torus": True},
        {"perception": "learned", "spatial_shape": (4, 3, 5), "input_channels": 0, "filter_count": 1},
        {"perception": "learned", "state_noise": 0.05},
        {"perception": "patch", "spatial_shape": (31,), "torus": True},
        {"perception": "patch"},
        {"perception": "isotropic", "input_channels": 0, "state_noise": 0.05},
        {"perception": "steerable"},
    ],
    ids=lambda case: "-".join(map(str, case.values())),
)
@both_rollouts
def test_fixed_mask_rollout_matches_dense_convolutions(monkeypatch, rule_class, case):
    monkeypatch.delattr(Rollout, "run_reference")
    rule, grid, kwargs = make_case(rule_class=rule_class, **case)
    actual = rule.rollout(grid, STEPS, **kwargs)
    with torch.no_grad():
        torch.testing.assert_close(rule.rollout(grid, STEPS, **kwargs), actual, rtol=0, atol=0)
    assert_same_results(actual, run_oracle(rule, grid, **kwargs), [grid, *rule.parameters()])


@pytest.mark.parametrize(
    "make_rule",
    [lambda: BraiNCARule(8), lambda: CellRule(8, input_channels=2), lambda: GrowingRule(8, perception="learned")],
    ids=["brainca", "cell", "learned"],
)
def test_fixed_mask_rollout_matches_reference(make_rule):
    template, grid, kwargs = make_case(torus=True)
    rule = make_rule()
    rule.input_channels = 2
    rule.physics = template.physics
    randomize_parameters(rule)
    actual = rule.rollout(grid, STEPS, **kwargs)
    assert_same_results(actual, run_reference(rule, grid, **kwargs), [grid, *rule.parameters()])


@both_rollouts
@pytest.mark.parametrize("state_noise", [0, 0.5])
def test_fixed_mask_rollout_clips_states(rule_class, state_noise):
    rule, grid, kwargs = make_case(rule_class=rule_class, state_noise=state_noise)
    grid = (100 * grid.detach()).clip(-31.9, 31.9).requires_grad_()
    actual = rule.rollout(grid, STEPS, **kwargs)
    assert actual.abs().max() == 32
    assert_same_results(actual, run_oracle(rule, grid, **kwargs), [grid, *rule.parameters()])


def test_fixed_mask_rollout_evaluates_only_living_firing_cells():
    rule, grid, kwargs = make_case(rule_class=StepwiseRule)
    rule.rollout(grid, STEPS, **kwargs)
    assert list(rule.cell_counts) == (kwargs["fire"] & (kwargs["inputs"][:, :1] > 0)).flatten(1).sum(1).tolist()


@both_rollouts
def test_fixed_mask_rollout_without_living_cells(rule_class):
    rule, grid, kwargs = make_case(rule_class=rule_class)
    final = rule.rollout(grid, STEPS, inputs=-kwargs["inputs"].abs())
    assert not final.any()
    assert not torch.autograd.grad(final.sum(), grid)[0].any()


@both_rollouts
def test_fixed_mask_rollout_samples_fire_masks_of_growing_physics(rule_class):
    rule, grid, _ = make_case(input_channels=0, rule_class=rule_class)
    grid = grid.detach()
    grid[:, 3] = 5  # Every cell stays alive.
    finals = [
        rule.rollout(grid, STEPS, physics=physics, fire_rate=0.3, generator=torch.Generator().manual_seed(seed))
        for physics, seed in [(Physics, 0), (GrowingPhysics, 0), (Physics, 1)]
    ]
    torch.testing.assert_close(finals[0], finals[1], rtol=1e-4, atol=2e-5)
    assert not torch.allclose(finals[0], finals[2], atol=0.1)


@both_rollouts
def test_fixed_mask_rollout_samples_noise_for_living_nonzero_cells(rule_class):
    rule = rule_class(6)
    rule.input_channels = 1
    inputs = torch.zeros(1, 1, 30, 30)
    inputs[:, :, :20] = 1
    grid = torch.ones(1, 5, 30, 30)
    grid[:, :, 15:20] = 0
    generator = torch.Generator().manual_seed(0)
    physics = FixedMaskPhysics(state_noise=0.02)
    final = rule.rollout(grid, 1, physics=physics, inputs=inputs, generator=generator)
    assert final[:, :, :15].std().item() == pytest.approx(0.02, rel=0.05)
    assert not final[:, :, 15:].any()


@both_rollouts
@pytest.mark.parametrize("has_given_masks", [False, True])
def test_fixed_mask_rollout_is_independent_of_step_ranges(monkeypatch, rule_class, has_given_masks):
    rule, grid, kwargs = make_case(rule_class=rule_class, state_noise=0.05 * has_given_masks)
    kwargs["fire"] = kwargs["fire"] if has_given_masks else None
    expected = rule.rollout(grid, STEPS, **kwargs, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(fixed_mask_rollout, "_MAX_SAMPLE_BYTES", 3 * grid[:, 0].numel())
    actual = rule.rollout(grid, STEPS, **kwargs, generator=torch.Generator().manual_seed(0))
    assert_same_results(actual, expected, [grid, *rule.parameters()])


@both_rollouts
def test_fixed_mask_rollout_has_second_derivatives(rule_class):
    rule, grid, kwargs = make_case(rule_class=rule_class, perception="learned", state_noise=0.05)
    gradients = [
        torch.autograd.grad(final.square().mean(), grid, create_graph=True)[0]
        for final in (rule.rollout(grid, STEPS, **kwargs), run_oracle(rule, grid, **kwargs))
    ]
    assert_same_results(*gradients, [grid, *rule.parameters()])


def test_fused_rollout_backward_is_repeatable_after_output_is_modified():
    rule, grid, kwargs = make_case(channels=1)
    final = rule.rollout(grid, STEPS, **kwargs)
    expected = torch.autograd.grad(final.sum(), grid, retain_graph=True)
    final.detach().zero_()
    torch.testing.assert_close(torch.autograd.grad(final.sum(), grid), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["inputs", "noise"])
def test_fixed_mask_rollout_has_gradient_for_argument(name):
    rule, grid, kwargs = make_case(state_noise=0.05)
    leaf = kwargs[name].requires_grad_()
    assert_same_results(rule.rollout(grid, STEPS, **kwargs), run_oracle(rule, grid, **kwargs), [leaf])


def test_fused_rollout_with_repeated_input_patches():
    rule, grid, kwargs = make_case(spatial_shape=(40, 41), batch=1, perception="learned")
    kwargs["inputs"] = (kwargs["inputs"] > -0.8).float()
    actual = rule.rollout(grid, STEPS, **kwargs)
    assert_same_results(actual, run_oracle(rule, grid, **kwargs), [grid, *rule.parameters()])


def test_fixed_mask_rollout_calls_overridden_forward():
    class FrozenRule(GrowingRule):
        def forward(self, grid, where=None):
            return 0 * super().forward(grid, where)

    rule, grid, kwargs = make_case(input_channels=0, rule_class=FrozenRule)
    assert torch.equal(rule.rollout(grid, STEPS, **kwargs), grid)


@both_rollouts
def test_fixed_mask_rollout_uses_custom_alive_mask(monkeypatch, rule_class):
    class SecondInputPhysics(FixedMaskPhysics):
        def get_alive_mask(self, inputs):
            return inputs[:, 1:] < 0.5

    rule, grid, kwargs = make_case(rule_class=rule_class)
    rule.physics = SecondInputPhysics
    expected = run_reference(rule, grid, **kwargs)
    monkeypatch.delattr(Rollout, "run_reference")
    assert_same_results(rule.rollout(grid, STEPS, **kwargs), expected, [grid])


def test_fixed_mask_rollout_rejects_mask_of_wrong_shape():
    class AllInputsPhysics(FixedMaskPhysics):
        def get_alive_mask(self, inputs):
            return inputs > 0

    rule, grid, kwargs = make_case()
    with pytest.raises(ValueError, match=r"must return shape \(3, 1, 5, 7\), got \(3, 2, 5, 7\)"):
        rule.rollout(grid, STEPS, physics=AllInputsPhysics, **kwargs)


def make_network(rules):
    weights = [(rule.get_filters(), *rule.hidden.parameters(), *rule.out.parameters()) for rule in rules]
    return fixed_mask_rollout.FilterNetwork(*map(torch.stack, zip(*weights, strict=True)))


def test_fused_rollout_gives_each_rule_its_grids():
    first_rule, grid, kwargs = make_case(batch=6, perception="learned")
    rules = [first_rule, copy.deepcopy(first_rule)]
    randomize_parameters(rules[1])
    rollout = Rollout(grid, kwargs["inputs"], STEPS, first_rule.physics, kwargs["fire"], None, None)
    with torch.no_grad():
        actual = fixed_mask_rollout.run_fused(make_network(rules), rollout)
        expected = torch.cat([run_oracle(rules[0], grid, **kwargs)[:3], run_oracle(rules[1], grid, **kwargs)[3:]])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    with pytest.raises(ValueError, match="must be 1 for a gradient, got 2"):
        fixed_mask_rollout.run_fused(make_network(rules), rollout)


@pytest.mark.slow
def test_fused_rollout_on_several_threads(monkeypatch):
    monkeypatch.setattr(fused_rollout, "choose_thread_count", lambda *_: 2)
    rule, grid, kwargs = make_case(spatial_shape=(17, 19), perception="learned")
    actual = rule.rollout(grid, STEPS, **kwargs)
    with torch.no_grad():
        torch.testing.assert_close(rule.rollout(grid, STEPS, **kwargs), actual, rtol=0, atol=0)
    assert_same_results(actual, run_oracle(rule, grid, **kwargs), [grid, *rule.parameters()])
