"""The versioned defaults of `BraiNCAPolicy`: its critic, optimizer and input scaling."""

import io
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, PPO

from nca_policies import BraiNCAPolicy, load, save
from nca_policies.soap import Soap

OBSERVATIONS = torch.tensor([[0.1, -0.5, 0.0, 0.8], [-1, 0.3, -0.1, -20.0]])


def make_model(algorithm=PPO, *, algorithm_kwargs=None, **policy_kwargs):
    kwargs = {"seed": 0, "device": "cpu", "policy_kwargs": {"region_size": 1} | policy_kwargs}
    return algorithm(BraiNCAPolicy, "CartPole-v1", **kwargs, **algorithm_kwargs or {})


def compute_outputs(policy):
    values, log_prob, _ = policy.evaluate_actions(OBSERVATIONS, torch.tensor([0, 1]))
    return {"values": values.flatten().tolist(), "log_prob": log_prob.tolist()}


def save_with_implicit_defaults(model, path):
    """Write the zip of a `defaults="tissue"` model as it was written when those were the implicit defaults."""
    del model.policy_kwargs["defaults"]
    buffer = io.BytesIO()
    model.save(buffer)
    with zipfile.ZipFile(buffer) as source, zipfile.ZipFile(path, "w") as destination:
        for name in source.namelist():
            data = source.read(name)
            if name == "policy.optimizer.pth":
                state = torch.load(io.BytesIO(data))
                for group in state["param_groups"]:
                    group.pop("lr_factor", None)
                torch.save(state, output := io.BytesIO())
                data = output.getvalue()
            destination.writestr(name, data)


def test_critic_matches_numpy_reference():
    critic = make_model().policy.critic
    for parameter in critic.parameters():
        torch.nn.init.normal_(parameter)
    w1, b1, w2, b2, w3, b3 = (parameter.detach().double().numpy() for parameter in critic.parameters())
    features = OBSERVATIONS.double().numpy()
    hidden = np.maximum(np.hstack([features, np.abs(features)]) @ w1.T + b1, 0) @ w2.T + b2
    x = np.maximum(hidden / np.sqrt(np.square(hidden).mean(1, keepdims=True)), 0) @ w3.T + b3
    np.testing.assert_allclose(critic(OBSERVATIONS).detach(), 10 * x + 2 * x * np.abs(x), rtol=1e-4)


def test_critic_without_hidden_layers_returns_one_value_per_observation():
    assert make_model(net_arch=[]).policy.predict_values(OBSERVATIONS).shape == (2, 1)


@pytest.mark.parametrize(("defaults", "factor"), [("tissue-v2", 2), ("tissue", 1)])
def test_first_step_of_critic_bias_is_lr_times_factor(defaults, factor):
    policy = make_model(defaults=defaults).policy
    policy.predict_values(OBSERVATIONS).sum().backward()
    policy.optimizer.step()
    assert policy.critic[-1].bias.item() == pytest.approx(-3e-4 * factor, rel=1e-3)


@pytest.mark.parametrize(
    ("kwargs", "expected"),
    [
        ({}, Soap),
        ({"defaults": "tissue"}, torch.optim.RMSprop),
        ({"defaults": "sb3"}, torch.optim.RMSprop),
        ({"optimizer_class": torch.optim.RMSprop}, torch.optim.RMSprop),
        ({"algorithm_kwargs": {"rms_prop_eps": 1e-6}}, torch.optim.RMSprop),
    ],
)
def test_a2c_optimizer_is_replaced_only_at_its_defaults(kwargs, expected):
    assert type(make_model(A2C, **kwargs).policy.optimizer) is expected


@pytest.mark.parametrize(("algorithm", "optimizer"), [(PPO, Soap), (A2C, torch.optim.RMSprop)])
def test_zip_with_implicit_tissue_defaults_trains_as_before(algorithm, optimizer, tmp_path):
    algorithm_kwargs = {"n_steps": 8} | ({"batch_size": 8, "n_epochs": 1} if algorithm is PPO else {})
    model = make_model(algorithm, algorithm_kwargs=algorithm_kwargs, defaults="tissue").learn(8)
    save_with_implicit_defaults(model, tmp_path / "model.zip")
    loaded = algorithm.load(tmp_path / "model.zip", gym.make("CartPole-v1"), device="cpu")
    assert type(loaded.policy.optimizer) is optimizer
    for policy in (model.policy, loaded.policy):
        policy.optimizer.zero_grad()
        sum(output.sum() for output in policy.evaluate_actions(OBSERVATIONS, torch.tensor([0, 1]))).backward()
        policy.optimizer.step()
    assert compute_outputs(loaded.policy) == compute_outputs(model.policy)


@pytest.mark.parametrize("algorithm", [PPO, A2C])
@pytest.mark.parametrize(
    "kwargs", [{}, {"input_scaling": "linear"}, {"defaults": "sb3", "input_scaling": "sqrt"}], ids=str
)
def test_saved_files_keep_input_scaling(algorithm, kwargs, tmp_path):
    model = make_model(algorithm, **kwargs)
    model.save(tmp_path / "model.zip")
    save(model, tmp_path / "agent.safetensors")
    expected = compute_outputs(model.policy)
    assert compute_outputs(algorithm.load(tmp_path / "model.zip", device="cpu").policy) == expected
    assert compute_outputs(load(tmp_path / "agent.safetensors")) == expected


def test_set_parameters_from_zip_adopts_its_input_scaling(tmp_path):
    source = make_model(input_scaling="linear")
    source.save(tmp_path / "model.zip")
    model = make_model(input_scaling="sqrt")
    model.set_parameters(str(tmp_path / "model.zip"), device="cpu")
    assert compute_outputs(model.policy) == compute_outputs(source.policy)


@pytest.mark.parametrize(("before", "after"), [("sb3", "tissue-v2"), ("tissue-v2", "sb3")])
def test_rebuilt_with_other_defaults_keeps_actions(before, after):
    policy = make_model(defaults=before).policy
    assert compute_outputs(policy.rebuilt(defaults=after))["log_prob"] == compute_outputs(policy)["log_prob"]


@pytest.mark.parametrize(("before", "after"), [("linear", "sqrt"), ("sqrt", "linear")])
def test_rebuilt_with_other_input_scaling_raises(before, after):
    with pytest.raises(ValueError, match="sqrt_offset"):
        make_model(input_scaling=before).policy.rebuilt(input_scaling=after)


def test_unknown_input_scaling_raises():
    with pytest.raises(ValueError, match=r"input_scaling.*log"):
        make_model(input_scaling="log")
