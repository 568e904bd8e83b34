"""Custom rules and policies either load exactly or raise."""

from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from nca_envs import BatchVecEnv, CellVecEnv
from nca_policies import BraiNCAPolicy, GridPolicy, GrowingRule, Rule, load, save
from nca_policies.rules.custom import make_rule
from nca_policies.rules.perception import sobel

GRIDS = np.random.default_rng(0).normal(size=(3, 4, 5, 5)).astype(np.float32)
CARTPOLE_OBSERVATIONS = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
TINY = {"target_size": 3, "grid_size": 5, "channels": 4}


class Scaled(Rule):
    def __init__(self, channels=4, gains=(1.0,), activation=nn.ReLU, source=None):
        super().__init__(channels)
        self.gains = gains
        self.policy = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), activation())

    def forward(self, grid):
        return self.policy(grid) * sum(self.gains + (0.0,))  # noqa: RUF005, since a list must fail here


class Narrow(GrowingRule):
    def __init__(self, **kwargs):
        super().__init__(4, **kwargs)


class Convolution(nn.Conv2d):
    def __init__(self, channels, gain=1.0):
        super().__init__(channels, channels, 3, padding=1)
        self.gain = gain

    def forward(self, grid):
        return super().forward(grid) * self.gain


class CustomBraiNCAPolicy(BraiNCAPolicy):
    pass


class Shifted(ActorCriticPolicy):
    def __init__(self, *args, shift=0.0, squash=torch.tanh, **kwargs):
        super().__init__(*args, net_arch=[8], **kwargs)
        self.shift = shift
        self.squash = squash

    def get_distribution(self, obs):
        return super().get_distribution(self.squash(obs) + self.shift)


def perceive_doubled(states, patches):
    return 2 * sobel(states, patches)


def perturb_weights(module):
    generator = torch.Generator().manual_seed(0)
    for weights in module.parameters():
        weights.data += 0.3 * torch.randn(weights.shape, generator=generator)
    return module


