"""Times every public API at two sizes: python -m benchmarks.timings.paths [GROUP ...]

The groups are start, envs, views, policies, outputs, targets and scaling. Run it on an otherwise idle machine.
"""

import contextlib
import functools
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from PIL import Image
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from benchmarks.timings.speed import make_growing_jobs, make_tissue_jobs, measure_added_megabytes, measure_seconds
from nca_envs import BatchVecEnv, BlueprintVecEnv, CellVecEnv, Substrate, load_target, parallel_env
from nca_policies import BraiNCAPolicy, GridPolicy, GrowingRule, RecurrentBraiNCAPolicy, load, save
from nca_training import film
from nca_training.cli import main
from nca_training.reports.frames import encode_gif
from tests.oracles.morphogenesis import compute_dense_update, run_dense_rollout

SMALL_ID, LARGE_ID = "NCA/Regenerate-v0", "NCA/Regrow-v0"


def print_row(name, *times):
    cells = (f"{t:.3g} s" if t >= 1 else f"{1e3 * t:.3g} ms" if t >= 1e-3 else f"{1e6 * t:.0f} µs" for t in times)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{' --- |' * len(columns)}")


def time_once(job):
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def time_start():
    print_header("in a new process", "cold cache", "warm cache")
    make = "import gymnasium as gym; e = gym.make('nca_envs:{}'); e.reset(); e.step(e.action_space.sample()); "
    gradient = "import torch, nca_policies as p; p.GrowingRule().rollout(torch.ones(1, 16, 8, 8), 2).sum().backward()"
    for name, code in {
        "`nca --help`": "from nca_training.cli import main; main(['--help'])",
        "`import nca_envs`": "import nca_envs",
        "a first grid step": make.format(SMALL_ID),
        "a first substrate step": make.format("NCA/Substrate-v0"),
        "a first `GrowingRule` gradient": gradient,
        "a first BraiNCA `predict`": "import nca_policies as p; p.load('brainca-lander').predict([0] * 8)",
    }.items():
        with tempfile.TemporaryDirectory() as cache:
            options = {"env": os.environ | {"NUMBA_CACHE_DIR": cache}, "check": True, "capture_output": True}
            run = functools.partial(subprocess.run, [sys.executable, "-c", code], **options)
            print_row(name, time_once(run), time_once(run))


def make_zero_action(space, count=None):
    return np.zeros(space.shape if count is None else (count, *space.shape), space.dtype)


def time_envs():
    print_header("env", "make", "reset", "step", "render")
    for env_id, kwargs in [
        (SMALL_ID, {}),
        (LARGE_ID, {}),
        (SMALL_ID, {"target_size": 200, "grid_size": 256}),
        ("NCA/Morph-v0", {}),
        ("NCA/Regenerate3D-v0", {}),
        ("NCA/Pattern-v0", {}),
        ("NCA/Substrate-v0", {}),
        ("NCA/Substrate-v0", {"size": 512}),
        ("NCA/Substrate-v1", {}),
        ("NCA/SubstrateAttack-v0", {}),
        ("NCA/Surgeon-v0", {}),
    ]:
        make = functools.partial(gym.make, env_id, render_mode="rgb_array", **kwargs)
        env, side = make(), max(kwargs.values(), default=None)
        times = [measure_seconds(make), measure_seconds(env.reset)]
        env.reset(seed=0)
        times += [
            measure_seconds(functools.partial(env.step, make_zero_action(env.action_space))),
            measure_seconds(env.render),
        ]
        print_row(f"`{env_id}`" + (f" at {side}×{side}" if side else ""), *times)


def time_episode_step(env, actions):
    """Return the mean step time over whole episodes, which includes damage and resets."""

    def play():
        for _ in range(130):
            env.step(actions)

    env.reset()
    return measure_seconds(play) / 130


