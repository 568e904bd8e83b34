"""Compares four training signals on NCA/Grow-v0, as score against CPU time and against env steps.

python -m benchmarks.experiments.learning_methods [--seconds 60] [--target-size 12] [--out runs/learning-methods]

Each method is its recipe with the default settings, on one thread. A pilot run scales the recipe's length, and so its
learning rate schedule, to about `--seconds` of CPU time. Finished runs are cached in `--out`, next to the figure.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from nca_training import PeriodicEvaluation, evaluate, train

ENV_ID = "NCA/Grow-v0"
SEEDS = (0, 1, 2)
PILOT_SEED = 100
# A pilot run is doubled in length until it takes this fraction of the budget.
PILOT_FRACTION = 0.1
CURVE_POINTS = 15
CURVE_EPISODES = 8
FINAL_EPISODES = 32


class Method(NamedTuple):
    label: str
    recipe: str
    length_setting: str
    min_length: int
    color: str


METHODS = {
    "backpropagation": Method("backpropagation", "grow", "updates", 40, "#0072b2"),
    "ppo": Method("PPO, shaped reward", "grow-ppo", "steps", 65_536, "#009e73"),
    "twins": Method("TwinGradient, the env's reward", "regenerate-env-reward", "steps", 4096, "#e69f00"),
    "es": Method("ES, the final score", "grow-es", "generations", 10, "#cc3311"),
}


class TimedEvaluation(PeriodicEvaluation):
    """Records the training's CPU time at every update, without the time of the evaluations."""

    def on_start(self, run):
        super().on_start(run)
        self.seconds_by_step = {0: 0.0}
        self.curve = []
        self._seconds = 0.0
        self._resume_time = time.process_time()

    def on_progress(self, run, status):
        self._seconds += time.process_time() - self._resume_time
        self.seconds_by_step[run.done] = self._seconds
        super().on_progress(run, status)
        self._resume_time = time.process_time()

    def on_evaluation(self, run, step, metrics):
        self.curve.append({"progress": run.done / run.total, "seconds": self._seconds, "score": metrics["eval/score"]})


def run_method(method, length, seed, target_size, evaluation_count):
    timer = TimedEvaluation(evaluation_count, CURVE_EPISODES)
    settings = {"env": ENV_ID, "damage": (), "target_size": target_size, "seed": seed, method.length_setting: length}
    return train(method.recipe, device="cpu", progress=False, callbacks=[timer], **settings), timer


def estimate_length(method, seconds, target_size):
    """Return the length that takes `seconds`, at the speed of a pilot's second half, when the organism has grown."""
    length = method.min_length
    run_method(method, length, PILOT_SEED, target_size, 0)  # Compiles the kernels.
    while True:
        run, timer = run_method(method, length, PILOT_SEED, target_size, 0)
        steps, times = zip(*timer.seconds_by_step.items(), strict=True)
        if times[-1] >= PILOT_FRACTION * seconds:
            return round(seconds * run.total / 2 / (times[-1] - np.interp(run.total / 2, steps, times)))
        length *= 2


def measure_run(method, length, seed, target_size):
    run, timer = run_method(method, length, seed, target_size, CURVE_POINTS)
    score = evaluate(run.agent, episodes=FINAL_EPISODES, families=(), progress=False).result["score"]
    seconds = timer.seconds_by_step[run.done]
    return {"score": score, "seconds": seconds, "env_steps": run.results["env_steps"], "curve": timer.curve}


def load_or_compute(path, function, *args):
    """Return the JSON value at `path`. If there is none, first write `function(*args)` to it atomically."""
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        partial_path.write_text(json.dumps(function(*args)), "utf-8")
        partial_path.replace(path)
    return json.loads(path.read_text("utf-8"))


def plot_curves(results, title, path):
    """Draw each seed thinly, and the mean over seeds, at equal progress, in bold."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    time_axes, step_axes = figure.subplots(1, 2, sharey=True)
    for name, runs in results.items():
        progress, seconds, scores = (
            np.array([[point[key] for point in run["curve"]] for run in runs])
            for key in ("progress", "seconds", "score")
        )
        env_steps = progress * [[run["env_steps"]] for run in runs]
        for axes, costs in ((time_axes, seconds), (step_axes, env_steps)):
            axes.plot(costs.T, scores.T, color=METHODS[name].color, linewidth=0.7, alpha=0.5)
            axes.plot(costs.mean(0), scores.mean(0), color=METHODS[name].color, linewidth=2, label=METHODS[name].label)
    time_axes.set(xlabel="CPU time of training (s)", ylabel="score", ylim=(0, 1.02), xlim=(0, None))
    step_axes.set(xlabel="env steps", xscale="log")
    for axes in (time_axes, step_axes):
        axes.grid(alpha=0.25)
    figure.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def print_table(results, lengths):
    print("| method | length | CPU time | env steps | final score of each seed | mean |" + "\n|" + " --- |" * 6)
    for name, runs in results.items():
        seconds, env_steps, score = (np.mean([run[key] for run in runs]) for key in ("seconds", "env_steps", "score"))
        length = f"{lengths[name]:,} `{METHODS[name].length_setting}`"
        scores = ", ".join(f"{run['score']:.3f}" for run in runs)
        print(f"| {METHODS[name].label} | {length} | {seconds:.0f} s | {env_steps:,.0f} | {scores} | {score:.3f} |")


def compare_methods(names, seconds, target_size, output_directory):
    """Run what is not yet cached, print the table and return the figure's path."""
    directory = output_directory / f"size-{target_size}-seconds-{seconds:g}"
    directory.mkdir(parents=True, exist_ok=True)
    lengths, results = {}, {}
    for name in names:
        method = METHODS[name]
        lengths[name] = load_or_compute(directory / f"{name}.json", estimate_length, method, seconds, target_size)
        results[name] = [
            load_or_compute(directory / f"{name}-{seed}.json", measure_run, method, lengths[name], seed, target_size)
            for seed in SEEDS
        ]
    print_table(results, lengths)
    figure_path = directory / "learning-methods.png"
    plot_curves(results, f"{ENV_ID}, a gecko {target_size} cells across, {len(SEEDS)} seeds", figure_path)
    return figure_path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60, help="the CPU time of one run")
    parser.add_argument("--target-size", type=int, default=12, help="the registered size is 24")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning-methods"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(compare_methods(options.methods, options.seconds, options.target_size, options.out))
