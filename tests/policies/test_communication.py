"""Local sensors, severed edges, attention, asynchronous updates, and mid-episode damage."""

import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy

from nca_policies import BraiNCAPolicy, PatternRule, RecurrentBraiNCAPolicy, lesions, load, save
from nca_policies.brainca.clock import AsyncUpdateMask, hash_observation
from nca_policies.brainca.layout import RELAY, SENSE, make_layout
from nca_policies.brainca.tissue import Tissue
from nca_policies.brainca.wounds import DAMAGE_KEY, OBSERVATION_KEY, MidFlightDamage, compute_alive_mask
from nca_policies.kernels.backend import Backend, select_backend
from nca_policies.mid_flight import DamageableMlpPolicy, to_damageable_policy
from tests.oracles.brainca import compute_votes_per_cell
from tests.policies.test_brainca import assert_same_outputs_and_gradients
from tests.policies.toys import Leaky, RandomEnv, make_lander_policy, replay_log_probs
from tests.simulated_device import simulated_device

VECTOR = spaces.Box(-1, 1, (3,))


def make_rng():
    return np.random.default_rng(0)


def compute_influence(policy):
    """Return whether each cell's logits depend on each observation feature, (N, 8)."""
    logits = policy.cell_logits(np.eye(9, 8, dtype=np.float32))
    return ((logits[:8] - logits[8]).abs().amax(-1) > 1e-6).T.numpy()


@pytest.mark.parametrize("layout", ["grid", "t", "interleaved", "far"])
@pytest.mark.parametrize(("size", "feature_count"), [(2, 8), (3, 1), (5, 7)])
def test_scattered_sensors_assign_one_feature_per_cell_evenly(size, feature_count, layout):
    tissue = Tissue(make_layout(layout, 4, size), feature_count=feature_count, sensors="scattered")
    is_sensor = tissue.regions == SENSE if layout == "far" else np.ones(tissue.cells, bool)
    assert tissue.sensors.sum(1).tolist() == is_sensor.tolist()
    assert np.ptp(tissue.sensors.sum(0).numpy()) <= 1


def test_make_layout_interleaved_and_far():
    assert make_layout("interleaved", 4, 2).tolist() == [[0, 1, 0, 1], [2, 3, 2, 3]] * 2
    assert make_layout("far", 2, 1).tolist() == [[SENSE, SENSE], [RELAY, RELAY], [0, 1]]


def test_isolated_cell_depends_only_on_its_feature():
    policy = make_lander_policy(sensors="scattered", long_range="learned")
    assert compute_influence(policy).all()
    np.testing.assert_array_equal(compute_influence(lesions.edges(policy, 1, make_rng())), policy.tissue.sensors)


def test_far_layout_needs_more_steps_or_long_range_edges():
    def reaches_voters(**kwargs):
        policy = make_lander_policy(layout="far", **kwargs)
        return compute_influence(policy)[policy.tissue.regions >= 0].any()

    assert not reaches_voters()
    assert reaches_voters(inner_steps=4)
    assert reaches_voters(long_range="patch")


def test_private_channels_do_not_affect_messages():
    cell = make_lander_policy(message_size=2).controller.cell
    self_state, table = torch.randn(1, 3, 15), torch.tensor([[1, 2]] * 3, dtype=torch.int32)
    sources = self_state.clone().requires_grad_()
    cell.aggregate(self_state, sources, table, None)[0].square().sum().backward()
    assert (sources.grad[0, 1] != 0).tolist() == [True] * 2 + [False] * 10 + [True] * 3


def test_severed_edges_match_oracle_and_persist(tmp_path):
    policy = make_lander_policy(sensors="scattered", long_range="random", edges=1)
    cut = lesions.edges(policy, 0.3, make_rng())
    before, after = policy.tissue.speakers(), cut.tissue.speakers()
    assert ((before >= 0).sum(), (after >= 0).sum()) == (84 + 16, 70)
    assert policy.tissue.severed is None

    coordinates = list(map(tuple, policy.tissue.cell_coordinates))
    severed = {
        (coordinates[cell], coordinates[before[cell, slot]]) for cell, slot in (before != after)[:, :8].nonzero()
    }
    observations, actions = torch.randn(2, 8), torch.tensor([0, 3])
    votes = compute_votes_per_cell(cut, observations, severed=severed)
    assert_same_outputs_and_gradients(cut, cut.evaluate_actions(observations, actions)[1], votes, actions)

    save(cut, tmp_path / "cut.safetensors")
    for kept in (load(tmp_path / "cut.safetensors"), lesions.disc(cut, 0, make_rng())):
        assert torch.equal(kept.tissue.speakers(), after)