def time_views():
    print_header("one step of", "32×32", "72×72")

    def time_both_sizes(name, make, make_actions):
        print_row(name, *(time_episode_step(env, make_actions(env)) for env in map(make, (SMALL_ID, LARGE_ID))))

    def make_batch_actions(env):
        return make_zero_action(env.action_space, env.num_envs)

    time_both_sizes(
        "`gym.make_vec`, 48 envs", lambda name: gym.make_vec(name, 48), lambda env: make_zero_action(env.action_space)
    )
    time_both_sizes(
        "Gymnasium's `SyncVectorEnv`, 48 envs",
        lambda name: gym.make_vec(name, 48, "sync"),
        lambda env: make_zero_action(env.action_space),
    )
    time_both_sizes("`BatchVecEnv`, 48 envs", lambda name: BatchVecEnv(name, 48), make_batch_actions)
    time_both_sizes("`CellVecEnv`, one grid", CellVecEnv, make_batch_actions)
    time_both_sizes(
        "`BlueprintVecEnv`, 2,048 slots", lambda name: BlueprintVecEnv(name, start="target"), make_batch_actions
    )
    time_both_sizes(
        "`parallel_env`",
        lambda name: parallel_env(name, max_cycles=10**9, damage=None),
        lambda env: {agent: make_zero_action(env.action_space(agent)) for agent in env.possible_agents},
    )
    with torch.no_grad():
        grids = [torch.rand(48, 16, side, side) for side in (32, 72)]
        update = functools.partial(compute_dense_update, GrowingRule())
        print_row(
            "a dense Growing NCA on 48 grids, forward",
            *(measure_seconds(functools.partial(run_dense_rollout, update, g, [g[:, :1] < 0.5])) for g in grids),
        )

    print_header("one step of 48 envs", "`gym.make_vec`", "Gymnasium's `SyncVectorEnv`")
    for name in ("NCA/Pattern-v0", "NCA/Substrate-v1", "NCA/Surgeon-v0"):
        pair = gym.make_vec(name, 48), gym.make_vec(name, 48, "sync")
        print_row(f"`{name}`", *(time_episode_step(env, make_zero_action(env.action_space)) for env in pair))

    model = PPO("MlpPolicy", CellVecEnv(SMALL_ID, n_grids=1), n_steps=64, batch_size=1024, gamma=0.5)
    durations, step = [], model.env.step

    def step_and_time(actions):
        start_time, result = time.perf_counter(), step(actions)
        durations.append(time.perf_counter() - start_time)
        return result

    model.env.step = step_and_time
    total = time_once(lambda: model.learn(2 * 64 * 1024))
    print(f"\nThe env accounts for {sum(durations) / total:.1%} of the time of PPO on `CellVecEnv`.")


def time_policies():
    print_header("policy", "`predict`, batch 1", "update, batch 64")
    tissue = {"region_size": 32}
    for name, algorithm, policy, env, kwargs in [
        ("`BraiNCAPolicy`, 256 cells", PPO, BraiNCAPolicy, "LunarLander-v3", {}),
        ("`BraiNCAPolicy`, 4,096 cells", PPO, BraiNCAPolicy, "LunarLander-v3", tissue),
        ("`RecurrentBraiNCAPolicy`, 256 cells", RecurrentPPO, RecurrentBraiNCAPolicy, "LunarLander-v3", {}),
        ("`GridPolicy`, 32×32", PPO, GridPolicy, SMALL_ID, {}),
        ("`GridPolicy`, 72×72", PPO, GridPolicy, gym.make(LARGE_ID, start="target"), {}),
        ("`GridPolicy` with BraiNCA's cell, 32×32", PPO, GridPolicy, SMALL_ID, {"rule": "brainca"}),
    ]:
        model = algorithm(policy, env, n_steps=64, n_epochs=1, policy_kwargs=kwargs, seed=0).learn(1)
        print_row(
            name, measure_seconds(functools.partial(model.predict, model.env.reset())), measure_seconds(model.train)
        )
    print_header("pretrained rule", "`load`", "`save`", "`predict`, batch 1", "`predict`, batch 48")
    for name in ("regenerate-bptt", "regrow-bptt", "regenerate-ppo", "regenerate3d-bptt", "brainca-pattern"):
        rule = load(name)
        grid = rule.record.make_env(**{"start": "target"} if "regrow" in name else {}).reset(seed=0)[0]
        jobs = [(load, name), (save, rule, "agent"), (rule.predict, grid), (rule.predict, np.stack([grid] * 48))]
        print_row(f"`{name}`", *(measure_seconds(functools.partial(*job)) for job in jobs))


