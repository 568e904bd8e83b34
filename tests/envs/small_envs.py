"""Env kwargs and actions for short episodes of every id."""

import gymnasium as gym
import numpy as np


def get_small_kwargs(env_id):
    """Return env kwargs for five-step episodes that include damage, termination and truncation."""
    if "Surgeon" in env_id:
        return {"zones": 1, "cut_radius": 44, "stray_rate": 0.5, "max_episode_steps": 5}
    if "Substrate-v1" in env_id:
        return {"size": 16, "zones": 1, "blight_rate": 0.4, "max_episode_steps": 5}
    if "Substrate" in env_id:
        return {"size": 16, "zones": 1, "founders": 0.2, "max_episode_steps": 5}
    if "Pattern" in env_id:
        return {"target": np.arange(12).reshape(3, 4) % 3, "max_episode_steps": 5}
    if "Maze" in env_id:
        return {"maze_size": 5, "channels": 5, "damage": "disc", "move_endpoint": True, "episode_steps": 5}
    if "Texture" in env_id:
        return {"grid_size": 8, "channels": 5, "wound_step": 3, "max_episode_steps": 5}
    if "3D" in env_id:  # At a lower fire rate, some cell always survives.
        return get_small_kwargs("NCA/Regrow-v0") | {"fire_rate": 1}
    if "Morph" in env_id:
        return get_small_kwargs("NCA/Regrow-v0") | {"switch_step": 2}
    return {"target_size": 6, "grid_size": 8, "channels": 5, "wound_step": 3, "max_episode_steps": 5}


def sample_actions(space, count, rng):
    if isinstance(space, gym.spaces.Discrete):
        return (rng.random(count) < 0.2).astype(np.int64)
    actions = rng.normal(0, 0.2, (count, *space.shape)).astype(np.float32)
    actions[0] -= 0.9 * (actions.ndim >= 4)  # The first grid dies early, which desynchronizes the episodes.
    return actions


def play_idle_episode(env):
    """Return the infos of one episode under zero actions, from reset to termination or truncation."""
    infos = [env.reset(seed=0)[1]]
    action = np.zeros(env.action_space.shape, env.action_space.dtype)
    done = False
    while not done:
        _, _, terminated, truncated, info = env.step(action)
        infos.append(info)
        done = terminated or truncated
    return infos
