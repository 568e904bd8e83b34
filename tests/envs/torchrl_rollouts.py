"""Saves a TorchRL rollout of every id to the .npz path in `sys.argv[1]`.

This runs in a subprocess because importing TorchRL patches torch and sets multiprocessing's start method.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
from torchrl.envs import GymEnv, GymWrapper, check_env_specs

from nca_envs import ENV_IDS
from tests.envs.small_envs import get_small_kwargs


def record_rollout(env, name):
    """Return the actions, observations and rewards of a random policy from seed 3, keyed by `name`."""
    torch.manual_seed(0)
    check_env_specs(env)
    env.set_seed(3)
    rollout = env.rollout(5, tensordict=env.reset(seed=3), auto_reset=False)
    return {
        f"{name} actions": rollout["action"].numpy(),
        f"{name} observations": rollout["next", "observation"].numpy(),
        f"{name} rewards": rollout["next", "reward"].numpy()[..., 0],
    }


if __name__ == "__main__":
    arrays = {}
    for env_id in ENV_IDS:
        env_kwargs = get_small_kwargs(env_id)
        arrays |= record_rollout(GymEnv(env_id, categorical_action_encoding=True, **env_kwargs), f"{env_id} single")
        vector_env = gym.make_vec(env_id, 2, autoreset_mode="SameStep", **env_kwargs)
        arrays |= record_rollout(GymWrapper(vector_env, categorical_action_encoding=True), f"{env_id} vector")
    np.savez(sys.argv[1], **arrays)
