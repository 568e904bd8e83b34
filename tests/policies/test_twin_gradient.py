"""TwinGradient: credit assignment, persistence, callbacks and logging."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.callbacks import BaseCallback, ProgressBarCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from nca_envs import CellVecEnv, TwinVecEnv
from nca_envs.grid.physics import Physics
from nca_envs.grid.task import Setup, Task
from nca_policies import CellRule, TwinGradient, load, save
from nca_training import evaluate

ID = "NCA/Regenerate-v0"
SMALL = {"target_size": 6, "grid_size": 8, "groups": 2}
ROUND_TIMESTEPS = 4 * 8 * 4


class ZeroMiddlePhysics(Physics):
    def step(self, grids, updates, fire, inputs):
        stepped = super().step(grids, updates, fire, inputs)
        stepped[:, 0, :, 1] = 0
        return stepped


class Relay(Task):
    """The left cell receives a sign that the right cell must output, via the middle cell's hidden channel."""

    shape = (2, 1, 3)
    input_channels = 2
    physics = ZeroMiddlePhysics(fire_rate=1, max_update=1)
    episode_steps = 5

    def draw(self, rng):
        sign = rng.choice([-0.5, 0.5])
        inputs = np.array([[[sign, 0, 0]], [[-1, 0, 1]]], np.float32)
        return Setup(np.zeros(self.shape, np.float32), np.array([[[0, 0, sign]]], np.float32), inputs)


@pytest.mark.parametrize(("horizon", "min_return", "max_return"), [(5, 0.9, 1), (1, -np.inf, 0.1)])
def test_signaling_requires_credit_for_later_neighbor_rewards(horizon, min_return, max_return):
    view = TwinVecEnv(Relay(), 8, twins=3, horizon=horizon, groups=1)
    model = TwinGradient("MlpPolicy", view, 1e-2, policy_kwargs={"net_arch": {"pi": [16], "vf": []}}, seed=0)
    torch.nn.init.zeros_(model.policy.action_net.weight)
    # The visible output reads the patch from the start, but no cell writes its hidden channel.
    torch.nn.init.normal_(model.policy.action_net.weight[:1], std=0.1)
    model.learn(8 * 3 * horizon * 300)
    assert min_return < np.mean([episode["r"] for episode in model.ep_info_buffer]) <= max_return


def test_model_saves_as_rule_and_zip_continues_training(tmp_path):
    model = TwinGradient("MlpPolicy", TwinVecEnv(ID, **SMALL), seed=0).learn(3 * ROUND_TIMESTEPS)
    assert model.num_timesteps == 3 * ROUND_TIMESTEPS == 3 * model.n_steps * model.n_envs
    save(model, tmp_path / "agent.safetensors")
    rule = load(tmp_path / "agent.safetensors")
    assert type(rule) is CellRule
    assert rule.channels == 16
    assert rule.record.trained_on == ["disc"]
    grid = np.random.default_rng(0).random((16, 3, 3), np.float32)
    action = model.predict(grid[:8].transpose(1, 2, 0), deterministic=True)[0]
    assert rule.predict(grid)[0][:, 1, 1] == pytest.approx([*action, *[0] * 8], abs=1e-5)
    assert evaluate(model, episodes=1, families=["disc"], probes=False, progress=False).rows

    model.save(tmp_path / "model.zip")
    loaded = TwinGradient.load(tmp_path / "model.zip", TwinVecEnv(ID, **SMALL))
    assert torch.equal(loaded.policy.action_net.weight, model.policy.action_net.weight)
    loaded.learn(ROUND_TIMESTEPS, reset_num_timesteps=False)
    loaded.set_env(TwinVecEnv(ID, 1, **SMALL))
    assert loaded.learn(1, reset_num_timesteps=False).num_timesteps == 4 * ROUND_TIMESTEPS + ROUND_TIMESTEPS // 4
    assert not torch.equal(loaded.policy.action_net.weight, model.policy.action_net.weight)


@pytest.mark.parametrize("widths", [[8], [8, 8]])
def test_seed_determines_weights(widths):
    def train_weights(seed):
        kwargs = {"net_arch": {"pi": widths, "vf": []}}
        model = TwinGradient("MlpPolicy", TwinVecEnv(ID, **SMALL), policy_kwargs=kwargs, seed=seed)
        return model.learn(3 * ROUND_TIMESTEPS).policy.action_net.weight[:4]

    assert torch.equal(train_weights(0), train_weights(0))
    assert not torch.equal(train_weights(0), train_weights(1))


def test_learn_continues_after_callback_stops_round():
    class StopCallback(BaseCallback):
        def _on_step(self):
            return self.n_calls < 2

    model = TwinGradient("MlpPolicy", TwinVecEnv(ID, **SMALL), seed=0).learn(ROUND_TIMESTEPS, StopCallback())
    assert not model.policy.action_net.weight[:4].any()
    assert model.learn(3 * ROUND_TIMESTEPS, reset_num_timesteps=False).policy.action_net.weight[:4].any()


def test_unsupported_env_is_rejected():
    for env in (CellVecEnv(ID), ID):
        with pytest.raises(ValueError, match="TwinVecEnv"):
            TwinGradient("MlpPolicy", env)
    with pytest.raises(ValueError, match="3 twins or more"):
        TwinGradient("MlpPolicy", TwinVecEnv(ID, twins=2, **SMALL))


class DenseExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 10)
        self.layer = torch.nn.Linear(observation_space.shape[-1], 10)

    def forward(self, patches):
        return self.layer(patches).mean((1, 2))


