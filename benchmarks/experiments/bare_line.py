"""Learning curves of `PPO(BraiNCAPolicy, env_id)`: python -m benchmarks.experiments.bare_line {learn,draw} --help

`learn` prints one line of JSON per point of a curve, and `draw` plots a file of such lines.
"""

import argparse
import json
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import stable_baselines3
from matplotlib.figure import Figure

from nca_policies import BraiNCAPolicy

LANDER = "LunarLander-v3"
ROLLOUT_STEPS = 2048
EPISODES = 100
FIRST_EVALUATION_SEED = 1_000_000


def compute_returns(model, env_id, first_seed):
    """Return the returns of `EPISODES` deterministic episodes, played as one batch."""
    envs = [gym.make(env_id) for _ in range(EPISODES)]
    active = {index: env.reset(seed=first_seed + index)[0] for index, env in enumerate(envs)}
    totals = np.zeros(EPISODES)
    while active:
        actions = model.predict(np.array(list(active.values())), deterministic=True)[0]
        for index, action in zip(list(active), actions, strict=True):
            active[index], reward, terminated, truncated, _ = envs[index].step(action)
            totals[index] += reward
            if terminated or truncated:
                del active[index]
    return totals


def learn(options):
    policy = BraiNCAPolicy if options.policy == "BraiNCAPolicy" else options.policy
    overrides = {name: value for name in ("region_size", "defaults") if (value := getattr(options, name))}
    run = {name: getattr(options, name) for name in ("algorithm", "policy", "env")} | overrides
    algorithm = getattr(stable_baselines3, options.algorithm)
    for seed in options.seeds:
        model = algorithm(policy, options.env, seed=seed, policy_kwargs=dict(overrides))
        seconds = 0
        for point, steps in enumerate([*range(options.every, options.steps, options.every), options.steps]):
            start = time.process_time()
            model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
            seconds += time.process_time() - start
            # Each point has its own seeds, and evaluation does not advance the training RNG.
            scores = compute_returns(model, options.env, FIRST_EVALUATION_SEED + point * EPISODES)
            score = {"mean": round(scores.mean(), 1), "sd": round(scores.std(ddof=1), 1)}
            progress = {"seed": seed, "steps": model.num_timesteps, "cpu_seconds": round(seconds)}
            print(json.dumps(run | progress | score), flush=True)
            if options.stop_at is not None and scores.mean() >= options.stop_at:
                break


def draw(options):
    points = [json.loads(line) for line in options.points.read_text().splitlines()]
    points = [point for point in points if (point["env"], point["algorithm"]) == (LANDER, "PPO")]
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for policy, color in {"BraiNCAPolicy": "tab:blue", "MlpPolicy": "tab:orange"}.items():
        policy_points = [point for point in points if point["policy"] == policy]
        for seed, marker in zip(sorted({point["seed"] for point in policy_points}), "os^vD", strict=False):
            curve = [(point["steps"] / 1000, point["mean"]) for point in policy_points if point["seed"] == seed]
            axes.plot(*zip(*curve, strict=True), color=color, marker=marker, ms=4, label=f"{policy}, seed {seed}")
    axes.axhline(200, color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel="thousands of env steps", ylabel=f"mean return of {EPISODES} episodes", xlim=0, ylim=(-400, 300))
    axes.set_title(f"{LANDER} under PPO's defaults")
    axes.legend(ncols=2, loc="lower right", fontsize="small")
    figure.savefig(options.image, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("learn")
    mode.set_defaults(run=learn)
    mode.add_argument("--algorithm", choices=["PPO", "A2C"], default="PPO")
    mode.add_argument("--policy", choices=["BraiNCAPolicy", "MlpPolicy"], default="BraiNCAPolicy")
    mode.add_argument("--env", default=LANDER)
    mode.add_argument("--region-size", type=int, help="for a smaller tissue")
    mode.add_argument("--defaults", help="BraiNCAPolicy's `defaults`")
    mode.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    mode.add_argument("--steps", type=int, default=100_000, help="at most, rounded up to whole rollouts")
    mode.add_argument("--every", type=int, default=10 * ROLLOUT_STEPS, help="steps between points")
    mode.add_argument("--stop-at", type=float, help="end a run at its first point with this mean return")
    mode = modes.add_parser("draw")
    mode.set_defaults(run=draw)
    mode.add_argument("points", type=Path)
    mode.add_argument("image", type=Path)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