def test_pattern_rule_without_edges_ignores_other_cells():
    rule = PatternRule(4, shape=(3, 3), long_range="learned", fusion="concat", message_size=2)
    grids = torch.randn(2, 4, 3, 3)
    grids[1, :, 1, 1] = grids[0, :, 1, 1]
    assert not torch.allclose(*rule(grids)[:, :, 1, 1])
    assert torch.allclose(*lesions.edges(rule, 1, make_rng())(grids)[:, :, 1, 1])


def test_redealt_permutes_sensors():
    policy = make_lander_policy(sensors="scattered")
    before, after = policy.tissue.sensors, lesions.redealt(policy, 1, make_rng()).tissue.sensors
    assert torch.equal(before.sum(0), after.sum(0))
    assert not torch.equal(before, after)
    with pytest.raises(ValueError, match="scattered"):
        lesions.redealt(make_lander_policy(), 1, make_rng())


def test_attention_weights_match_oracle():
    policy, observation = make_lander_policy(long_range="scale-free", message_size=5, inner_steps=2), torch.randn(1, 8)
    expected = {}
    compute_votes_per_cell(policy, observation, attention=expected)
    attention = policy.attention(observation.numpy())
    for cell, weights in enumerate(expected.values()):
        slots = (torch.arange(14) < attention.local) | (attention.speakers[cell] >= 0)
        assert attention.weights[0, :, cell, slots].flatten().tolist() == pytest.approx(weights, abs=1e-5)
    # Cell 0's neighbors are 1, 4 and 5, in the last slots of a 3×3 without its center.
    local = make_lander_policy().attention(observation.numpy())
    assert torch.equal(local.matrix()[0, -1, 0, [1, 4, 5]], local.weights[0, -1, 0, [4, 6, 7]])
    assert local.matrix()[0, -1, 0].count_nonzero() == 3


def test_learned_wiring_finds_only_sensor_cell():
    torch.manual_seed(0)
    layout = [[SENSE, -1, RELAY, RELAY, RELAY, RELAY, -1, 0, 0, 1, 1]]
    tissue = {"layout": layout, "long_range": "learned", "edges": 1, "inner_steps": 2}
    policy = BraiNCAPolicy(spaces.Box(-1, 1, (1,)), spaces.Discrete(2), lambda _: 3e-3, **tissue)
    with torch.no_grad():
        policy.tissue.learned.affinity[:, 0] = -0.03
    assert 0 not in policy.tissue.edges().wiring
    for _ in range(150):
        signs = torch.randint(2, (32,))
        log_prob = policy.evaluate_actions(2.0 * signs[:, None] - 1, signs)[1]
        policy.optimizer.zero_grad()
        log_prob.mean().neg().backward()
        policy.optimizer.step()
    wiring = policy.tissue.edges().wiring
    assert wiring.shape == (9, 1)
    assert 0 in wiring[-4:]
    assert log_prob.exp().min() > 0.9
    assert torch.equal(policy.rebuilt(neighbourhood=5).tissue.edges().wiring, wiring)


def test_update_masks_match_rate_and_are_uncorrelated():
    torch.manual_seed(0)
    drifting = torch.linspace(0, 1, 4000)[:, None] * torch.ones(3)
    masks = torch.cat(AsyncUpdateMask(6, 0.3)(hash_observation(drifting), 3), 1)[..., 0].float()
    assert masks.mean(0).tolist() == pytest.approx([0.3] * 18, abs=0.03)
    assert (torch.corrcoef(masks.T) - torch.eye(18)).abs().max() < 0.08


