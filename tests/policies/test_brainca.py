"""The tissue's equations and structure."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from nca_policies import BraiNCAPolicy, RecurrentBraiNCAPolicy, lesions
from nca_policies.brainca.layout import make_layout
from nca_policies.brainca.tissue import Tissue
from nca_policies.brainca.vote import compute_vote
from tests.oracles.brainca import compute_votes_on_arrays, compute_votes_per_cell
from tests.policies.toys import Leaky, make_lander_policy, replay_log_probs

TISSUES = [
    {},
    {"layout": "t", "long_range": True},
    {"neighbourhood": 5, "long_range": "scale-free", "lesion": [0, 7], "inner_steps": 2},
    {"layout": [[0, 1, -1], [3, 3, 2]], "long_range": [(0, 4), (0, 2), (3, 0)], "sensors": 0.4, "channels": 20},
    {"layout": [[-3, -2, 0], [1, 2, 3]], "long_range": "random", "edges": 2, "fusion": "sum", "message_size": 3},
    {"layout": [[0, 1, -2, 2], [-2, 3, 3, 2]], "sensors": "scattered", "long_range": "learned", "roles": True},
    {"region_size": 1, "sensors": np.random.default_rng(0).random((2, 2, 8)) < 0.3, "update_rate": 0.6},
    {"region_size": 1, "cell": Leaky, "roles": True, "long_range": "random", "sensors": np.eye(4, 8).reshape(2, 2, 8)},
]


def assert_same_outputs_and_gradients(policy, log_prob, votes, actions):
    expected = votes.log_softmax(-1).gather(1, actions[:, None])[:, 0]
    torch.testing.assert_close(log_prob, expected, rtol=0, atol=2e-5)
    weights = list(policy.controller.parameters())
    for actual, reference in zip(
        *(torch.autograd.grad(out.sum(), weights) for out in (log_prob, expected)), strict=True
    ):
        torch.testing.assert_close(actual, reference, rtol=0, atol=2e-5 + 3e-4 * reference.abs().max().item())


@pytest.mark.parametrize("tissue", TISSUES)
def test_policy_matches_per_cell_oracle(tissue):
    policy, observations, actions = make_lander_policy(**tissue), torch.randn(3, 8), torch.tensor([0, 3, 1])
    log_prob = policy.evaluate_actions(observations, actions)[1]
    assert_same_outputs_and_gradients(policy, log_prob, compute_votes_per_cell(policy, observations), actions)


@pytest.mark.parametrize("tissue", TISSUES)
def test_recurrent_policy_matches_per_cell_oracle(tissue):
    policy = make_lander_policy(RecurrentBraiNCAPolicy, **tissue)
    observations, actions = torch.randn(3, 8), torch.tensor([2, 3, 1])
    votes = compute_votes_per_cell(policy, observations, torch.eye(4)[actions])
    assert_same_outputs_and_gradients(policy, replay_log_probs(policy, observations, actions), votes, actions)


def test_full_size_policy_matches_array_oracle():
    observations, actions = torch.randn(12, 8), torch.arange(12) % 4
    policy = make_lander_policy(region_size=8, long_range=True)
    log_prob = policy.evaluate_actions(observations, actions)[1]
    assert_same_outputs_and_gradients(policy, log_prob, compute_votes_on_arrays(policy, observations[None])[0], actions)
    policy = make_lander_policy(RecurrentBraiNCAPolicy, region_size=8)
    by_step = (x.unflatten(0, (4, 3)).transpose(0, 1) for x in (observations, torch.eye(4)[actions]))
    votes = compute_votes_on_arrays(policy, *by_step).transpose(0, 1).flatten(0, 1)
    assert_same_outputs_and_gradients(policy, replay_log_probs(policy, observations, actions, 4), votes, actions)


def test_vote_matches_hand_computed_values():
    # Region 0: confidences 1/2 and 3/4 on fire logits 1 and 6. Region 1: confidences that underflow, in a ratio of 3.
    logits = torch.tensor([[[1, 1], [6 - np.log(3), 6], [202 - np.log(3), 2], [198, -2]]], dtype=torch.float32)
    votes = compute_vote(logits, Tissue(np.array([[0, 0, 1, 1]])))
    assert votes[0].tolist() == pytest.approx([4, 1], abs=1e-4)


def test_box_action_mean_is_difference_of_two_regions():
    policy, observations = make_lander_policy(actions=spaces.Box(-9, 9, (2,))), torch.randn(2, 8)
    votes = compute_votes_per_cell(policy, observations).detach()
    actions = policy.predict(observations.numpy(), deterministic=True)[0]
    np.testing.assert_allclose(actions, votes[:, [0, 2]] - votes[:, [1, 3]], atol=2e-5)


def test_make_layout_grid_and_t():
    assert BraiNCAPolicy(spaces.Discrete(2), spaces.Discrete(4), lambda _: 0).tissue.cells == 256
    assert make_layout("grid", 3, 1).tolist() == [[0, 1], [2, -1]]
    assert make_layout("t", 4, 2).tolist() == [[1, 1, -1, -1, 3, 3]] * 2 + [[-1, 0, 2, 2, 0, -1]] * 2
    t = make_layout("t", 4, 8)
    assert t.shape == (16, 24)
    assert np.bincount(t[t >= 0]).tolist() == [64] * 4


@pytest.mark.parametrize("layout", ["grid", "t"])
def test_patch_wiring_connects_engine_centers(layout):
    tissue = Tissue(make_layout(layout, 4, 8), long_range=True)
    wired = np.flatnonzero((tissue.wiring >= 0).any(1))
    for region in (1, 2, 3):
        patch = tissue.cell_coordinates[wired[tissue.regions[wired] == region]]
        assert np.ptp(patch, 0).tolist() == [2, 2]
        assert np.abs(patch.mean(0) - tissue.cell_coordinates[tissue.regions == region].mean(0)).max() == 0.5
    assert len(wired) == 27
    for cell in wired:
        sources = tissue.wiring[cell].tolist()
        assert len(set(sources) & set(wired)) == 6
        assert tissue.regions[cell] not in tissue.regions[sources]


def test_scale_free_wiring_has_zipf_degrees_up_to_six():
    torch.manual_seed(0)
    wiring = Tissue(np.zeros((64, 64), int), long_range="scale-free").wiring
    frequencies = np.bincount((wiring >= 0).sum(1)) / 4096
    assert len(frequencies) == 7
    assert frequencies[:4] == pytest.approx([0, *(6 / np.pi**2 / k**2 for k in (1, 2, 3))], abs=0.025)
    assert not (wiring == torch.arange(4096)[:, None]).any()


@pytest.mark.parametrize("policy_class", [BraiNCAPolicy, RecurrentBraiNCAPolicy])
def test_rebuilt_with_new_size_keeps_weights(policy_class):
    small = make_lander_policy(policy_class, long_range=True)
    large = small.rebuilt(region_size=5)
    assert large.tissue.cells == 100
    assert large.predict(np.zeros(8))[0] in range(4)
    assert all(torch.equal(a, b) for a, b in zip(small.parameters(), large.parameters(), strict=True))


def test_lesions_remove_fraction_and_keep_original():
    policy, rng = make_lander_policy(region_size=8, long_range=True), np.random.default_rng(0)
    scattered, disc = lesions.scattered(policy, 0.25, rng), lesions.disc(policy, 0.05, rng)
    assert (~scattered.tissue.intact).sum() == 64
    assert torch.equal(scattered.tissue.wiring, policy.tissue.wiring)
    assert (~disc.tissue.intact).sum() == 13
    assert np.ptp(disc.tissue.cell_coordinates[~disc.tissue.intact], 0).max() <= 5
    assert (lesions.long_range_edges(policy, 0.5, rng).tissue.wiring >= 0).sum() == 81
    assert policy.tissue.intact.all()
    assert (policy.tissue.wiring >= 0).sum() == 162


def test_predict_never_selects_empty_region():
    policy = make_lander_policy(lesion=[0, 1, 4, 5])
    assert set(policy.predict(np.zeros((300, 8), np.float32))[0]) == {1, 2, 3}
    assert make_lander_policy(lesion=range(16)).predict(np.zeros(8))[0] in range(4)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"layout": "y"},
        {"layout": [[0, 1, 2]]},
        {"region_size": 0},
        {"region_size": 10**6},
        {"neighbourhood": 4},
        {"long_range": "far"},
        {"long_range": [(0, 16)]},
        {"sensors": 0},
        {"sensors": [[True]]},
        {"sensors": "all"},
        {"sensors": "scattered", "region_size": 1},
        {"sensors": np.ones((4, 4, 7), bool)},
        {"layout": [[0, 1, 2, 3, -4]]},
        {"edges": 0, "long_range": "learned"},
        {"long_range": "learned", "region_size": 100},
        {"message_size": 13},
        {"fusion": "product"},
        {"update_rate": 0},
        {"cell": Leaky(3, 3)},
        {"cell": "module:Class"},
        {"lesion": [16]},
        {"use_sde": True},
    ],
)
def test_invalid_setting_is_named_in_error(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        make_lander_policy(**kwargs)


def test_recurrent_state_is_clamped_under_amplifying_weights():
    policy, state = make_lander_policy(RecurrentBraiNCAPolicy), None
    with torch.no_grad():
        policy.controller.project.weight *= 3
        policy.controller.cell.gru.bias_hh += 20
    for _ in range(100):
        state = policy.predict(np.ones(8), state)[1]
    assert np.abs(state[0]).max() == 32
