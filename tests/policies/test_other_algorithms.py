"""The tissue under SAC, TD3, DQN and MaskablePPO, and on Dict observations."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from nca_policies import BraiNCAPolicy, RecurrentBraiNCAPolicy, lesions, load, save
from nca_policies.brainca.contrib import BraiNCACrossQPolicy, BraiNCATQCPolicy
from nca_policies.brainca.off_policy import BraiNCADQNPolicy, BraiNCASACPolicy, BraiNCATD3Policy
from nca_policies.brainca.wounds import MidFlightDamage
from nca_training import evaluate
from tests.oracles.brainca import compute_votes_per_cell
from tests.policies.toys import CueEnv, RandomEnv, make_lander_policy

OFF_POLICY = [(SAC, BraiNCASACPolicy), (TD3, BraiNCATD3Policy), (DQN, BraiNCADQNPolicy)]
DICT_SPACE = spaces.Dict(
    [("z", spaces.Box(-1, 1, (2,))), ("mode", spaces.Discrete(3, start=4)), ("on", spaces.MultiBinary(2))]
)


class ContinuousCueEnv(CueEnv):
    """`CueEnv` with a Box action, whose reward is the product of the action and the sign."""

    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        return np.float32([0]), float(action[0] * (2 * self.cue - 1)), True, False, {}


class MaskedEnv(RandomEnv):
    """Allows one action at a time, and asserts that it is taken."""

    def action_masks(self):
        return np.arange(3) == self.allowed

    def reset(self, **kwargs):
        self.allowed = 0
        return super().reset(**kwargs)

    def step(self, action):
        assert action == self.allowed
        self.allowed = self.np_random.integers(3)
        return super().step(action)


def make_small_model(algorithm, policy, env, tissue=None, **kwargs):
    defaults = {"learning_starts": 16, "buffer_size": 1000} if policy in dict(OFF_POLICY).values() else {"n_steps": 16}
    tissue = {"region_size": 2} | (tissue or {})
    return algorithm(policy, env, policy_kwargs=tissue, batch_size=16, seed=0, device="cpu", **defaults | kwargs)


def test_off_policy_actors_match_oracle_votes():
    observations, box = torch.randn(2, 8), spaces.Box(-1, 1, (2,))
    dqn = make_lander_policy(BraiNCADQNPolicy, sensors="scattered")
    torch.testing.assert_close(dqn.q_net(observations), compute_votes_per_cell(dqn, observations), rtol=0, atol=2e-4)

    td3 = make_lander_policy(BraiNCATD3Policy, box)
    votes = compute_votes_per_cell(td3, observations)
    torch.testing.assert_close(td3.actor(observations), torch.tanh(votes[:, [0, 2]] - votes[:, [1, 3]]))

    sac = make_lander_policy(BraiNCASACPolicy, box)
    votes = compute_votes_per_cell(sac, observations)
    mean, log_std = votes[:, [0, 2]] - votes[:, [1, 3]], (votes[:, [0, 2]] + votes[:, [1, 3]]) / 2
    torch.testing.assert_close(sac.actor(observations, deterministic=True), mean.tanh())
    actions, log_prob = sac.actor.action_log_prob(observations)
    density = torch.distributions.Normal(mean, log_std.exp()).log_prob(actions.atanh()) - (1 - actions**2).log()
    torch.testing.assert_close(log_prob, density.sum(1), rtol=0, atol=1e-2)


def test_dqn_never_selects_empty_region():
    policy = make_lander_policy(BraiNCADQNPolicy, lesion=[0, 1, 4, 5])
    with torch.no_grad():
        policy.controller.act.second.bias -= 50
    assert 0 not in policy.predict(np.random.default_rng(0).normal(size=(50, 8)), deterministic=True)[0]


@pytest.mark.parametrize(("algorithm", "policy"), OFF_POLICY)
def test_off_policy_tissue_learns_cue(algorithm, policy):
    env = CueEnv(0) if algorithm is DQN else ContinuousCueEnv(0)
    options = {"ent_coef": 0.01} if algorithm is SAC else {}
    model = make_small_model(algorithm, policy, env, learning_rate=3e-3, train_freq=1, **options).learn(100)
    actions = model.predict(np.float32([[-1], [1]]), deterministic=True)[0].ravel()
    assert actions.tolist() == pytest.approx([0 if algorithm is DQN else -1, 1], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "policy"), [(TQC, BraiNCATQCPolicy), (CrossQ, BraiNCACrossQPolicy)])
def test_sac_variant_learns_cue(algorithm, policy):
    kwargs = {"learning_starts": 16, "buffer_size": 1000, "batch_size": 16, "ent_coef": 0.01, "device": "cpu"}
    model = algorithm(policy, ContinuousCueEnv(0), 3e-3, policy_kwargs={"region_size": 2}, seed=0, **kwargs).learn(150)
    actions = model.predict(np.float32([[-1], [1]]), deterministic=True)[0].ravel()
    assert actions.tolist() == pytest.approx([-1, 1], abs=0.2)


@pytest.mark.parametrize(("algorithm", "policy"), OFF_POLICY)
def test_off_policy_tissue_round_trips_through_every_format(algorithm, policy, tmp_path):
    env_id = "CartPole-v1" if algorithm is DQN else "Pendulum-v1"
    env = VecNormalize(make_vec_env(env_id, env_kwargs={"max_episode_steps": 9}))
    tissue = {"sensors": "scattered", "long_range": "random", "update_rate": 0.8}
    model = make_small_model(algorithm, policy, env, tissue).learn(24)
    raw = np.random.default_rng(0).uniform(-1, 1, (4, *env.observation_space.shape)).astype(np.float32)
    model.seed = 1
    model.save(tmp_path / "model.zip")
    model.policy.save(tmp_path / "policy.pt")
    for reloaded in (
        algorithm.load(tmp_path / "model.zip", device="cpu").policy,
        policy.load(tmp_path / "policy.pt", "cpu"),
        model.policy.to_model(algorithm, env_id, buffer_size=10, device="cpu").policy,
        lesions.edges(model.policy, 0, np.random.default_rng(0)),
    ):
        assert torch.equal(reloaded.cell_logits(raw), model.policy.cell_logits(raw))

    save(model, tmp_path / "agent.safetensors")
    loaded = load(tmp_path / "agent.safetensors")
    torch.testing.assert_close(loaded.cell_logits(raw), model.policy.cell_logits(env.normalize_obs(raw)))
    assert evaluate(tmp_path / "agent.safetensors", episodes=2, progress=False).result["env"] == env_id


@pytest.mark.parametrize(
    ("algorithm", "policy", "critic_kwargs"),
    [(TQC, BraiNCATQCPolicy, {"n_quantiles": 7}), (CrossQ, BraiNCACrossQPolicy, {"batch_norm_momentum": 0.5})],
)
def test_sac_variant_round_trips_through_agent_file(algorithm, policy, critic_kwargs, tmp_path):
    critic_kwargs = critic_kwargs | {"n_critics": 3}
    policy_kwargs = {"region_size": 2, "sensors": "scattered", "long_range": "random"} | critic_kwargs
    options = {"learning_starts": 4, "buffer_size": 50, "batch_size": 4, "device": "cpu"}
    model = algorithm(policy, "Pendulum-v1", policy_kwargs=policy_kwargs, seed=0, **options).learn(8)
    save(model, tmp_path / "agent.safetensors")
    loaded = load(tmp_path / "agent.safetensors")
    assert type(loaded) is policy
    assert loaded.record.env_id == "Pendulum-v1"
    assert critic_kwargs.items() <= loaded.critic_kwargs.items()
    torch.testing.assert_close(loaded.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
    observations = np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(loaded.predict(observations, deterministic=True)[0], expected)


@pytest.mark.parametrize(
    ("algorithm", "policy"), [*OFF_POLICY, (PPO, BraiNCAPolicy), (RecurrentPPO, RecurrentBraiNCAPolicy)]
)
def test_dict_observations_train_save_and_evaluate_under_damage(algorithm, policy, tmp_path):
    env = RandomEnv(DICT_SPACE, spaces.Discrete(3) if algorithm is DQN else spaces.Box(-1, 1, (1,)))
    model = make_small_model(algorithm, policy, MidFlightDamage(env, healthy=(1, 2)), {"sensors": "scattered"}).learn(
        20
    )
    save(model, tmp_path / "agent.safetensors")
    agent = load(tmp_path / "agent.safetensors")
    observation = {"z": np.float32([0.5, -0.5]), "mode": np.array(6), "on": np.int8([1, 0])}
    assert agent.percept(agent.obs_to_tensor(observation)[0]).features.tolist() == [[0.5, -0.5, 0, 0, 1, 1, 0]]
    assert torch.equal(agent.cell_logits(observation), model.policy.cell_logits(observation))
    for eval_env in (env, MidFlightDamage(env)):
        assert len(evaluate(agent, env=eval_env, episodes=3, progress=False).rows) == 3


def test_action_masks_apply_in_training_and_evaluation(tmp_path):
    env = MaskedEnv(spaces.Box(-1, 1, (3,)), spaces.Discrete(3))
    model = make_small_model(MaskablePPO, BraiNCAPolicy, env, n_epochs=1).learn(32)
    assert not model.rollout_buffer.log_probs.any()
    model.save(tmp_path / "model.zip")
    save(MaskablePPO.load(tmp_path / "model.zip", device="cpu"), tmp_path / "agent.safetensors")
    assert evaluate(tmp_path / "agent.safetensors", env=env, episodes=8, progress=False).result["mean_length"] > 2


def test_action_mask_renormalizes_each_dimension():
    policy, observations = make_lander_policy(actions=spaces.MultiDiscrete([3, 2])), torch.randn(1, 8)
    unmasked = policy.get_distribution(observations).distribution[0].probs[0]
    first, second = policy.get_distribution(observations, np.array([[1, 0, 1, 0, 1]], bool)).distribution
    torch.testing.assert_close(first.probs[0], unmasked * torch.tensor([1, 0, 1]) / (1 - unmasked[1]))
    assert second.probs.tolist() == [[0, 1]]


@pytest.mark.parametrize("policy", ["CnnPolicy", "MultiInputPolicy", BraiNCAPolicy])
def test_sb3_image_extractors_round_trip(policy, tmp_path):
    image = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    env = RandomEnv(image if policy == "CnnPolicy" else spaces.Dict({"image": image}), spaces.Box(-1, 1, (1,)))
    sizes = {"features_dim" if policy == "CnnPolicy" else "cnn_output_dim": 5}
    kwargs = {"features_extractor_kwargs": sizes, "share_features_extractor": False}
    model = PPO(policy, env, n_steps=64, policy_kwargs=kwargs, device="cpu")
    save(model, tmp_path / "agent.safetensors")
    agent, observation = load(tmp_path / "agent.safetensors"), env.reset(seed=0)[0]
    assert agent.predict(observation, deterministic=True)[0] == model.predict(observation, deterministic=True)[0] != 0
    assert len(evaluate(agent, env=env, episodes=2, progress=False).rows) == 2
