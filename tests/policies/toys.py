"""Small envs and policies for tests."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from nca_policies import BraiNCAPolicy


class RandomEnv(gym.Env):
    """Random observations from any space. `step` asserts that the action is in the action space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(10**6)))
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), self.np_random.random(), self.np_random.random() < 0.15, False, {}


class CueEnv(gym.Env):
    """Shows a sign, and rewards the matching action with 1 after `delay` blank steps."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, delay):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps_left = int(self.np_random.integers(2)), self.delay
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.steps_left -= 1
        return np.float32([0]), float(self.steps_left < 0 and action == self.cue), self.steps_left < 0, False, {}


class Learned(BaseFeaturesExtractor):
    """A features extractor with weights. A fixture zip pickles it by module path and name."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.layer = torch.nn.Linear(observation_space.shape[0], 3)

    def forward(self, observations):
        return self.layer(observations)


class Leaky(torch.nn.Module):
    """A custom cell: a leaky integrator."""

    def __init__(self, inputs, channels):
        super().__init__()
        self.drive = torch.nn.Linear(inputs, channels)

    def forward(self, inputs, state):
        return 0.5 * state + torch.tanh(self.drive(inputs))


def make_lander_policy(policy_class=BraiNCAPolicy, actions=None, **kwargs):
    """Return a policy for the lander's spaces, with weights large enough for every term to matter."""
    torch.manual_seed(0)
    policy = policy_class(
        spaces.Box(-9, 9, (8,)), actions or spaces.Discrete(4), lambda _: 1e-3, **{"region_size": 2} | kwargs
    )
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return policy


def replay_log_probs(policy, observations, actions, sequences=1):
    """Return a recurrent policy's log-probabilities along equally long sequences that start from zero state."""
    zeros = (torch.zeros(1, sequences, policy.lstm_actor.hidden_size),) * 2
    return policy.evaluate_actions(observations, actions, RNNStates(zeros, zeros), torch.zeros(len(actions)))[1]
