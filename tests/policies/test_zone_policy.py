"""The steward's and the surgeon's policies, and the steward's action distribution."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import NatureCNN

from nca_policies import lesions, load, save
from nca_policies.sb3.zone_mixture import ZoneMixture
from nca_policies.sb3.zone_policy import StewardPolicy, SurgeonPolicy

STEWARD = "NCA/Substrate-v1"
SURGEON = "NCA/Surgeon-v0"
POLICIES = [(StewardPolicy, STEWARD), (SurgeonPolicy, SURGEON)]
PROBABILITIES = torch.tensor([0.25, 0.75])
MEANS = torch.tensor([[-1.0, 0.5], [2.0, -0.5]])
STD = torch.tensor([0.5, 0.2])


def make_policy(cls, env_id, env_kwargs=None, **kwargs):
    """Return a policy whose outputs are far from zero."""
    env = gym.make(env_id, **env_kwargs or {})
    torch.manual_seed(0)
    policy = cls(env.observation_space, env.action_space, lambda _: 0, **kwargs)
    torch.nn.init.normal_(policy.actor.output.weight, std=0.05)
    return policy


def make_mixture(batch_size):
    logits = PROBABILITIES.log().expand(batch_size, -1)
    return ZoneMixture().proba_distribution(logits, MEANS.expand(batch_size, -1, -1), STD)


def sample_observations(policy, count=8):
    policy.observation_space.seed(0)
    return np.stack([policy.observation_space.sample() for _ in range(count)])


def predict_actions(policy, observations):
    return policy.predict(observations, deterministic=True)[0]


def test_mixture_log_prob_matches_scipy():
    actions = torch.tensor([[0.0, 0.0], [2.0, -0.4], [0.4, 0.1]])
    densities = [multivariate_normal(mean.numpy(), STD.numpy() ** 2).pdf(actions.numpy()) for mean in MEANS]
    np.testing.assert_allclose(make_mixture(3).log_prob(actions), np.log(PROBABILITIES.numpy() @ densities), 1e-5)


def test_mixture_samples_have_its_mean_and_variance():
    torch.manual_seed(0)
    samples = make_mixture(20_000).sample()
    mean = PROBABILITIES @ MEANS
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.03)
    np.testing.assert_allclose(samples.var(0), PROBABILITIES @ (MEANS - mean) ** 2 + STD**2, rtol=0.05)


def test_mixture_mode_is_most_probable_component():
    assert make_mixture(1).mode().tolist() == [MEANS[1].tolist()]


@pytest.mark.parametrize(("zones", "blight_rate"), [(4, 0.15), (3, 0)])
def test_steward_shifted_maps_shift_only_the_damage_position(zones, blight_rate):
    policy = make_policy(StewardPolicy, STEWARD, {"zones": zones, "blight_rate": blight_rate})
    observations = sample_observations(policy)
    shifted = observations.copy()
    shifted[:, 7:] = np.roll(observations[:, 7:].reshape(8, -1, zones, zones), (1, 2), (2, 3)).reshape(8, -1)
    difference = predict_actions(policy, shifted) - predict_actions(policy, observations)
    # Positions have a period of 2.
    np.testing.assert_allclose((difference - [0, 0, 2 / zones, 4 / zones, 0] + 1) % 2, 1, atol=1e-5)


def test_steward_ignores_time():
    policy = make_policy(StewardPolicy, STEWARD)
    observations = sample_observations(policy)
    later = observations.copy()
    later[:, 6] = 1
    np.testing.assert_array_equal(predict_actions(policy, later), predict_actions(policy, observations))


def test_surgeon_inner_rings_cover_the_cut_of_their_zone():
    rings = make_policy(SurgeonPolicy, SURGEON).rings.view(44, 44, 16, -1)
    cuts = gym.make(SURGEON).unwrapped.operation.cuts[1:, 0]
    np.testing.assert_array_equal(rings[..., :4].sum(3).permute(2, 0, 1), cuts)


def test_surgeon_reference_is_set_by_first_batch_only():
    policy = make_policy(SurgeonPolicy, SURGEON)
    first, second = torch.from_numpy(sample_observations(policy)).chunk(2)
    policy(first)
    policy(second)
    torch.testing.assert_close(policy.reference, first.float().mean(0) / 255)


@pytest.mark.parametrize(("cls", "env_id"), POLICIES)
def test_forward_and_evaluate_actions_agree(cls, env_id):
    policy = make_policy(cls, env_id)
    observations = torch.from_numpy(sample_observations(policy))
    actions, values, log_probs = policy(observations)
    torch.testing.assert_close(policy.evaluate_actions(observations, actions)[:2], (values, log_probs))
    torch.testing.assert_close(policy.predict_values(observations), values)


@pytest.mark.parametrize(("cls", "env_id"), POLICIES)
def test_trained_policy_survives_zip_and_agent_file(cls, env_id, tmp_path):
    model = PPO(cls, env_id, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(8)
    model.save(tmp_path / "model.zip")
    save(model, tmp_path / "agent.safetensors")
    observations = torch.from_numpy(sample_observations(model.policy))
    actions = model.policy(observations)[0].detach()
    expected = model.policy.evaluate_actions(observations, actions)
    for loaded in (PPO.load(tmp_path / "model.zip").policy, load(tmp_path / "agent.safetensors")):
        torch.testing.assert_close(loaded.evaluate_actions(observations, actions), expected)


def test_units_lesion_removes_the_same_units_from_layer_and_context():
    policy = make_policy(StewardPolicy, STEWARD)
    actor = lesions.units(policy, 0.25, np.random.default_rng(0)).actor
    masks = [(layer.weight == 0).all(0) for layer in (actor.layers[1], actor.contexts[0], actor.output)]
    assert [mask.sum() for mask in masks] == [16] * 3
    assert masks[0].equal(masks[1])
    assert policy.actor.layers[1].weight.all()


@pytest.mark.parametrize(
    ("cls", "env_id", "env_kwargs"),
    [
        (StewardPolicy, STEWARD, {"observation": "image"}),
        (StewardPolicy, SURGEON, {}),
        (SurgeonPolicy, STEWARD, {}),
        *itertools.product([StewardPolicy, SurgeonPolicy], ["CartPole-v1", "NCA/SubstrateAttack-v0"], [{}]),
    ],
)
def test_policy_rejects_other_spaces(cls, env_id, env_kwargs):
    with pytest.raises(ValueError, match="requires the spaces of"):
        make_policy(cls, env_id, env_kwargs)


@pytest.mark.parametrize(
    ("cls", "env_id", "kwargs"),
    [
        (StewardPolicy, STEWARD, {"net_arch": []}),
        (StewardPolicy, STEWARD, {"use_sde": True}),
        (SurgeonPolicy, SURGEON, {"features_extractor_class": NatureCNN}),
    ],
)
def test_policy_rejects_unsupported_kwargs(cls, env_id, kwargs):
    with pytest.raises(ValueError, match=f"`{next(iter(kwargs))}` must"):
        make_policy(cls, env_id, **kwargs)