def time_outputs():
    print_header("output", "time")
    for line in (
        "evaluate regenerate-bptt",
        "evaluate regenerate-bptt --failure-steps 0",
        "evaluate brainca-lander",
        "evaluate surgeon-ppo",
        "export regrow-bptt --out page.html",
        "export brainca-lander --out agent.onnx",
        "substrate",
        "substrate --height 1000 --generations 200",
        "demo",
    ):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            duration = time_once(functools.partial(main, line.split()))
        print_row(f"`nca {line}`", duration)
    for name, options in {"regenerate-bptt": {}, "brainca-lander": {"tissue": True, "every": 2}}.items():
        play = functools.partial(film, load(name), captions=True, **options)
        frames = play().frames
        print_row(f"a frame of `{name}`, rendered", measure_seconds(play) / len(frames))
        print_row("the same, encoded as GIF", measure_seconds(functools.partial(encode_gif, frames)) / len(frames))


def time_targets():
    print_header("`load_target`", "256×256", "4,000×3,000")
    for suffix, options in [("png", {}), ("jpg", {}), ("jpg", {"background": "black"})]:
        paths = [f"{width}.{suffix}" for width in (256, 4000)]
        for path, size in zip(paths, [(256, 256), (4000, 3000)], strict=True):
            Image.effect_mandelbrot(size, (-3, -2, 2, 2), 50).convert("RGB").save(path)
        print_row(
            suffix + " with a background" * bool(options),
            *(measure_seconds(functools.partial(load_target, path, **options)) for path in paths),
        )


def make_env_job(scale):
    env = gym.make_vec(SMALL_ID, 48, target_size=round(24 * scale**0.5), grid_size=round(32 * scale**0.5))
    actions = make_zero_action(env.action_space)
    return lambda: (env.reset(seed=0), [env.step(actions)[1] for _ in range(20)])


def make_rollout_job(scale):
    return make_growing_jobs(15 * scale**0.5, size=round(72 * scale**0.5))[2]


def make_tissue_job(scale):
    return make_tissue_jobs(64, region_size=round(8 * scale**0.5))[1]


def make_substrate_job(scale):
    side = round(200 * scale**0.5)
    return lambda: Substrate(side, side, seed=0).step(200)


def time_scaling():
    print_header("job", "time", "memory")
    for name, make in {
        "48 vector envs": make_env_job,
        "a `GrowingRule` gradient": make_rollout_job,
        "a BraiNCA gradient": make_tissue_job,
        "a substrate": make_substrate_job,
    }.items():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            base_size, large_size = pool.map(functools.partial(measure_added_megabytes, make, 0.1), (1, 10), 1)
        jobs = make(10), make(1)
        # Alternate the two sizes, so that contention affects both equally.
        time_ratio = np.median([np.divide(*map(measure_seconds, jobs)) for _ in range(5)])
        print(f"| {name} | {time_ratio:.1f}× | {large_size / base_size:.1f}× |", flush=True)


if __name__ == "__main__":
    groups = {
        group.__name__.removeprefix("time_"): group
        for group in (time_start, time_envs, time_views, time_policies, time_outputs, time_targets, time_scaling)
    }
    os.environ["PYTHONPATH"] = str(Path.cwd())
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for group in sys.argv[1:] or groups:
            groups[group]()
