import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from nca_envs import BlueprintVecEnv
from nca_policies import CellRule, load, save
from nca_policies.sb3.simplex_policy import SimplexBuffer, SimplexPolicy, sample_simplex_noise

CELL_COUNT = 9
TRY_COUNT = 5
SLOT_COUNT = CELL_COUNT * TRY_COUNT


def make_model(tries=None, slots=SLOT_COUNT, **kwargs):
    target = np.random.default_rng(0).uniform(0.3, 0.9, (3, 3, 4))
    env_kwargs = {"target": target, "target_size": 3, "grid_size": 3, "fire_rate": 1}
    env = BlueprintVecEnv("NCA/Regenerate-v0", 1, slots=slots, tries=tries, periods=(), **env_kwargs)
    defaults = {"n_steps": 1, "batch_size": slots, "n_epochs": 1, "gamma": 0, "rollout_buffer_class": SimplexBuffer}
    return PPO(SimplexPolicy, env, seed=0, device="cpu", **defaults | kwargs)


def test_simplex_noise_vectors_are_standard_normal():
    torch.manual_seed(0)
    samples = torch.stack([sample_simplex_noise(1, 3)[0, 0] for _ in range(3000)])
    np.testing.assert_allclose(samples.mean(0), 0, atol=0.07)
    np.testing.assert_allclose(samples.T.cov(), np.eye(3), atol=0.1)
    assert samples.pow(4).mean().item() == pytest.approx(3, abs=0.4)


def test_simplex_noise_of_a_cell_sums_to_zero_and_is_isotropic():
    noise = sample_simplex_noise(2, 4)[:, 1]
    scatter = noise.T @ noise
    np.testing.assert_allclose(noise.sum(0), 0, atol=1e-4)
    np.testing.assert_allclose(scatter / scatter[0, 0], np.eye(4), atol=1e-5)


@pytest.mark.parametrize("patch_count", [CELL_COUNT, SLOT_COUNT])
def test_simplex_policy_evaluates_actions_as_mlp_policy(patch_count):
    model = make_model()
    policy = model.policy
    policy.log_std.data = torch.tensor([-1.0, -2, 0, 0.5])
    patches = torch.from_numpy(model.env.reset())
    actions, values, log_probs = policy(patches)
    expected = ActorCriticPolicy.evaluate_actions(policy, patches, actions)
    torch.testing.assert_close((values, log_probs), expected[:2])
    torch.testing.assert_close(policy.evaluate_actions(patches[:patch_count], actions), expected)


def test_simplex_rewards_give_each_cell_the_gradient_of_its_distance():
    model = make_model(policy_kwargs={"log_std_init": -7})
    model.policy.action_net.bias.data = torch.tensor([0.3, -0.2, 0.1, 0.4])
    patches = torch.from_numpy(model.env.reset())
    with torch.no_grad():
        actions = model.policy(patches)[0].numpy().reshape(TRY_COUNT, CELL_COUNT, 4)
        means = model.policy(patches, deterministic=True)[0].numpy()[:CELL_COUNT]
    rewards = model.env.step(actions.reshape(SLOT_COUNT, 4))[1].reshape(TRY_COUNT, CELL_COUNT, 1)
    estimates = (rewards * (actions - means)).sum(0)
    # The cells start at the blueprint, so each distance is the norm of the update.
    expected = -means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(estimates / np.linalg.norm(estimates, axis=1, keepdims=True), expected, atol=5e-3)


def test_simplex_buffer_gives_the_update_of_the_stock_buffer():
    weights = []
    for buffer_class in (SimplexBuffer, None):
        policy_kwargs = {"optimizer_class": torch.optim.SGD}
        model = make_model(rollout_buffer_class=buffer_class, learning_rate=1, policy_kwargs=policy_kwargs)
        weights.append(model.learn(SLOT_COUNT).policy.state_dict())
    torch.testing.assert_close(*weights)


def test_simplex_model_is_saved_as_cell_rule(tmp_path):
    save(make_model(n_steps=2).learn(1), tmp_path / "rule.safetensors")
    assert type(load(tmp_path / "rule.safetensors")) is CellRule


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"tries": 2, "slots": 18}, "requires 5 slots per cell"),
        ({"tries": 3}, "requires 5 slots per cell"),
        ({"batch_size": 15}, r"`batch_size` must equal the number of slots \(45\), got 15"),
    ],
)
def test_simplex_model_rejects_other_layouts(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_model(**kwargs).learn(1)
