"""Every pairing of an SB3 or sb3-contrib algorithm with a BraiNCA policy trains, or names one that does."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from nca_policies import (
    BraiNCADQNPolicy,
    BraiNCAPolicy,
    BraiNCASACPolicy,
    BraiNCATD3Policy,
    MidFlightDamage,
    RecurrentBraiNCAPolicy,
)
from nca_policies.brainca.contrib import BraiNCACrossQPolicy, BraiNCATQCPolicy
from tests.policies.toys import CueEnv, RandomEnv

SUPPORTED = {
    **dict.fromkeys([PPO, A2C, MaskablePPO, TRPO, ARS], BraiNCAPolicy),
    RecurrentPPO: RecurrentBraiNCAPolicy,
    SAC: BraiNCASACPolicy,
    TQC: BraiNCATQCPolicy,
    CrossQ: BraiNCACrossQPolicy,
    TD3: BraiNCATD3Policy,
    DDPG: BraiNCATD3Policy,
    DQN: BraiNCADQNPolicy,
}
POLICIES = list(dict.fromkeys(SUPPORTED.values()))
VECTOR = spaces.Box(-1, 1, (2,))


class MaskedToy(RandomEnv):
    def action_masks(self):
        return np.ones(3, bool)


def make_model(algorithm, policy, policy_kwargs=None, env=None):
    if issubclass(algorithm, OffPolicyAlgorithm):
        kwargs = {"learning_starts": 4, "batch_size": 4, "buffer_size": 50}
    elif algorithm is ARS:
        kwargs = {"zero_policy": False, "n_delta": 2}
    else:
        kwargs = {"n_steps": 8} | ({} if algorithm is A2C else {"batch_size": 8})
    env = env or MaskedToy(VECTOR, spaces.Discrete(3) if algorithm in (DQN, QRDQN, MaskablePPO) else VECTOR)
    return algorithm(policy, env, policy_kwargs=policy_kwargs or {"region_size": 1}, seed=0, device="cpu", **kwargs)


@pytest.mark.parametrize("algorithm", SUPPORTED)
def test_supported_pairing_trains_and_reloads(algorithm, tmp_path):
    model = make_model(algorithm, SUPPORTED[algorithm])
    observation = np.float32([0.5, -0.5])
    initial_logits = model.policy.cell_logits(observation)
    logits = model.learn(8).policy.cell_logits(observation)
    assert logits.isfinite().all()
    assert not torch.equal(logits, initial_logits)
    model.save(tmp_path / "model.zip")
    loaded = algorithm.load(tmp_path / "model.zip", model.get_env(), device="cpu")
    assert torch.equal(loaded.policy.cell_logits(observation), logits)


@pytest.mark.parametrize(
    ("algorithm", "policy"),
    [pair for pair in itertools.product(SUPPORTED, POLICIES) if pair not in SUPPORTED.items()],
)
def test_unsupported_pairing_names_supported_policy(algorithm, policy):
    with pytest.raises(ValueError, match=f"for {algorithm.__name__} use {SUPPORTED[algorithm].__name__}$"):
        make_model(algorithm, policy)


@pytest.mark.parametrize("policy", POLICIES)
def test_qrdqn_names_dqn(policy):
    with pytest.raises(ValueError, match="use BraiNCADQNPolicy with DQN"):
        make_model(QRDQN, policy)


def test_pairing_of_subclasses_is_checked():
    with pytest.raises(ValueError, match="BraiNCASACPolicy works with SAC; for PPO use BraiNCAPolicy"):
        make_model(type("CustomPPO", (PPO,), {}), type("CustomPolicy", (BraiNCASACPolicy,), {}))


def test_ars_with_zero_policy_is_rejected():
    with pytest.raises(ValueError, match="zero_policy=False"):
        ARS(BraiNCAPolicy, CueEnv(0))


def test_crossq_with_dict_observations_is_rejected():
    with pytest.raises(ValueError, match="Dict observations"):
        make_model(CrossQ, BraiNCACrossQPolicy, env=MidFlightDamage(RandomEnv(VECTOR, VECTOR)))


def test_dqn_with_offset_actions_is_rejected():
    with pytest.raises(ValueError, match="start at 0"):
        make_model(DQN, BraiNCADQNPolicy, env=RandomEnv(VECTOR, spaces.Discrete(2, start=1)))


def test_tqc_critic_ignores_damage_observation():
    model = make_model(TQC, BraiNCATQCPolicy, env=MidFlightDamage(RandomEnv(VECTOR, VECTOR), healthy=(1, 2))).learn(8)
    assert model.critic.qf0[0].in_features == 4


@pytest.mark.parametrize(
    ("algorithm", "critic_kwargs"),
    [(TQC, {"n_quantiles": 7, "n_critics": 3}), (CrossQ, {"batch_norm_momentum": 0.5, "n_critics": 3})],
)
def test_to_model_and_rebuilt_keep_critic(algorithm, critic_kwargs):
    model = make_model(algorithm, SUPPORTED[algorithm], {"region_size": 1} | critic_kwargs).learn(8)
    policy = model.policy.rebuilt(region_size=2).to_model(algorithm, model.get_env(), buffer_size=8).policy.cpu()
    assert critic_kwargs.items() <= policy.critic_kwargs.items()
    torch.testing.assert_close(policy.critic.state_dict(), model.critic.state_dict())


@pytest.mark.parametrize(
    ("first", "second"), [(SAC, TD3), (SAC, DQN), (TQC, DDPG), (SAC, MaskablePPO), (DDPG, DQN), (DDPG, PPO), (A2C, SAC)]
)
def test_policy_kwargs_dict_is_reusable(first, second):
    policy_kwargs = {"region_size": 1}
    make_model(first, SUPPORTED[first], policy_kwargs)
    assert make_model(second, SUPPORTED[second], policy_kwargs).policy.settings["region_size"] == 1
