import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from nca_policies import BraiNCADQNPolicy, BraiNCASACPolicy, GrowingRule, load, save
from nca_policies.serialization.agent_file import list_pretrained
from nca_training import evaluate, export
from tests.policies.test_custom_code_in_files import perturb_weights
from tests.policies.test_saving_stock_policies import CHANNELS_FIRST, CHANNELS_LAST, SMALL_CNN, SpacesEnv, sample_batch


class OnnxAgent:
    """An ONNX model behind SB3's `predict`."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.shapes = {model_input.name: model_input.shape for model_input in self.session.get_inputs()}

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        inputs = dict(observation) if isinstance(observation, dict) else {"observation": observation}
        if "state" not in self.shapes:
            return self.session.run(None, inputs)[0], None
        if state is None:
            state = np.zeros((len(observation), self.shapes["state"][1]), np.float32)
        return self.session.run(None, inputs | {"state": state, "episode_start": np.asarray(episode_start, bool)})


def assert_actions_match(agent, exported, envs, steps=6):
    """Compare actions and states over new episodes. Halfway through, `episode_start` is set for the first."""
    observations = np.stack([env.reset(seed=100 + i)[0] for i, env in enumerate(envs)])
    starts = np.ones(len(envs), bool)
    state = exported_state = None
    for step in range(steps):
        actions, state = agent.predict(observations, state, starts, deterministic=True)
        exported_actions, exported_state = exported.predict(observations, exported_state, starts)
        np.testing.assert_allclose(exported_actions, actions, atol=1e-4, strict=True)
        if state is not None:
            np.testing.assert_allclose(exported_state, state[0][0], atol=1e-3)
        observations = np.stack([env.step(action)[0] for env, action in zip(envs, actions, strict=True)])
        starts = (np.arange(len(envs)) == 0) & (step == steps // 2)


def list_distinct_architectures():
    """Return one pretrained agent per architecture. `python -m benchmarks.timings.exports` exports all of them."""
    names_by_architecture = {}
    for name in list_pretrained():
        agent = load(name)
        names_by_architecture.setdefault(
            (type(agent), *agent.state_dict(), getattr(agent, "dimensions", 2), getattr(agent, "perception", "")), name
        )
    return list(names_by_architecture.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", list_distinct_architectures())
def test_export_pretrained_agent_matches_predict(name, tmp_path):
    agent = load(name)
    path = export(name, tmp_path / "agent.onnx")
    exported = OnnxAgent(path)
    for batch in (1, 4):
        assert_actions_match(agent, exported, [agent.record.make_env() for _ in range(batch)])
    assert b".py" not in path.read_bytes()
    if name == "brainca-lander":
        kwargs = {"env": "LunarLander-v3", "episodes": 3, "progress": False}
        returns = [evaluate(source, **kwargs).result["mean_return"] for source in (agent, exported)]
        assert returns[0] > 200
        assert returns[1] == pytest.approx(returns[0], abs=5)


def test_export_rule_supports_any_grid_size_and_torus(tmp_path, monkeypatch):
    # Any earlier use of torch.compile in this process has switched these checks off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    rule = GrowingRule(5, hidden=8, max_update=0.5)
    rule.torus = True
    torch.nn.init.normal_(rule.out.weight)
    exported = OnnxAgent(export(rule, tmp_path / "new" / "rule.onnx"))
    grids = np.random.default_rng(0).normal(size=(2, 5, 11, 4)).astype(np.float32)
    assert exported.predict(grids)[0] == pytest.approx(rule.predict(grids)[0], abs=1e-5)
    assert torch.distributions.Distribution._validate_args


@pytest.mark.slow
def test_export_includes_normalization_and_action_squashing(tmp_path):
    normalized_env = VecNormalize(make_vec_env("Pendulum-v1"))
    normalized_env.obs_rms.mean += 3
    model = PPO("MlpPolicy", normalized_env, seed=0)
    torch.nn.init.normal_(model.policy.action_net.weight, std=2)
    observations = np.random.default_rng(0).normal(3, 1, (50, 3)).astype(np.float32)
    expected = model.predict(normalized_env.normalize_obs(observations), deterministic=True)[0]
    assert 0 < (np.abs(expected) == 2).mean() < 1
    assert OnnxAgent(export(model, tmp_path / "ppo.onnx")).predict(observations)[0] == pytest.approx(expected, abs=1e-4)

    model = SAC(BraiNCASACPolicy, "Pendulum-v1", buffer_size=1, policy_kwargs={"region_size": 2, "inner_steps": 1})
    assert_actions_match(model, OnnxAgent(export(model, tmp_path / "sac.onnx")), [gym.make("Pendulum-v1")])


@pytest.mark.slow
def test_export_tissue_has_one_input_per_dict_key(tmp_path):
    dict_space = gym.spaces.Dict({name: gym.spaces.Box(-9, 9, (2,)) for name in ("cart", "pole")})
    env = gym.wrappers.TransformObservation(
        gym.make("CartPole-v1"), lambda x: {"cart": x[:2], "pole": x[2:]}, dict_space
    )
    options = {"sensors": "scattered", "long_range": "learned", "update_rate": 0.5, "message_size": 4, "inner_steps": 2}
    model = DQN(BraiNCADQNPolicy, env, buffer_size=1, seed=0, policy_kwargs={"region_size": 2} | options)
    observations = dict(
        zip(dict_space, np.random.default_rng(0).normal(0, 3, (2, 200, 2)).astype(np.float32), strict=True)
    )
    expected = model.predict(observations, deterministic=True)[0]
    assert 0 < expected.mean() < 1
    assert np.array_equal(OnnxAgent(export(model, tmp_path / "dqn.onnx")).predict(observations)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "kwargs"), [(PPO, {"n_steps": 8}), (SAC, {"learning_starts": 4})])
def test_export_after_gsde_training_matches_predict(algorithm, kwargs, tmp_path):
    model = algorithm("MlpPolicy", "Pendulum-v1", use_sde=True, batch_size=8, seed=0, **kwargs).learn(8)
    assert_actions_match(model, OnnxAgent(export(model, tmp_path / "agent.onnx")), [gym.make("Pendulum-v1")])


@pytest.mark.slow
def test_export_lstm_matches_predict_across_episode_starts(tmp_path):
    policy_kwargs = {"lstm_hidden_size": 5, "n_lstm_layers": 2, "net_arch": []}
    model = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs=policy_kwargs, seed=0)
    perturb_weights(model.policy)
    exported = OnnxAgent(export(model, tmp_path / "agent.onnx"))
    rng = np.random.default_rng(0)
    for batch_size in (1, 4):
        state = exported_state = None
        for step in range(5):
            observations = rng.normal(size=(batch_size, 3)).astype(np.float32)
            episode_starts = (np.arange(batch_size) == 0) & (step == 3)
            expected, state = model.predict(observations, state, episode_starts, deterministic=True)
            actions, exported_state = exported.predict(observations, exported_state, episode_starts)
            np.testing.assert_allclose(actions, expected, atol=1e-5)
            np.testing.assert_allclose(exported_state, np.hstack([*state[0], *state[1]]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "source"),
    [
        (CHANNELS_LAST, "model"),
        (CHANNELS_FIRST, "model"),
        (gym.spaces.Dict(image=CHANNELS_LAST, vector=gym.spaces.Box(-1, 1, (3,))), "model"),
        (CHANNELS_LAST, "file without env"),
        (CHANNELS_FIRST, "file with env"),
    ],
)
def test_export_takes_images_in_env_layout(space, source, tmp_path):
    env = SpacesEnv(space, gym.spaces.Box(-99, 99, (2,)))
    if isinstance(space, gym.spaces.Dict):
        model = PPO("MultiInputPolicy", env, n_steps=64, seed=0)
    else:
        model = PPO("CnnPolicy", env, n_steps=64, policy_kwargs=SMALL_CNN, seed=0)
    agent = model
    if source != "model":
        save(model, agent := tmp_path / "agent.safetensors")
    exported = OnnxAgent(export(agent, tmp_path / "agent.onnx", env=env if source == "file with env" else None))
    observations = sample_batch(space)
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(exported.predict(observations)[0], expected, rtol=1e-3, atol=1e-6)


def test_export_warns_of_bare_policy(tmp_path):
    with pytest.warns(UserWarning, match="VecNormalize"):
        export(PPO("MlpPolicy", "CartPole-v1").policy, tmp_path / "agent.onnx")


def test_export_failure_keeps_existing_file(tmp_path):
    class Branching(GrowingRule):
        def update(self, states, patches):
            return super().update(states, patches) * (1 if states.sum() > 0 else 2)

    path = tmp_path / "agent.onnx"
    path.write_text("old")
    for agent, kwargs, message in [
        ("do-nothing", {"env": "CartPole-v1"}, "a rule or an SB3 policy.*got do-nothing"),
        ("mlp-lander", {"title": "mine"}, "for a page"),
        (Branching(), {}, "data-dependent"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(agent, path, **kwargs)
    assert path.read_text() == "old"