class CubeRelay(Relay):
    """One corner cell of a cube starts with a hidden channel beyond 1."""

    shape = (2, 3, 3, 3)
    input_channels = 0
    physics = Physics(fire_rate=1, max_update=1)

    def draw(self, rng):
        start = np.zeros(self.shape, np.float32)
        start[1, 0, 0, 0] = 5
        return Setup(start, np.ones((1, 3, 3, 3), np.float32))


def make_relay_model(**kwargs):
    """Return a model with 6 twin grids, 18 slots, and episodes of at most 5 steps."""
    return TwinGradient("MlpPolicy", TwinVecEnv(Relay(), 2, twins=3, horizon=2, groups=1), seed=0, **kwargs)


@pytest.mark.parametrize("is_shared", [True, False])
def test_features_extractor_is_trained_as_predict_applies_it(is_shared):
    model = make_relay_model(
        policy_kwargs={"features_extractor_class": DenseExtractor, "share_features_extractor": is_shared}
    )
    weight = model.policy.pi_features_extractor.layer.weight
    initial_weight = weight.clone()
    model.weight_decay = 0
    model.learn(36)
    assert not torch.equal(weight, initial_weight)
    patches = torch.rand(4, *model.observation_space.shape)
    expected = model.policy.get_distribution(patches).mode()
    torch.testing.assert_close(model._compute_mean_actions(patches.flatten(1)), expected)


def test_progress_bar_counts_timesteps():
    progress_bar = ProgressBarCallback()
    model = make_relay_model().learn(60, progress_bar)
    assert progress_bar.pbar.n == model.num_timesteps == 60


def test_episode_callback_stops_after_max_episodes_per_env():
    callback = StopTrainingOnMaxEpisodes(1)
    model = make_relay_model().learn(600, callback)
    assert callback.n_episodes == len(model.ep_info_buffer)
    assert model.n_envs <= callback.n_episodes <= model.n_envs + 1


def test_save_inside_callback_records_no_wrapper(tmp_path):
    class SaveCallback(BaseCallback):
        def _on_step(self):
            save(self.model, tmp_path / "agent.safetensors")
            self.model.save(tmp_path / "model.zip")
            return False

    view = TwinVecEnv(ID, **SMALL)
    model = TwinGradient("MlpPolicy", view).learn(1, SaveCallback())
    record = load(tmp_path / "agent.safetensors").record
    assert record.env_id == ID
    assert not record.wrappers
    assert model.get_env() is view
    assert TwinGradient.load(tmp_path / "model.zip").get_env() is None


def test_log_has_algorithm_name_and_loss(tmp_path):
    model = make_relay_model(tensorboard_log=str(tmp_path)).learn(24)
    assert [path.name for path in tmp_path.iterdir()] == ["TwinGradient_1"]
    assert 0 < abs(model.logger.name_to_value["train/loss"]) < np.inf


def test_overflow_penalty_in_3d_applies_to_center_cell():
    view = TwinVecEnv(CubeRelay(), 1, twins=3, horizon=1, groups=1)
    view.credits = lambda: np.zeros((1, view.num_envs), np.float32)
    model = TwinGradient("MlpPolicy", view, overflow_penalty=1, policy_kwargs={"net_arch": []}, seed=0)
    with torch.no_grad():
        model.policy.action_net.weight.zero_()
    model.learn(1)
    # Only the corner cell is penalized, and its own hidden channel is the only nonzero entry of its patch.
    gradient = model.policy.action_net.weight.grad[1].view(3, 3, 3, 2)
    assert gradient.nonzero().tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("clip_ratio", [None, 2])
def test_clip_ratio_bounds_outlier_by_root_mean_square(clip_ratio):
    view = TwinVecEnv(CubeRelay(), 1, twins=3, horizon=1, groups=1)
    credits = np.ones((3, 27), np.float32)
    credits[1, 0] = 100  # Only the visible twin has an outlier.
    view.credits = lambda: credits.reshape(1, -1)
    model = TwinGradient("MlpPolicy", view, visible_noise=0.5, hidden_noise=0.25, clip_ratio=clip_ratio)
    model.overflow_penalty = 0
    gradients = []

    def record_gradient(module, inputs, means):
        if means.requires_grad:
            means.register_hook(gradients.append)

    model.policy.activation_fn = torch.nn.Identity  # Disables the fused kernel, which calls no hooks.
    model.policy.action_net.register_forward_hook(record_gradient)
    model.learn(1)
    expected = np.abs(credits[1:].T / [0.5, 0.25])
    if clip_ratio:
        expected[0, 0] = clip_ratio * np.sqrt((200**2 + 26 * 2**2) / 27)
    assert gradients[0].abs().numpy() == pytest.approx(expected, rel=1e-5)


def test_noise_follows_changed_attribute():
    model = make_relay_model().learn(1)
    model.hidden_noise = 0.25
    assert model.learn(1)._round_steps[0].noise.abs().max() == 0.25


def test_load_rule_reproduces_its_updates():
    rule = load("regenerate-env-reward")
    model = TwinGradient("MlpPolicy", TwinVecEnv(ID, **SMALL))
    model.load_rule(rule)
    grid = np.random.default_rng(0).random((16, 3, 3), np.float32)
    action = model.predict(grid[:8].transpose(1, 2, 0), deterministic=True)[0]
    assert action == pytest.approx(rule.predict(grid)[0][:8, 1, 1], abs=1e-5)


@pytest.mark.parametrize(
    "rule",
    [
        CellRule(active_channels=8, widths=[128], activation="Tanh"),
        CellRule(active_channels=8, widths=[64], activation="ReLU"),
        "regenerate-env-reward",
    ],
)
def test_load_rule_rejects_other_architecture(rule):
    with pytest.raises(ValueError, match="`rule` must"):
        TwinGradient("MlpPolicy", TwinVecEnv(ID, **SMALL)).load_rule(rule)
