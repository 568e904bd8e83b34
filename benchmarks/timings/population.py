"""Times K rules on K grids against one rule on K grids: python -m benchmarks.timings.population [--cpu-time]

`evaluate_population` also makes the env, draws the episode and scores the grids. The baseline is a bare `rollout` from
the same grids. Run it on an otherwise idle machine, or pass --cpu-time with OMP_NUM_THREADS=1.
"""

import functools
import sys
import time

import gymnasium as gym
import torch
from torch.nn.utils import parameters_to_vector

from nca_policies import GrowingRule
from nca_training import evaluate_population

# The channels, hidden units, target size and steps.
CASES = [(8, 32, 12, 24), (16, 128, 12, 24), (8, 32, 24, 64), (16, 128, 24, 64)]


def measure_best_seconds(jobs, clock):
    """Return the shortest time of each of `jobs`, which alternate for at least two rounds and one second."""
    rounds = []
    while len(rounds) < 2 or sum(map(sum, rounds)) < 1:
        rounds.append([])
        for job in jobs:
            start = clock()
            job()
            rounds[-1].append(clock() - start)
    return [min(times) for times in zip(*rounds, strict=True)]


def make_jobs(rule_count, channels, hidden, target_size, steps):
    """The updates are near zero, so that every grid keeps the target's living cells."""
    sizes = {"channels": channels, "target_size": target_size, "grid_size": target_size * 4 // 3}
    env = gym.make("NCA/Grow-v0", start="target", max_episode_steps=steps, **sizes)
    grids = torch.from_numpy(env.reset(seed=0)[0]).repeat(rule_count, 1, 1, 1)
    rule = GrowingRule(channels, hidden=hidden, max_update=1)
    mean = parameters_to_vector(rule.parameters())
    vectors = mean + 1e-5 * torch.randn(rule_count, len(mean))
    return functools.partial(rule.rollout, grids, steps), functools.partial(evaluate_population, rule, vectors, env=env)


@torch.no_grad()
def print_table(clock):
    for job in make_jobs(512, 8, 32, 24, 2):  # Loads the kernels.
        job()
    print("| channels, hidden units | grid | steps | K | one rule | K rules | ratio |" + "\n|" + " --- |" * 7)
    for channels, hidden, target_size, steps in CASES:
        for rule_count in (32, 512):
            one, many = measure_best_seconds(make_jobs(rule_count, channels, hidden, target_size, steps), clock)
            side = target_size * 4 // 3
            case = f"{channels}, {hidden} | {side}×{side} | {steps} | {rule_count}"
            print(f"| {case} | {1000 * one:,.1f} ms | {1000 * many:,.1f} ms | {many / one:.2f} |", flush=True)


if __name__ == "__main__":
    print_table(time.process_time if "--cpu-time" in sys.argv else time.perf_counter)
