"""Records two episodes of an id under fixed actions, as three numbers per step."""

import gymnasium as gym
import numpy as np


def record_episodes(env_id):
    """Return rows of the reward, a projection of the observation, and the score if the episode has ended."""
    env = gym.make(f"nca_envs:{env_id}")
    rng = np.random.RandomState(0)  # NumPy never changes this generator's stream.
    projection = rng.standard_normal(env.observation_space.shape)
    rows = []
    for seed in (3, None):  # The second episode continues the first one's generator.
        observation, _ = env.reset(seed=seed)
        rows.append([0, (observation * projection).sum(), 0])
        done = False
        while not done:
            if isinstance(env.action_space, gym.spaces.Discrete):
                action = rng.randint(env.action_space.n) * (rng.rand() < 0.1)
            elif "Substrate" in env_id:
                action = rng.uniform(-1, 1, env.action_space.shape)
            else:
                action = rng.uniform(-0.02, 0.02, env.action_space.shape)
            observation, reward, terminated, truncated, info = env.step(action)
            done = terminated or truncated
            rows.append([reward, (observation * projection).sum(), info["score"] * done])
    return np.array(rows)
