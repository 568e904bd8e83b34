"""Rollouts under `Physics()` on the CPU: python -m benchmarks.timings.fixed_mask

Each job is 80 steps of the default `GrowingRule`, forward and backward. The peers are the same rollout under
`GrowingPhysics` with every cell alive and, if JAX is installed, a hand-written JAX rollout without an alive mask.
JAX uses every available core, so compare on one: `OMP_NUM_THREADS=1 taskset -c 0 python -m ...`.
"""

import importlib.util
import math
import time

from benchmarks.timings.speed import make_rule_and_grids
from nca_envs import GrowingPhysics, Physics

STEPS = 80
# The batch size, the grid's side, and the number of timed rounds.
CASES = [(1, 8, 20), (16, 11, 10), (4, 32, 7), (8, 72, 3)]
JAX_CASE = 4, 32


def measure_best_seconds(jobs, round_count):
    """Return each job's least time. The jobs are interleaved, so that a change of load affects them alike."""
    best_seconds = dict.fromkeys(jobs, math.inf)
    for job in jobs.values():
        job()  # Compiles.
    for _ in range(round_count):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            best_seconds[name] = min(best_seconds[name], time.perf_counter() - start)
    return best_seconds


def make_jobs(batch, size):
    rule, grid = make_rule_and_grids(2 * size, batch, size)

    def run_rollout(physics):
        rule.rollout(grid, STEPS, physics=physics).square().mean().backward()

    jobs = {"fixed": lambda: run_rollout(Physics), "growing": lambda: run_rollout(GrowingPhysics)}
    if (batch, size) == JAX_CASE and importlib.util.find_spec("jax"):
        from benchmarks.timings import jax_rollout

        jobs["jax"] = jax_rollout.make_job(rule, grid, STEPS, has_alive_mask=False)
    return jobs


def main():
    print("| grids | `Physics()` | `GrowingPhysics`, all alive | time ratio | hand-written JAX | speedup over JAX |")
    print("| --- | --- | --- | --- | --- | --- |")
    for batch, size, round_count in CASES:
        seconds = measure_best_seconds(make_jobs(batch, size), round_count)
        durations = {name: f"{1000 * value:,.1f} ms" for name, value in seconds.items()}
        ratio = f"{seconds['fixed'] / seconds['growing']:.2f}"
        speedup = f"{seconds['jax'] / seconds['fixed']:.1f}×" if "jax" in seconds else ""
        columns = durations["fixed"], durations["growing"], ratio, durations.get("jax", ""), speedup
        print(f"| {batch} of {size}×{size} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
