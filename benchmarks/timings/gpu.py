"""Checks and timings on a GPU: python -m benchmarks.timings.gpu [GROUP ...]

The groups are checks, speed, training and lander. Run it from a clone, with the `dev` extra and CUDA. If JAX is
installed, `speed` also times a hand-written JAX rollout.
"""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from stable_baselines3 import PPO

from benchmarks.timings.speed import make_rule_and_grids, measure_seconds
from nca_envs import Physics
from nca_policies import BraiNCAPolicy, load
from nca_policies.cuda_graphs import GraphedFunction
from nca_training import evaluate, train
from tests.oracles.morphogenesis import compute_dense_update, run_dense_rollout

# The batch size, the grid's side, and the radius of the living disc.
WORLDS = [(8, 72, 15), (8, 72, 99), (64, 72, 15), (8, 256, 80)]
STEPS = 80
GPU_TESTS = [
    "tests/test_devices.py",
    "tests/policies/test_triton_on_gpu.py",
    "tests/policies/test_cuda_graphs.py",
    "tests/policies/test_brainca_graphs.py",
    "tests/training/test_graphed_update.py",
]
HAS_JAX = importlib.util.find_spec("jax") is not None


def run_checks():
    """Run the tests that use a GPU, in parallel, since they mostly compile kernels."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", str(min(12, os.cpu_count())), "--durations=8", *GPU_TESTS]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)


def measure_job(make_job):
    """Return a job's duration in seconds, and torch's peak allocation in MiB."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    job = make_job()

    def run_and_synchronize():
        job()
        torch.cuda.synchronize()

    return measure_seconds(run_and_synchronize), torch.cuda.max_memory_allocated() / 2**20


def capture_cuda_graph(job, rule):
    graphed = GraphedFunction(job, rule.parameters, name="The job")
    graphed()
    graphed()
    assert graphed.graph_count == 1, graphed.failure
    return graphed


def compute_gradients(rule, final):
    return torch.autograd.grad(final.square().mean(), list(rule.parameters()))


def get_job_factories(rule, grid):
    """Return a factory for each implementation, so that a job allocates only while it is measured."""

    def step_dense(state, fire):
        return run_dense_rollout(functools.partial(compute_dense_update, rule), state, [fire])

    def run_dense(step):
        state = grid
        for fire in torch.rand(STEPS, *grid[:, :1].shape, device=grid.device) < 0.5:
            state = step(state, fire)
        return compute_gradients(rule, state)

    def run_kernels(physics=None):
        return compute_gradients(rule, rule.rollout(grid, STEPS, physics=physics))

    def compile_dense():
        return capture_cuda_graph(functools.partial(run_dense, torch.compile(step_dense, dynamic=False)), rule)

    factories = {
        "ours": lambda: run_kernels,
        "ours, as a CUDA graph": lambda: capture_cuda_graph(run_kernels, rule),
        "dense": lambda: lambda: run_dense(step_dense),
    }
    if grid[:, 3].all():
        factories["ours, without an alive mask"] = lambda: functools.partial(run_kernels, Physics())
    if grid.shape[0] == 8 and grid.shape[-1] == 72:  # Each further shape would take seconds to compile.
        factories["dense, compiled, as a CUDA graph"] = compile_dense
    if HAS_JAX:
        from benchmarks.timings import jax_rollout

        factories["JAX"] = lambda: jax_rollout.make_job(rule, grid, STEPS)
    return factories


def check_jax_peer():
    """Assert that the JAX peer computes the same gradients as our rollout, to TF32's accuracy."""
    from benchmarks.timings import jax_rollout

    rule, grid = (part.cuda() for part in make_rule_and_grids(15, 8, 72))
    fire = torch.rand(STEPS, *grid[:, :1].shape) < 0.5
    ours = compute_gradients(rule, rule.rollout(grid, STEPS, fire=fire))
    for expected, actual in zip(ours, jax_rollout.compute_gradients(rule, grid, fire), strict=True):
        assert np.linalg.norm(actual - expected.cpu().numpy()) < 0.02 * expected.norm().item()


def time_rollouts():
    if HAS_JAX:
        check_jax_peer()
    else:
        print("JAX is not installed, so its rows are skipped.")
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; {STEPS} steps, forward and backward\n")
    print("| grids | implementation | time | time ÷ ours | memory |\n|" + " --- |" * 5)
    for batch_size, side, radius in WORLDS:
        rule, grid = make_rule_and_grids(radius, batch_size, side)
        world = f"{batch_size} of {side}×{side}, {int(grid[0, 3].sum()):,} cells alive"
        durations = {}
        for name, make_job in get_job_factories(rule.cuda(), grid.cuda()).items():
            try:
                durations[name], peak_memory = measure_job(make_job)
            except torch.OutOfMemoryError:
                print(f"| {world} | {name} | out of memory | | |", flush=True)
                continue
            memory = "" if name == "JAX" else f"{peak_memory:,.0f} MiB"  # Torch does not count JAX's allocations.
            ratio = durations[name] / durations["ours"]
            print(f"| {world} | {name} | {1000 * durations[name]:,.2f} ms | {ratio:.1f}× | {memory} |", flush=True)


def time_training():
    """Time whole `nca train` commands, and score their agents beside the shipped ones, which were trained on a CPU."""
    for recipe in ("regrow", "regenerate"):
        train(recipe, updates=8, device="cuda", progress=False)  # Compiles the kernels, which are cached on disk.
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "nca_training", "train", recipe, "--out", directory], check=True)
            duration = time.perf_counter() - start_time
            agent = load(directory)
        ours, shipped = (
            evaluate(item, episodes=8, probes=False, progress=False).result["score"]
            for item in (agent, f"{recipe}-bptt")
        )
        times = f"{duration:.1f} s, of which {agent.record.training['seconds']:.1f} s are updates"
        print(f"{recipe}: {times}; score {ours:.3f} ({shipped:.3f} shipped)")


def time_lander():
    """Time one rollout and its training phase, after one that compiles the kernels and captures the graphs."""
    for device in ("cuda", "cpu"):
        model = PPO(BraiNCAPolicy, "LunarLander-v3", n_epochs=1, device=device).learn(1)
        model.n_epochs = 10  # SB3's default.
        start_time = time.perf_counter()
        model.learn(model.n_steps)
        print(f"lander on {device}: {model.n_steps / (time.perf_counter() - start_time):.0f} steps per second")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU and torch's CUDA build. Without one, run: pytest -k 'triton or graph'")
    groups = {"checks": run_checks, "speed": time_rollouts, "training": time_training, "lander": time_lander}
    for group in sys.argv[1:] or groups:
        start_time = time.perf_counter()
        groups[group]()
        print(f"The group {group} took {time.perf_counter() - start_time:.0f} s.", flush=True)
