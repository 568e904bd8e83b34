"""The policies under stock Stable-Baselines3 and sb3-contrib."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import nca_envs  # noqa: F401
from nca_policies import BraiNCAPolicy, RecurrentBraiNCAPolicy, load, save
from nca_policies.soap import Soap
from tests.policies.toys import CueEnv, Learned, RandomEnv

RELEASED = Path(__file__).parents[1] / "fixtures" / "brainca-v1"
PAIRS = [(PPO, BraiNCAPolicy), (RecurrentPPO, RecurrentBraiNCAPolicy)]
VECTOR = spaces.Box(-1, 1, (3,))
SPACES = [
    (VECTOR, spaces.Discrete(3, start=5)),
    (spaces.Discrete(4, start=-2), spaces.MultiDiscrete([2, 3], start=[1, -1])),
    (spaces.Box(-1, 1, (2, 2)), spaces.Box(-1, 1, (2, 1))),
]


def make_small_model(algorithm, policy, env, **kwargs):
    tissue = {"region_size": 2} | kwargs.pop("tissue", {})
    return algorithm(policy, env, policy_kwargs=tissue, seed=0, device="cpu", **kwargs)


def has_finite_weights(model):
    return all(parameter.isfinite().all() for parameter in model.policy.parameters())


@pytest.mark.parametrize(("algorithm", "policy"), PAIRS)
@pytest.mark.parametrize("pair", SPACES)
def test_replayed_log_probs_and_values_match_rollout(algorithm, policy, pair):
    env = make_vec_env(lambda: RandomEnv(*pair), 3)
    model = make_small_model(algorithm, policy, env, n_steps=20, batch_size=20, n_epochs=1, tissue={"long_range": True})
    model.learn(60)
    model.train = lambda: None
    model.learn(60, reset_num_timesteps=False)
    for batch in model.rollout_buffer.get(20):
        recurrent_args = (batch.lstm_states, batch.episode_starts) if algorithm is RecurrentPPO else ()
        is_valid = batch.mask > 0 if recurrent_args else ...
        values, log_prob, _ = model.policy.evaluate_actions(batch.observations, batch.actions, *recurrent_args)
        torch.testing.assert_close(log_prob[is_valid], batch.old_log_prob[is_valid], rtol=0, atol=1e-5)
        torch.testing.assert_close(values.flatten()[is_valid], batch.old_values[is_valid], rtol=0, atol=1e-5)
    assert np.isfinite(evaluate_policy(model, env, 3)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "policy", "delay", "learns"),
    [(PPO, BraiNCAPolicy, 0, True), (A2C, BraiNCAPolicy, 0, True), (*PAIRS[1], 2, True), (*PAIRS[0], 2, False)],
)
def test_cue_is_learned_and_delay_requires_recurrent_policy(algorithm, policy, delay, learns):
    env = make_vec_env(lambda: CueEnv(delay), 16)
    options = {"n_steps": 2} if algorithm is A2C else {"n_steps": 12, "batch_size": 96, "n_epochs": 4}
    model = make_small_model(algorithm, policy, env, learning_rate=3e-3, **options).learn(4000 if delay else 1500)
    success = evaluate_policy(model, env, 200)[0]
    assert success == 1 if learns else success < 0.65


@pytest.mark.slow
@pytest.mark.parametrize(("tissue", "fits"), [({}, True), ({"defaults": "sb3"}, False)])
def test_default_critic_fits_large_returns_in_four_updates(tissue, fits):
    policy = make_small_model(PPO, BraiNCAPolicy, "CartPole-v1", tissue=tissue).policy
    for _ in range(4 * 320):
        observations = torch.rand(64, 4) - 0.5
        error = policy.predict_values(observations) - (100 + 400 * observations[:, :1])
        policy.optimizer.zero_grad()
        error.square().mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
        policy.optimizer.step()
    assert (error.abs().mean() < 40) == fits


def test_default_policy_builds_and_seed_reproduces_training():
    assert PPO(BraiNCAPolicy, "LunarLander-v3").policy.tissue.cells == 256
    first, second = (
        make_small_model(PPO, BraiNCAPolicy, "LunarLander-v3", n_steps=64).learn(64).policy for _ in range(2)
    )
    assert all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


@pytest.mark.parametrize(("algorithm", "policy"), PAIRS)
def test_sb3_files_keep_wiring(algorithm, policy, tmp_path):
    model = make_small_model(algorithm, policy, "LunarLander-v3", tissue={"long_range": "scale-free", "sensors": 0.5})
    model.seed = 1
    model.save(tmp_path / "model.zip")
    model.policy.save(tmp_path / "policy.pt")
    observation = np.ones(8, np.float32)
    for loaded in (
        algorithm.load(tmp_path / "model.zip", device="cpu").policy,
        policy.load(tmp_path / "policy.pt", "cpu"),
    ):
        assert torch.equal(loaded.cell_logits(observation), model.policy.cell_logits(observation))


def test_padding_with_narrow_gaussian_stays_finite():
    env = RandomEnv(VECTOR, spaces.Box(-1, 1, (30,)))
    tissue = {"region_size": 1, "log_std_init": -8}
    model = make_small_model(*PAIRS[1], env, n_steps=32, batch_size=32, n_epochs=1, tissue=tissue)
    torch.nn.init.zeros_(model.policy.controller.act.second.weight)
    assert has_finite_weights(model.learn(32))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minibatch_of_one_stays_finite():
    assert has_finite_weights(
        make_small_model(*PAIRS[1], RandomEnv(*SPACES[0]), n_steps=17, batch_size=16, n_epochs=2).learn(17)
    )


def compute_outputs(policy):
    """Return values and log-probabilities for two CartPole observations."""
    observations = torch.tensor([[0.1, -0.5, 0.05, 0.8], [-1, 0.3, -0.1, -0.2]])
    values, log_prob, _ = policy.evaluate_actions(observations, torch.tensor([0, 1]))
    return {"values": values.flatten().tolist(), "log_prob": log_prob.tolist()}


def assert_as_released(policy, name):
    for key, expected in json.loads((RELEASED / "expected.json").read_text())[name].items():
        assert compute_outputs(policy)[key] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "name", "optimizer"),
    [(PPO, "bare.zip", torch.optim.Adam), (A2C, "own-extractor.zip", torch.optim.RMSprop)],
)
def test_zip_from_0_1_keeps_outputs_and_trains(algorithm, name, optimizer, tmp_path):
    model = algorithm.load(RELEASED / name, gym.make("CartPole-v1"), device="cpu")
    assert_as_released(model.policy, name)
    assert type(model.policy.optimizer) is optimizer
    assert model.policy.optimizer.state[model.policy.critic[0].weight]["step"] > 0
    before = compute_outputs(model.policy)
    model.learn(32).save(tmp_path / "again.zip")
    assert (
        compute_outputs(algorithm.load(tmp_path / "again.zip", device="cpu").policy)
        == compute_outputs(model.policy)
        != before
    )


def test_agent_file_from_0_1_keeps_outputs(tmp_path):
    agent = load(RELEASED / "agent.safetensors")
    save(agent, tmp_path / "again.safetensors")
    for policy in (
        agent,
        agent.rebuilt(),
        load(tmp_path / "again.safetensors"),
        agent.to_model(PPO, "CartPole-v1").policy,
    ):
        assert_as_released(policy.cpu(), "agent.safetensors")


@pytest.mark.parametrize("defaults", ["tissue-v2", "tissue", "sb3"])
def test_saved_files_keep_values(defaults, tmp_path):
    model = make_small_model(PPO, BraiNCAPolicy, "CartPole-v1", n_steps=64, tissue={"defaults": defaults}).learn(64)
    model.save(tmp_path / "model.zip")
    save(model, tmp_path / "agent.safetensors")
    loaded = PPO.load(tmp_path / "model.zip", gym.make("CartPole-v1"), device="cpu")
    assert (
        compute_outputs(loaded.policy)
        == compute_outputs(load(tmp_path / "agent.safetensors"))
        == compute_outputs(model.policy)
    )
    assert has_finite_weights(loaded.learn(64))


def test_policy_kwargs_override_defaults():
    def build_policy(algorithm=PPO, **kwargs):
        return make_small_model(algorithm, BraiNCAPolicy, "CartPole-v1", tissue=kwargs).policy

    assert type(build_policy().optimizer) is Soap
    assert build_policy(optimizer_class=torch.optim.SGD).optimizer.defaults["momentum"] == 0
    assert build_policy(optimizer_kwargs={"refresh": 3}).optimizer.defaults["refresh"] == 3
    critic = build_policy(net_arch=[7], activation_fn=torch.nn.ELU).critic
    assert (len(critic), critic[1].out_features, type(critic[3])) == (5, 7, torch.nn.ELU)


@pytest.mark.parametrize(("algorithm", "policy"), PAIRS)
def test_critic_trains_unshared_features_extractor(algorithm, policy):
    tissue = {"features_extractor_class": Learned, "share_features_extractor": False}
    model = make_small_model(algorithm, policy, "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1, tissue=tissue)
    before = model.policy.vf_features_extractor.layer.weight.clone()
    trained = model.learn(16).policy
    assert not torch.equal(trained.vf_features_extractor.layer.weight, before)
    assert torch.equal(trained.rebuilt().vf_features_extractor.layer.weight, trained.vf_features_extractor.layer.weight)

    recurrent_args = (
        ((torch.zeros(trained.lstm_hidden_state_shape),) * 2, torch.zeros(1)) if algorithm is RecurrentPPO else ()
    )
    trained.zero_grad()
    trained.predict_values(torch.ones(1, 4), *recurrent_args).backward()
    assert trained.pi_features_extractor.layer.weight.grad is None
    assert trained.vf_features_extractor.layer.weight.grad.any()


@pytest.mark.parametrize(("algorithm", "name"), [(PPO, "brainca-lander"), (RecurrentPPO, "brainca-lander-recurrent")])
def test_pretrained_policy_resizes_trains_and_reloads(algorithm, name, tmp_path):
    observation = np.ones(8, np.float32)
    policy = load(name).rebuilt(region_size=3, lesion=[1])
    logits = policy.cell_logits(observation)
    model = policy.to_model(algorithm, "LunarLander-v3", n_steps=16, batch_size=16, n_epochs=1, device="cpu")
    assert torch.equal(model.policy.cell_logits(observation), logits)
    model.learn(16).save(tmp_path / "model.zip")
    loaded = algorithm.load(tmp_path / "model.zip", device="cpu").policy
    assert loaded.tissue.cells == 36
    assert not loaded.tissue.intact[1]
    assert torch.equal(loaded.cell_logits(observation), model.policy.cell_logits(observation))
    assert not torch.equal(loaded.cell_logits(observation), logits)
    assert torch.equal(policy.cell_logits(observation), logits)


def test_rebuilt_policy_assigned_to_model_reloads_at_new_size(tmp_path):
    model = make_small_model(PPO, BraiNCAPolicy, "CartPole-v1", tissue={"long_range": "scale-free"})
    model.policy = model.policy.rebuilt(layout=np.array([[0, 0, 0], [1, 1, -1]]))
    expected = compute_outputs(model.policy)
    for _ in range(2):
        model.save(tmp_path / "model.zip")
        model = PPO.load(tmp_path / "model.zip", device="cpu")
        assert model.policy.tissue.cells == 5
        assert compute_outputs(model.policy) == expected


def test_set_parameters_copies_weights_to_other_size():
    source = make_small_model(PPO, BraiNCAPolicy, "CartPole-v1")
    larger = PPO(BraiNCAPolicy, "CartPole-v1", policy_kwargs={"region_size": 3}, device="cpu")
    larger.set_parameters(source.get_parameters())
    assert larger.policy.tissue.cells == 18
    assert torch.equal(larger.policy.controller.observe.weight, source.policy.controller.observe.weight)


def test_rebuilt_with_other_defaults_replaces_only_critic():
    old = load(RELEASED / "agent.safetensors")
    new = old.rebuilt(defaults="tissue")
    assert compute_outputs(new)["log_prob"] == compute_outputs(old)["log_prob"]
    assert new.critic[0].out_features == 128
    assert type(new.optimizer) is Soap


def test_to_model_rejects_other_spaces_and_settings():
    policy = load(RELEASED / "agent.safetensors")
    with pytest.raises(ValueError, match="`env` must have the policy's spaces"):
        policy.to_model(PPO, "Acrobot-v1")
    with pytest.raises(ValueError, match="region_size: change it with `rebuilt`"):
        policy.to_model(PPO, "CartPole-v1", policy_kwargs={"region_size": 4})


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "advice"),
    [
        (PPO, BraiNCAPolicy, "NCA/Regenerate-v0", "use GridPolicy"),
        (PPO, BraiNCAPolicy, RandomEnv(VECTOR, spaces.MultiBinary(3)), "got MultiBinary"),
        (PPO, BraiNCAPolicy, RandomEnv(spaces.MultiBinary(3), spaces.Discrete(2)), "got MultiBinary"),
    ],
)
def test_unsupported_space_is_rejected_with_advice(algorithm, policy, env, advice):
    with pytest.raises(ValueError, match=advice):
        algorithm(policy, env).learn(1)
