"""Counts the mazes that rules solve exactly: python -m benchmarks.experiments.maze_sizes JOB [ARGUMENT ...]

sizes [SIZE[:COUNT] ...]   evaluates the three seeds of maze-bptt on COUNT mazes of each size
damage [SIZE[:COUNT] ...]  the same, with half of the grid erased in mid-episode. The rules train on discs only
moved [SIZE[:COUNT] ...]   the same, with an endpoint moved in mid-episode
longer [SIZE[:COUNT] ...]  the same, for ten times the episode's length
ppo SEED PATH              trains the leaderboard's PPO entry on the env's reward, and saves it
"""

import sys
import time

import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import ReLU

from nca_envs import CellVecEnv, MazeTask
from nca_policies import Soap, save
from nca_training import evaluate, shipped
from nca_training.evaluation import EVALUATION_SEED

ENV_ID = "NCA/Maze-v0"
AGENTS = ["maze-bptt", *(shipped.LEADERBOARDS / "maze-v0" / f"maze-bptt.{seed}.safetensors" for seed in (1, 2))]
DEFAULT_CASES = {
    "sizes": ("9", "13", "31", "59", "201:10"),
    "damage": ("9", "13", "31", "59:10"),
    "moved": ("9", "13", "31", "59:10"),
    "longer": ("9", "13", "31:10", "59:2"),
}
DEFAULT_MAZE_COUNT = 100
PPO_CELL_STEPS = 3_000_000


def get_env_kwargs(job, maze_size):
    return {
        "sizes": {},
        "damage": {"damage": "catastrophic"},
        "moved": {"move_endpoint": True},
        "longer": {"episode_steps": 10 * MazeTask(maze_size=maze_size).episode_steps},
    }[job] | {"maze_size": maze_size}


def count_solved_mazes(job, *cases):
    for case in cases or DEFAULT_CASES[job]:
        size, _, count = case.partition(":")
        kwargs = get_env_kwargs(job, int(size)) | {"episodes": int(count or DEFAULT_MAZE_COUNT)}
        for seed, agent in enumerate(AGENTS):
            result = evaluate(agent, families=(), progress=False, **kwargs).result
            episodes = result["per_episode"]
            wrong_cells = np.array(episodes["wrong_cells"], int)
            failures = {EVALUATION_SEED + index: wrong for index, wrong in enumerate(wrong_cells.tolist()) if wrong}
            print(
                f"{job}, size {size}, {result['mean_length']:,.0f} steps, seed {seed}: "
                f"{sum(episodes['solved']):.0f} of {len(wrong_cells)} solved, score {result['mean_score']:.4f}, "
                f"wrong cells by episode seed {failures}",
                flush=True,
            )


def train_ppo(seed, path):
    start_time = time.process_time()
    cells = CellVecEnv(ENV_ID, 32, active_channels=1, episode_steps=48)
    env = VecNormalize(cells, norm_obs=False, clip_reward=np.inf, gamma=0.8)
    settings = {"n_steps": 16, "batch_size": 2048, "n_epochs": 1, "gamma": 0.8, "gae_lambda": 0.5, "seed": int(seed)}
    policy = {"log_std_init": -1.5, "activation_fn": ReLU, "optimizer_class": Soap}
    model = PPO(
        "MlpPolicy", env, lambda progress_remaining: 3e-3 * progress_remaining, policy_kwargs=policy, **settings
    )
    save(model.learn(PPO_CELL_STEPS), path, env=ENV_ID)
    grid_steps = model.num_timesteps * 32 // cells.num_envs
    print(f"{grid_steps:,} grid steps in {time.process_time() - start_time:.0f} s")


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    if job == "ppo":
        train_ppo(*arguments)
    else:
        count_solved_mazes(job, *arguments)
