"""BraiNCA policies with graphs against the same policies without: on a GPU if there is one, and otherwise simulated."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from nca_policies import BraiNCADQNPolicy, BraiNCAPolicy, BraiNCASACPolicy, RecurrentBraiNCAPolicy, load, save
from nca_policies.brainca import graphs
from nca_policies.brainca.wounds import DAMAGE_KEY, OBSERVATION_KEY

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")

BOX = spaces.Box(-1, 1, (3,))
DAMAGE_SPACE = spaces.Dict({OBSERVATION_KEY: BOX, DAMAGE_KEY: BOX})
THREE_OPTIONS = spaces.Discrete(3)
CALL_COUNT = 5


def run_eagerly():
    return mock.patch.object(graphs, "_prepare_graphs", return_value=None)


def make_policy(device, observation_space=BOX, action_space=THREE_OPTIONS, **settings):
    torch.manual_seed(0)
    return BraiNCAPolicy(observation_space, action_space, **{"region_size": 2} | settings).to(device)


def sample_observations(policy):
    if isinstance(policy.observation_space, spaces.Dict):
        return {key: torch.rand(4, 3, device=policy.device) for key in policy.observation_space}
    return torch.rand(4, 3, device=policy.device)


def count_graphs(module):
    module_graphs = graphs._graphs_by_module.get(module)
    return (module_graphs.forward.graph_count, module_graphs.backward.graph_count) if module_graphs else (0, 0)


def collect_results(policy, action_masks=None):
    """Act and compute gradients repeatedly. All forward passes precede the backward passes."""
    torch.manual_seed(1)
    results, losses = [], []
    for _ in range(CALL_COUNT):
        observations = sample_observations(policy)
        with torch.no_grad():
            results.append(policy(observations, action_masks=action_masks))
        values, log_prob, entropy = policy.evaluate_actions(observations, results[-1][0], action_masks)
        losses.append(values.square().sum() + log_prob.sin().sum() + entropy.sum())
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    return results, losses, [torch.autograd.grad(loss, trainable, allow_unused=True) for loss in losses]


def assert_matches_eager(policy, action_masks=None):
    actual = collect_results(policy, action_masks)
    with run_eagerly():
        expected = collect_results(policy, action_masks)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"action_space": spaces.Box(-1, 1, (2,)), "defaults": "sb3", "inner_steps": 1},
        {"action_space": spaces.MultiDiscrete([2, 2]), "long_range": "learned", "lesion": [1], "update_rate": 0.5},
        {"observation_space": DAMAGE_SPACE, "roles": True},
    ],
    ids=["default", "continuous with unused parameters", "learned wiring", "damage"],
)
def test_replays_match_eager_calls(graph_device, kwargs):
    policy = make_policy(graph_device, **kwargs)
    assert_matches_eager(policy)
    assert count_graphs(policy) == (2, 1)
    assert count_graphs(policy.controller) == (0, 0)


def test_replays_apply_action_masks(graph_device):
    policy = make_policy(graph_device)
    assert_matches_eager(policy, np.eye(4, 3, dtype=bool) | [False, False, True])
    assert count_graphs(policy) == (2, 1)


def sever_edges(policy):
    policy.tissue.sever(torch.ones_like(policy.tissue.speakers(), dtype=torch.bool))


def replace_weights(policy):
    policy.controller.act.second.weight.data = 30 * policy.controller.act.second.weight.data


def change_inner_steps(policy):
    policy.controller.inner_steps += 1


def freeze_critic(policy):
    policy.critic.requires_grad_(False)


def add_hook(policy):
    policy.critic.register_forward_hook(lambda module, inputs, output: output + 1)


@pytest.mark.parametrize("change", [sever_edges, replace_weights, change_inner_steps, freeze_critic, add_hook])
def test_change_after_capture_takes_effect(graph_device, change):
    policy = make_policy(graph_device)
    collect_results(policy)
    change(policy)
    assert_matches_eager(policy)


class DropoutExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 5)
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.Dropout())

    def forward(self, observations):
        return self.layers(observations)


def test_policy_with_random_module_replays_only_controller(graph_device):
    policy = make_policy(graph_device, features_extractor_class=DropoutExtractor)
    assert_matches_eager(policy)
    assert count_graphs(policy) == (0, 0)
    assert count_graphs(policy.controller) == (1, 1)


def test_recurrent_gradient_through_time_matches_eager(graph_device):
    torch.manual_seed(0)
    policy = RecurrentBraiNCAPolicy(BOX, THREE_OPTIONS, region_size=2).to(graph_device)
    observations, actions = torch.rand(12, 3, device=graph_device), torch.arange(12, device=graph_device) % 3
    episode_starts = (torch.arange(12, device=graph_device) == 3).float()
    state = (torch.rand(1, 2, policy.lstm_actor.hidden_size, device=graph_device),) * 2

    def compute_gradients():
        results = policy.evaluate_actions(observations, actions, RNNStates(state, state), episode_starts)
        return results, torch.autograd.grad(sum(result.sin().sum() for result in results), list(policy.parameters()))

    actual = compute_gradients()
    assert count_graphs(policy.controller) == (1, 1)
    with run_eagerly():
        torch.testing.assert_close(actual, compute_gradients(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "policy_class", "env_id"),
    [(SAC, BraiNCASACPolicy, "Pendulum-v1"), (DQN, BraiNCADQNPolicy, "CartPole-v1")],
)
def test_off_policy_algorithm_learns_same_weights(graph_device, algorithm, policy_class, env_id):
    def make_model():
        policy_kwargs = {"region_size": 2, "optimizer_class": torch.optim.SGD}
        options = {"learning_starts": 2, "train_freq": 1, "batch_size": 4, "buffer_size": 16, "learning_rate": 0.01}
        return algorithm(policy_class, env_id, **options, policy_kwargs=policy_kwargs, seed=0, device=graph_device)

    actual = make_model().learn(8).policy
    assert count_graphs(actual.controller) == (2, 1)
    with run_eagerly():
        torch.testing.assert_close(actual.state_dict(), make_model().learn(8).policy.state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"features_extractor_class": DropoutExtractor}], ids=["policy", "controller"])
def test_second_derivative_matches_eager(graph_device, settings):
    policy = make_policy(graph_device, **settings).eval()
    collect_results(policy)
    observations, weight = sample_observations(policy), policy.controller.observe.weight

    def compute_second_derivative():
        log_prob = policy.evaluate_actions(observations, torch.zeros(4, device=graph_device))[1]
        (gradient,) = torch.autograd.grad(log_prob.square().sum(), weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), weight)

    actual = compute_second_derivative()
    with run_eagerly():
        torch.testing.assert_close(actual, compute_second_derivative(), rtol=1e-3, atol=1e-6)


def test_nan_observation_raises_as_without_graphs(graph_device):
    policy = make_policy(graph_device)
    collect_results(policy)
    with torch.no_grad(), pytest.raises(ValueError, match="invalid values"):
        policy(torch.full((4, 3), torch.nan, device=graph_device))


@pytest.mark.parametrize("make_copy", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
def test_copy_uses_its_own_weights(graph_device, make_copy):
    policy = make_policy(graph_device)
    observations = sample_observations(policy)
    with torch.no_grad():
        values = [policy(observations)[1] for _ in range(CALL_COUNT)]
        copied = make_copy(policy)
        policy.critic[-1].weight.zero_()
        torch.testing.assert_close([copied(observations)[1] for _ in range(CALL_COUNT)], values)


def test_graphs_do_not_keep_policy_alive(graph_device):
    policy = make_policy(graph_device)
    collect_results(policy)
    reference = weakref.ref(policy)
    del policy
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_ppo_learns_same_weights_and_saves_them(graph_device, tmp_path):
    def learn():
        options = {"n_steps": 16, "batch_size": 8, "n_epochs": 3, "policy_kwargs": {"region_size": 2}}
        return PPO(BraiNCAPolicy, "CartPole-v1", **options, seed=0, device=graph_device).learn(16)

    model = learn()
    assert count_graphs(model.policy) == (2, 1)
    with run_eagerly():
        expected = learn().policy.cpu().state_dict()
    model.save(tmp_path / "model.zip")
    save(model, tmp_path / "agent.safetensors")
    for policy in PPO.load(tmp_path / "model.zip", device="cpu").policy, load(tmp_path / "agent.safetensors"):
        torch.testing.assert_close(policy.state_dict(), expected, rtol=0, atol=1e-4)