def assert_same_actions(agent, other, observations=GRIDS):
    actions = agent.predict(observations, deterministic=True)[0]
    assert len(np.unique(actions)) > 1
    np.testing.assert_array_equal(actions, other.predict(observations, deterministic=True)[0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent.safetensors"


@pytest.mark.parametrize(
    ("make_agent", "source"),
    [
        (lambda: Scaled(4, (0.2, 0.3)), Scaled),
        (lambda: Narrow(hidden=5), Narrow),
        (lambda: make_rule(Convolution, {"channels": 4, "gain": 0.1}, 1), Convolution),
        (lambda: make_rule(partial(Convolution, 4, 0.1), {"channels": 4}, 1), Convolution),
        (lambda: Scaled(gains=(0.5,), activation=nn.GELU), partial(Scaled, activation=nn.GELU)),
        (lambda: Scaled(4, (0.5,), nn.GELU), partial(Scaled, 4, (0.5,), nn.GELU)),
        (lambda: Scaled(activation=nn.GELU), Scaled(activation=nn.GELU)),
        (
            lambda: GrowingRule(4, hidden=5, perception=perceive_doubled),
            partial(GrowingRule, perception=perceive_doubled),
        ),
        (lambda: make_rule(Convolution(4, 0.1), {"channels": 4}, 1), Convolution(4, 0.1)),
        (lambda: make_rule(Convolution(4, 0.1), {"channels": 4}, 1), partial(Convolution, gain=0.1)),
    ],
)
def test_custom_rule_round_trips_twice(make_agent, source, path):
    rule = perturb_weights(make_agent())
    save(rule, path)
    with pytest.raises(ValueError, match="custom"):
        load(path)
    save(load(path, rule=source), path)
    assert_same_actions(load(path, rule=source), rule)


@pytest.mark.parametrize(
    ("make_agent", "source", "message"),
    [
        (lambda: Scaled(activation=nn.GELU), Scaled, r"activation \(GELU\).*partial\(Scaled, activation=...\)"),
        (lambda: Scaled(activation=nn.GELU), Scaled(), "custom activation"),
        (lambda: GrowingRule(4, perception=perceive_doubled), GrowingRule(4), r"perception \(perceive_doubled\)"),
        (lambda: make_rule(Convolution(4, 0.1), {"channels": 4}, 1), Convolution, "lacks its gain"),
        (lambda: Scaled(gains=(2,)), Scaled(), r"the file's gains=\(2,\)"),
        (Scaled, Scaled(gains=(2,)), r"the file's gains=\(1.0,\)"),
        (lambda: Narrow(perception="patch"), Narrow(), "perception, which the instance lacks"),
        (lambda: Scaled(gains=(2,)), partial(Scaled, gains=(3,)), r"the file's gains=\(2,\)"),
        (lambda: Scaled(source="/home/me/start.pt"), Scaled, r"source \(a path\)"),
        (Scaled, Convolution, "class Scaled, got Convolution"),
        (lambda: GrowingRule(4), Narrow, "class GrowingRule, got Narrow"),
        (lambda: PPO(CustomBraiNCAPolicy, "CartPole-v1"), BraiNCAPolicy, "class CustomBraiNCAPolicy"),
        (lambda: PPO(Shifted, "CartPole-v1", policy_kwargs={"squash": torch.sin}), Shifted, r"squash \(sin\)"),
    ],
)
def test_load_with_mismatched_class_or_arguments_raises(make_agent, source, message, path):
    save(make_agent(), path)
    assert b"/home" not in path.read_bytes()
    with pytest.raises(ValueError, match=message):
        load(path, rule=source)


def test_load_does_not_modify_rule_instance(path):
    save(perturb_weights(Scaled()), path)
    source = Scaled()
    before = source.policy[0].weight.clone()
    assert not torch.equal(load(path, rule=source).policy[0].weight, before)
    assert torch.equal(source.policy[0].weight, before)


@pytest.mark.parametrize(
    ("cls", "kwargs", "source"),
    [
        (CustomBraiNCAPolicy, {"region_size": 2, "inner_steps": 2}, CustomBraiNCAPolicy),
        (Shifted, {"shift": 0.3, "activation_fn": nn.ELU, "optimizer_class": torch.optim.SGD}, Shifted),
        (Shifted, {"squash": torch.sin}, partial(Shifted, squash=torch.sin)),
    ],
)
def test_policy_subclass_round_trips(cls, kwargs, source, path):
    model = PPO(cls, "CartPole-v1", policy_kwargs=kwargs, seed=0)
    perturb_weights(model.policy)
    save(model, path)
    with pytest.raises(ValueError, match=f"custom policy '{cls.__name__}'"):
        load(path)
    save(load(path, rule=source), path)
    loaded = load(path, rule=source)
    assert type(loaded) is cls
    distributions = [
        policy.get_distribution(torch.from_numpy(CARTPOLE_OBSERVATIONS)) for policy in (loaded, model.policy)
    ]
    assert torch.equal(*(distribution.distribution.logits for distribution in distributions))


def test_save_rejects_subclass_with_constructor_without_its_model(path):
    model = PPO(Shifted, "CartPole-v1", policy_kwargs={"shift": 1})
    with pytest.raises(ValueError, match="only its model has"):
        save(model.policy, path, env=model.get_env())


@pytest.mark.parametrize(("parent", "view"), [(GridPolicy, BatchVecEnv), (ActorCriticPolicy, CellVecEnv)])
def test_save_converts_subclass_only_if_actions_match(parent, view, path):
    class Same(parent):
        pass

    class Halved(parent):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, deterministic) / 2

    same, halved = (PPO(cls, view("NCA/Grow-v0", **TINY), n_steps=64, seed=0) for cls in (Same, Halved))
    perturb_weights(same.policy)
    perturb_weights(halved.policy)
    save(same, path)
    assert isinstance(load(path), Rule)
    with pytest.raises(ValueError, match="Halved acts differently"):
        save(halved, path)


def test_save_unwraps_compiled_modules(path):
    compiled = partial(torch.compile, backend="eager")
    rule = perturb_weights(GrowingRule(4))
    save(compiled(rule), path)
    assert_same_actions(load(path), rule)

    wrapped = make_rule(compiled(Convolution(4)), {"channels": 4}, 1)
    save(wrapped, path)
    assert_same_actions(load(path, rule=compiled(Convolution(4))), wrapped)

    model = PPO("MlpPolicy", "CartPole-v1", seed=0)
    save(model, path)
    expected = load(path)
    model.policy.mlp_extractor = compiled(model.policy.mlp_extractor)
    model.policy = compiled(model.policy)
    for saved in (model, model.policy):
        save(saved, path, env=model.get_env())
        assert_same_actions(load(path), expected, CARTPOLE_OBSERVATIONS)