@pytest.mark.parametrize(
    "options",
    [{"sensors": "scattered", "message_size": 4}, {"long_range": "learned", "fusion": "sum"}, {"update_rate": 0.5}],
)
def test_options_use_numba_kernels(options, monkeypatch):
    backends = []
    monkeypatch.setattr(
        "nca_policies.kernels.dispatch.select_backend",
        lambda *args: backends.append(select_backend(*args)) or backends[-1],
    )
    damaged = {OBSERVATION_KEY: torch.randn(2, 8), DAMAGE_KEY: torch.rand(2, 3)}
    to_damageable_policy(make_lander_policy(**options)).evaluate_actions(damaged, torch.tensor([0, 1]))
    assert len(backends) >= 7
    assert set(backends) == {Backend.NUMBA}


def test_custom_cell_must_be_passed_to_load(tmp_path):
    policy, observation = make_lander_policy(cell=Leaky), np.ones(8, np.float32)
    save(policy, tmp_path / "custom.safetensors")
    with pytest.raises(ValueError, match=r"custom cell \(Leaky\)"):
        load(tmp_path / "custom.safetensors")
    loaded = load(tmp_path / "custom.safetensors", rule=Leaky)
    assert torch.equal(loaded.cell_logits(observation), policy.cell_logits(observation))
    assert make_lander_policy(cell=torch.nn.GRUCell).rebuilt(region_size=3).predict(observation)[0] in range(4)


def test_rebuilt_rejects_settings_that_need_other_weights():
    for change in ({"channels": 5}, {"sensors": "scattered"}):
        with pytest.raises(ValueError, match="other weights"):
            make_lander_policy().rebuilt(**change)


@pytest.mark.parametrize("options", [{"long_range": "random"}, {"update_rate": 0.7}])
def test_damaged_recurrent_policy_matches_oracle(options):
    policy = to_damageable_policy(make_lander_policy(RecurrentBraiNCAPolicy, layout="interleaved", **options))
    observations, actions = torch.randn(3, 8), torch.tensor([2, 3, 1])
    damage = torch.tensor([[0, 0, 0], [0.3, 0.8, 0.25], [0, 0, 0]])
    votes = compute_votes_per_cell(policy, observations, torch.eye(4)[actions], damage=damage)
    log_prob = replay_log_probs(policy, {OBSERVATION_KEY: observations, DAMAGE_KEY: damage}, actions)
    assert_same_outputs_and_gradients(policy, log_prob, votes, actions)


def test_damage_equals_lesion_and_empties_region():
    policy, observations = make_lander_policy(), np.random.default_rng(0).normal(size=(50, 8)).astype(np.float32)
    damaged = {OBSERVATION_KEY: torch.tensor(observations), DAMAGE_KEY: torch.tensor([[0.1, 0.1, 0.25]] * 50)}
    probabilities = to_damageable_policy(policy).get_distribution(damaged).distribution.probs
    lesioned = policy.rebuilt(lesion=[0, 1, 4, 5]).get_distribution(damaged[OBSERVATION_KEY]).distribution.probs
    torch.testing.assert_close(probabilities, lesioned)
    assert not probabilities[:, 0].any()


@pytest.mark.parametrize("sixteenths", range(17))
def test_alive_mask_removes_fraction_of_nearest_cells(sixteenths):
    center = np.random.default_rng(sixteenths).random(2).tolist()
    coordinates = Tissue(make_layout("grid", 4, 2)).coordinates
    alive = compute_alive_mask(torch.tensor([[*center, sixteenths / 16]]), coordinates)[0].numpy()
    distances = np.hypot(*(coordinates.numpy() + 0.5 - 4 * np.array(center)).T)
    assert (~alive).sum() == sixteenths
    assert distances[~alive].max(initial=0) <= distances[alive].min(initial=9) + 1e-3


