"""Tests if the outside agents' tasks need feedback: python -m benchmarks.experiments.outside_agents JOB [ARGUMENT ...]

scripts           searches for the constants of the steward's two scripts
schedules [ID...] searches for each id's best open-loop schedule, and stores it in the package
blind [ID...]     replays the actions of each trained entry of a board on other episodes
stock POLICY N    trains `PPO(POLICY, "NCA/Surgeon-v0")` for N steps
dqn               measures DQN's memory on that id, with a full buffer
"""

import resource
import sys
import time

import gymnasium as gym
import numpy as np
from scipy.optimize import differential_evolution
from stable_baselines3 import DQN, PPO

from nca_envs.storage import read_document, write_document
from nca_policies.serialization.agent_file import list_pretrained
from nca_training import evaluate, shipped
from nca_training.evaluation import TUNING_SEED
from nca_training.evaluation import schedules as stored
from nca_training.evaluation.open_loop import replay_blind, search_schedule
from nca_training.evaluation.scripted_baselines import HeuristicParameters, StewardScript
from nca_training.leaderboard.entries import read_entry
from nca_training.leaderboard.paths import get_board_directory

SURGEON = "NCA/Surgeon-v0"
SCORE_ONLY = {"probes": False, "progress": False}
TRAINED = {
    "NCA/Substrate-v0": "steward-ppo",
    "NCA/Substrate-v1": "steward-v1-ppo",
    "NCA/SubstrateAttack-v0": "attack-ppo",
    SURGEON: "surgeon-ppo",
}


def search_scripts():
    def compute_loss(parameters, env_id, episodes):
        script = StewardScript(gym.make(env_id).unwrapped, HeuristicParameters(*parameters))
        return -evaluate(script, env=env_id, episodes=episodes, seed=TUNING_SEED, **SCORE_ONLY).result["mean_score"]

    bounds = [(-0.2, 1), (0, 1), (0.5, 1), (0, 1), (0, 1)]
    for env_id, episodes in [("NCA/Substrate-v0", 2), ("NCA/Substrate-v1", 8)]:
        result = differential_evolution(
            compute_loss, bounds, (env_id, episodes), maxiter=9, popsize=3, polish=False, rng=0
        )
        print(env_id, HeuristicParameters(*result.x.round(2).tolist()), f"{-result.fun:.3f}", flush=True)


def search_schedules(*env_ids):
    for env_id in env_ids or TRAINED:
        result = search_schedule(env_id, starts=["script", TRAINED[env_id]], rounds=14, progress=False)
        best = read_document(stored.BEST_FILE, stored.FORMAT, stored.VERSION) if stored.BEST_FILE.exists() else {}
        write_document(stored.BEST_FILE, stored.FORMAT, stored.VERSION, best | {env_id: result.actions})
        score = evaluate(result, env=env_id, episodes=32, seed=TUNING_SEED, **SCORE_ONLY).result["mean_score"]
        print(env_id, f"{score:.3f}", flush=True)


def replay_entries(*env_ids):
    for env_id in env_ids or TRAINED:
        board = get_board_directory(shipped.LEADERBOARDS, env_id)
        for run in read_entry(board / f"{TRAINED[env_id]}.json")["runs"]:
            replay = replay_blind(run["agent"] if run["agent"] in list_pretrained() else board / run["agent"])
            print(
                f"| {env_id} | {run['seed']} | {np.mean(replay.seeing):.3f} | {np.mean(replay.blind):.3f} "
                f"| {replay.kept:.0%} |",
                flush=True,
            )


def train_stock_policy(policy, steps):
    start_time = time.process_time()
    model = PPO(policy, SURGEON).learn(int(steps))
    minutes = (time.process_time() - start_time) / 60
    scores = evaluate(model, **SCORE_ONLY).result["per_episode"]["score"]
    print(f"{policy}: {np.mean(scores):.3f} ± {1.96 * np.std(scores) / len(scores) ** 0.5:.3f} in {minutes:.1f} min")


def measure_dqn_memory():
    model = DQN("CnnPolicy", SURGEON).learn(2000)
    # Memory pages are allocated on first write, so this simulates the million steps that fill the buffer.
    for array in vars(model.replay_buffer).values():
        if isinstance(array, np.ndarray):
            array[model.replay_buffer.pos :] = 1
    model.replay_buffer.full = True
    model.learn(2000, reset_num_timesteps=False)
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    jobs = {
        "scripts": search_scripts,
        "schedules": search_schedules,
        "blind": replay_entries,
        "stock": train_stock_policy,
        "dqn": measure_dqn_memory,
    }
    jobs[sys.argv[1]](*sys.argv[2:])
