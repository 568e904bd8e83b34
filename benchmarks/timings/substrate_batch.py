"""Times one step of 48 substrates on one and on two threads: python -m benchmarks.timings.substrate_batch

The thread counts alternate, each in a new process. Run it on an otherwise idle machine.
"""

import os
import statistics
import subprocess
import sys

# Prints the mean seconds per step under zero actions, over one episode and its reset.
TIMING_SCRIPT = """
import sys, time, gymnasium as gym, numpy as np, nca_envs
envs = gym.make_vec(sys.argv[1], 48)
envs.reset(seed=0)
actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
envs.step(actions)
start_time = time.perf_counter()
for _ in range(101):
    envs.step(actions)
print((time.perf_counter() - start_time) / 101)
"""


def time_step(env_id, thread_count):
    environment = os.environ | {"NUMBA_NUM_THREADS": str(thread_count)}
    command = [sys.executable, "-W", "ignore", "-c", TIMING_SCRIPT, env_id]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    print("| one step of 48 envs | one thread | two threads |\n| --- | --- | --- |")
    for env_id in ("NCA/Substrate-v0", "NCA/SubstrateAttack-v0"):
        rounds = [[time_step(env_id, thread_count) for thread_count in (1, 2)] for _ in range(3)]
        cells = [f"{1000 * statistics.median(times):.1f} ms" for times in zip(*rounds, strict=True)]
        print(f"| `{env_id}` | {' | '.join(cells)} |")
