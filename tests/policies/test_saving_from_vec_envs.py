"""What `save` takes from a model's vector env: its record, and VecNormalize's statistics."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from nca_envs import BatchVecEnv, CellVecEnv
from nca_policies import BraiNCAPolicy, GridPolicy, GrowingRule, RecurrentBraiNCAPolicy, lesions, load, save
from nca_policies.serialization.agent_file import as_agent
from tests.policies.test_custom_code_in_files import CustomBraiNCAPolicy, Shifted, perturb_weights

RAW = np.random.default_rng(0).normal(0, 0.3, size=(100, 4)).astype(np.float32)
TINY = {"target_size": 3, "grid_size": 5, "channels": 4}
QUICK = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "seed": 0}
SMALL_TISSUE = {"region_size": 2}


class CustomDQNPolicy(DQNPolicy):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


def make_normalized_model(policy="MlpPolicy", algorithm=PPO, policy_kwargs=None, **normalize_kwargs):
    env = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=2.5, epsilon=1e-3, **normalize_kwargs)
    model = algorithm(policy, env, policy_kwargs=policy_kwargs, **QUICK).learn(1)
    perturb_weights(model.policy)
    return model, env


def predict_actions(agent, observations):
    return agent.predict(observations, deterministic=True)[0].tolist()


def test_save_normalized_policy_balances_raw_cartpole(path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    env.obs_rms.mean[:] = 0, 0, 0.3, 0
    env.obs_rms.var[:] = 1, 1, 0.01, 1
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": []})
    # Push towards the fall, by 10 × the angle and 1 × its rate. The bias undoes the mean.
    model.policy.action_net.weight.data = torch.tensor([[0.0, 0, 0, 0], [0.1, 0.3, 1, 1]])
    model.policy.action_net.bias.data = torch.tensor([0.0, 3])
    save(model, path)
    raw_env = make_vec_env("CartPole-v1", seed=0)
    assert evaluate_policy(load(path), raw_env, 1)[0] == 500
    assert evaluate_policy(as_agent(model)[0], raw_env, 1)[0] == 500
    assert evaluate_policy(model, raw_env, 1)[0] < 20


@pytest.mark.parametrize(
    ("policy", "algorithm", "custom_class"),
    [
        (BraiNCAPolicy, PPO, None),
        (RecurrentBraiNCAPolicy, RecurrentPPO, None),
        (CustomBraiNCAPolicy, PPO, CustomBraiNCAPolicy),
    ],
)
def test_tissue_keeps_statistics_after_rebuild_lesion_and_resave(policy, algorithm, custom_class, path):
    model, env = make_normalized_model(policy, algorithm, SMALL_TISSUE)
    save(model, path)
    save(load(path, rule=custom_class), path, env=env)
    transforms = [
        lambda tissue: tissue,
        lambda tissue: tissue.rebuilt(region_size=3),
        lambda tissue: lesions.disc(tissue, 0.3, np.random.default_rng(0)),
    ]
    for transform in transforms:
        expected = transform(model.policy)
        save(transform(load(path, rule=custom_class)), path.with_name("changed"))
        loaded = load(path.with_name("changed"), rule=custom_class)
        torch.testing.assert_close(loaded.cell_logits(RAW), expected.cell_logits(env.normalize_obs(RAW)))
        assert predict_actions(loaded, RAW) == predict_actions(expected, env.normalize_obs(RAW))


def test_save_mlp_keeps_statistics(path):
    model, env = make_normalized_model()
    expected = predict_actions(model, env.normalize_obs(RAW))
    assert expected != predict_actions(model, RAW)
    model.save(path.with_suffix(".zip"))
    unzipped = PPO.load(path.with_suffix(".zip"))
    for agent, saved_env in [(model, None), (model, "CartPole-v1"), (model.policy, env), (unzipped, env)]:
        save(agent, path, env=saved_env)
        assert predict_actions(load(path), RAW) == expected
    assert load(path).record.make_env().spec.id == "CartPole-v1"
    assert predict_actions(lesions.units(load(path), 0, np.random.default_rng(0)), RAW) == expected
    with pytest.raises(ValueError, match=r"already normali[sz]es"):
        save(load(path), path, env=VecNormalize(make_vec_env("CartPole-v1")))


@pytest.mark.parametrize("env", [None, "CartPole-v1", gym.make("CartPole-v1")])
def test_save_warns_of_bare_policy_without_vector_env(env, path):
    model, _ = make_normalized_model()
    with pytest.warns(UserWarning, match=r"env=model\.get_env\(\)"):
        save(model.policy, path, env=env)
    observations = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    assert predict_actions(load(path), observations) == predict_actions(model.policy, observations)


def test_save_of_model_leaves_its_bare_policy_without_record(path):
    model, _ = make_normalized_model(norm_obs=False)
    save(model, path)
    with pytest.warns(UserWarning, match="VecNormalize"):
        save(model.policy, path)


def test_save_accepts_bare_policy_with_discrete_observations(path):
    policy = perturb_weights(PPO("MlpPolicy", "FrozenLake-v1").policy)
    save(policy, path)
    assert predict_actions(load(path), np.arange(16)) == predict_actions(policy, np.arange(16))


def test_save_zip_without_statistics_raises(path):
    archive = path.with_suffix(".zip")
    make_normalized_model()[0].save(archive)
    unzipped = PPO.load(archive)
    on_raw_env = PPO.load(archive, gym.make("CartPole-v1"))
    on_fresh_statistics = PPO.load(archive, VecNormalize(make_vec_env("CartPole-v1")))
    for agent in (unzipped, on_raw_env, on_fresh_statistics):
        with pytest.raises(ValueError, match=r"VecNormalize\.load"):
            save(agent, path, env="CartPole-v1")
    assert not path.exists()


def test_save_with_reward_normalization_keeps_actions(path):
    model, _ = make_normalized_model(norm_obs=False)
    save(model, path)
    assert predict_actions(load(path), RAW) == predict_actions(model, RAW)
    model.save(path.with_suffix(".zip"))
    save(PPO.load(path.with_suffix(".zip")), path, env=VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False))
    assert predict_actions(load(path), RAW) == predict_actions(model, RAW)


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: PPO("MlpPolicy", VecNormalize(CellVecEnv("NCA/Grow-v0", **TINY)), **QUICK), "norm_obs=False"),
        (lambda: PPO(GridPolicy, VecNormalize(BatchVecEnv("NCA/Grow-v0", **TINY)), **QUICK), "norm_obs=False"),
        (lambda: PPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2)), "got VecFrameStack"),
        (lambda: DQN(CustomDQNPolicy, VecNormalize(make_vec_env("CartPole-v1")), buffer_size=1), "a CustomDQNPolicy"),
        (lambda: make_normalized_model(Shifted)[0], "reads observations before"),
    ],
)
def test_save_inapplicable_statistics_raises(make_model, message, path):
    with pytest.raises(ValueError, match=message):
        save(make_model(), path)


def test_save_rule_accepts_vec_env_without_normalization(path):
    env = BatchVecEnv("NCA/Grow-v0", **TINY)
    save(GrowingRule(4), path, env=env)
    assert load(path).record.make_env().action_space.shape == (4, 5, 5)
    with pytest.raises(ValueError, match="norm_obs=False"):
        save(GrowingRule(4), path, env=VecNormalize(env))


def test_save_with_live_or_closed_subproc_workers(path):
    def make_env():
        import nca_envs  # noqa: F401

        # `pickle` rejects this lambda, and the generator, which mimics a renderer's surfaces.
        env = gym.make("NCA/Regenerate-v0", damage=lambda target, rng: target[3] > 0.5, **TINY)
        env.unwrapped.screen = (row for row in ())
        return env

    env = SubprocVecEnv([make_env])
    model = PPO(GridPolicy, env, **QUICK)
    save(model, path)
    record = load(path).record
    assert record.make_env(damage="disc").action_space.shape == (4, 5, 5)
    assert record.trained_on[0].endswith("<lambda>")
    assert env.reset().shape == (1, 4, 5, 5)
    assert not env.has_attr("_nca_record")
    env.close()
    save(model, path)
    assert load(path).record.env_id is None
    save(model, path, env=record.make_env(damage="disc"))
    assert load(path).record.env_id == "NCA/Regenerate-v0"