def test_mid_flight_damage_alternates_and_preserves_episode():
    def run_episode(env):
        return [env.reset(seed=3)[0], *(env.step(np.zeros(1, np.float32))[0] for _ in range(9))]

    damaged = MidFlightDamage(gym.make("Pendulum-v1"), 0.5, healthy=(2, 2), wounded=(3, 3))
    steps = run_episode(damaged)
    assert [step[DAMAGE_KEY][2] for step in steps] == [0, 0, 0.5, 0.5, 0.5] * 2
    assert (steps[2][DAMAGE_KEY] == steps[4][DAMAGE_KEY]).all()
    assert (steps[2][DAMAGE_KEY] != steps[7][DAMAGE_KEY]).any()
    np.testing.assert_equal(run_episode(damaged), steps)
    np.testing.assert_equal([step[OBSERVATION_KEY] for step in steps], run_episode(gym.make("Pendulum-v1")))
    for bad in ({"share": 2}, {"healthy": 5}, {"wounded": (9, 3)}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            MidFlightDamage(gym.make("Pendulum-v1"), **bad)


def test_damaged_mlp_equals_mlp_with_zeroed_columns():
    mlp = ActorCriticPolicy(VECTOR, spaces.Discrete(2), lambda _: 0, net_arch=[16, 16], ortho_init=False)
    observations = torch.randn(4, 3)
    damaged = to_damageable_policy(mlp).get_distribution(
        {OBSERVATION_KEY: observations, DAMAGE_KEY: torch.tensor([[0.9, 0.1, 0.25]] * 4)}
    )
    probabilities = damaged.distribution.probs
    with torch.no_grad():
        for layer in (mlp.mlp_extractor.policy_net[2], mlp.action_net):
            layer.weight[:, [8, 9, 12, 13]] = 0
    torch.testing.assert_close(probabilities, mlp.get_distribution(observations).distribution.probs)


@pytest.mark.parametrize(
    ("algorithm", "policy"), [(PPO, BraiNCAPolicy), (RecurrentPPO, RecurrentBraiNCAPolicy), (PPO, DamageableMlpPolicy)]
)
def test_damage_and_update_masks_replay_and_saved_agent_needs_no_wrapper(algorithm, policy, tmp_path):
    env = make_vec_env(
        lambda: MidFlightDamage(RandomEnv(VECTOR, spaces.Discrete(3)), healthy=(1, 2), wounded=(1, 3)), 2
    )
    tissue = {} if policy is DamageableMlpPolicy else {"region_size": 2, "update_rate": 0.5, "long_range": "learned"}
    model = algorithm(policy, env, n_steps=16, batch_size=16, n_epochs=1, policy_kwargs=tissue, seed=0, device="cpu")
    model.learn(32).train = lambda: None
    for batch in model.learn(32).rollout_buffer.get(16):
        recurrent_args = (batch.lstm_states, batch.episode_starts) if algorithm is RecurrentPPO else ()
        is_valid = batch.mask > 0 if recurrent_args else ...
        log_prob = model.policy.evaluate_actions(batch.observations, batch.actions.flatten(), *recurrent_args)[1]
        torch.testing.assert_close(log_prob[is_valid], batch.old_log_prob[is_valid], rtol=0, atol=1e-5)

    save(model, tmp_path / "agent.safetensors")
    observations = np.random.default_rng(0).uniform(-1, 1, (40, 3)).astype(np.float32)
    healthy = {OBSERVATION_KEY: observations, DAMAGE_KEY: np.zeros((40, 3), np.float32)}
    actions = load(tmp_path / "agent.safetensors").predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(actions, model.predict(healthy, deterministic=True)[0])


def test_loaded_policy_predicts_without_importing_dynamo():
    script = "import sys, nca_policies; nca_policies.load('brainca-lander').predict([0.0] * 8); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert "torch._dynamo" not in modules


@torch.no_grad()
def test_options_give_same_log_probs_on_simulated_device():
    options = {"layout": "interleaved", "sensors": "scattered", "long_range": "learned", "update_rate": 0.5}
    policy = to_damageable_policy(lesions.edges(make_lander_policy(message_size=3, **options), 0.2, make_rng()))
    damaged, actions = {OBSERVATION_KEY: torch.randn(3, 8), DAMAGE_KEY: torch.rand(3, 3) / 2}, torch.tensor([0, 1, 2])
    expected = policy.evaluate_actions(damaged, actions)[1]
    with simulated_device() as device:
        moved = {key: part.to(device) for key, part in damaged.items()}
        actual = policy.to(device).evaluate_actions(moved, actions.to(device))[1].cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
