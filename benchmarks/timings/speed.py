"""Times each fast path and its reference from tests/oracles in one run: python -m benchmarks.timings.speed [GROUP ...]

The groups are growing, brainca and substrate. Run it on an otherwise idle machine.
"""

import functools
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch

from nca_envs import Substrate
from nca_envs.morphogenesis.damage import TargetGeometry
from nca_policies import BraiNCAPolicy, GrowingRule, PatternRule, RecurrentBraiNCAPolicy
from nca_training.substrate.row import measure_world
from tests.oracles import brainca
from tests.oracles.morphogenesis import compute_dense_update, run_dense_rollout
from tests.oracles.substrate import step_generation_vectorized
from tests.policies.toys import make_lander_policy, replay_log_probs


def measure_seconds(job):
    """Return the median time of `job`, over at least three calls and half a second, after one warm-up call."""
    job()
    times = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def print_comparison(name, run_reference, run_fast):
    reference_seconds, fast_seconds = measure_seconds(run_reference), measure_seconds(run_fast)
    ratio = reference_seconds / fast_seconds
    print(f"| {name} | {1000 * reference_seconds:,.2f} ms | {1000 * fast_seconds:,.2f} ms | {ratio:.1f}× |", flush=True)


def make_rule_and_grids(radius, batch, size):
    """Return a rule with near-zero updates, and grids that hold a living disc."""
    rule = GrowingRule()
    torch.nn.init.normal_(rule.out.weight, std=1e-4)
    disc = torch.from_numpy(
        TargetGeometry(np.ones((4, size, size), np.float32), size).make_disc((size // 2,) * 2, radius)
    )
    grid = torch.rand(batch, 16, size, size) * 0.5 * disc
    grid[:, 3] = disc
    return rule, grid


def make_growing_jobs(radius, batch=8, size=72, steps=80):
    rule, grid = make_rule_and_grids(radius, batch, size)

    def run_reference():
        fire = torch.rand(steps, batch, 1, size, size) < 0.5
        run_dense_rollout(functools.partial(compute_dense_update, rule), grid, fire).square().mean().backward()

    return int(grid[0, 3].sum()), run_reference, lambda: rule.rollout(grid, steps).square().mean().backward()


def measure_added_megabytes(make_job, warm_up_size, size):
    """Return what `make_job(size)()` adds to the peak resident memory, after a small job has loaded the code."""

    def read_megabytes(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0]) / 1024

    make_job(warm_up_size)()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = read_megabytes("VmRSS:")
    make_job(size)()
    return read_megabytes("VmHWM:") - before


def make_growing_job(job_index, steps):
    return make_growing_jobs(15, steps=steps)[job_index]


def time_growing():
    for radius, batch, size in [(15, 8, 72), (20, 8, 72), (99, 8, 72), (9, 4, 32), (45, 2, 160)]:
        cells, *jobs = make_growing_jobs(radius, batch, size)
        print_comparison(f"Growing NCA, {batch} grids of {size}×{size}, {cells:,} cells alive, 80 steps", *jobs)
    if sys.platform == "linux":
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            reference_size, fast_size = pool.starmap(
                measure_added_megabytes,
                [(functools.partial(make_growing_job, job_index), 1, 80) for job_index in (1, 2)],
                1,
            )
        ratio = reference_size / fast_size
        print(f"| peak memory of the first row | {reference_size:,.0f} MB | {fast_size:,.0f} MB | {ratio:.1f}× |")


def make_tissue_jobs(batch, steps=None, **tissue):
    policy = make_lander_policy(RecurrentBraiNCAPolicy if steps else BraiNCAPolicy, **{"region_size": 8} | tissue)
    observations, actions = torch.randn(steps or 1, batch, 8), torch.zeros(steps or 1, batch, dtype=torch.long)
    flat = observations.flatten(0, 1), actions.flatten()
    return (
        lambda: (
            brainca.compute_votes_on_arrays(policy, observations, torch.eye(4)[actions] if steps else None)
            .sum()
            .backward()
        ),
        lambda: (
            (replay_log_probs(policy, *flat, batch) if steps else policy.evaluate_actions(*flat)[1]).sum().backward()
        ),
    )


def make_pattern_jobs(**wiring):
    rule, grid = PatternRule(**wiring), torch.randn(1, 16, 16, 16)
    return (
        lambda: brainca.run_pattern_on_arrays(rule, grid, 35).sum().backward(),
        lambda: rule.rollout(grid, 35).sum().backward(),
    )


def time_tissues():
    print_comparison("BraiNCA, 256 cells, batch 64", *make_tissue_jobs(64))
    print_comparison("BraiNCA, 256 cells, batch 200", *make_tissue_jobs(200))
    print_comparison("BraiNCA, 16 cells, batch 256", *make_tissue_jobs(256, region_size=2))
    print_comparison("BraiNCA, 4,096 cells, batch 8", *make_tissue_jobs(8, region_size=32))
    print_comparison("BraiNCA, 256 cells, long range, batch 64", *make_tissue_jobs(64, long_range=True))
    print_comparison("BraiNCA, 256 cells, recurrent, 8 sequences of 16 steps", *make_tissue_jobs(8, 16))
    print_comparison("BraiNCA pattern episode, 3×3", *make_pattern_jobs())
    print_comparison("BraiNCA pattern episode, 5×5, long range", *make_pattern_jobs(neighbourhood=5, long_range=True))
    policy, observation = make_lander_policy(region_size=8), np.ones(8, np.float32)
    with torch.no_grad():
        run_reference = functools.partial(brainca.compute_votes_on_arrays, policy, torch.ones(1, 1, 8))
        print_comparison(
            "BraiNCA, 256 cells, `predict` on one observation (no gradient)",
            run_reference,
            lambda: policy.predict(observation),
        )


def make_substrate_jobs(side, budget, with_metrics):
    world, rng = (
        Substrate(side, side, budget=budget, founders=0.1 if side < 100 else 0.02, seed=0),
        np.random.default_rng(0),
    )
    world.step(300)
    arrays = [array.copy() for array in (world.state, world.genomes, world.age)]

    def run_reference():
        arrays[:] = step_generation_vectorized(*arrays, rng, budget)

    return (
        world.alive.mean(),
        run_reference,
        (lambda: (world.step(), measure_world(world))) if with_metrics else world.step,
    )


def time_substrate():
    for side, budget, with_metrics in [
        (200, 4, 0),
        (200, None, 0),
        (200, 4, 1),
        (200, None, 1),
        (50, None, 0),
        (700, None, 0),
    ]:
        alive, *jobs = make_substrate_jobs(side, budget, with_metrics)
        print_comparison(
            f"Substrate generation, {side}×{side}, {alive:.0%} alive{', with all metrics' * with_metrics}", *jobs
        )


if __name__ == "__main__":
    groups = {"growing": time_growing, "brainca": time_tissues, "substrate": time_substrate}
    print("| job | reference | nca-gym | ratio |\n| --- | --- | --- | --- |")
    for group in sys.argv[1:] or groups:
        groups[group]()
