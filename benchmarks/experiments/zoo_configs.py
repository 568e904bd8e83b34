"""Trains and evaluates the configs in zoo/: python -m benchmarks.experiments.zoo_configs [ALGORITHM:ID ...] [--seed 0]

It requires `rl_zoo3`, and calls the entry point of `python -m rl_zoo3.train`. It prints one row of the table in
docs/results/rl-zoo.md per config, and exits with status 1 if any config does not outperform both baselines.
"""

import argparse
import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from rl_zoo3 import ALGOS
from rl_zoo3.train import train
from scipy import stats

from nca_policies.env_config import EnvConfig
from nca_training.evaluation import EVALUATION_SEED
from nca_training.evaluation.baselines import make_baseline
from nca_training.evaluation.returns import play_episodes
from nca_training.shipped import ZOO

DEFAULT_EPISODE_COUNT = 20
# The returns of these ids vary widely, with the path and with the damage.
EPISODE_COUNTS = {"NCA/Maze-v0": 100, "NCA/Regenerate-v0": 100}
HEADER = """\
| `--algo` | `--env` | seed | env steps | CPU time | untrained | doing nothing | trained | gain | score |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |"""


def read_configs():
    """Return every config, by its name `ALGORITHM:ID`."""
    return {
        f"{path.stem}:{env_id}": config
        for path in sorted(ZOO.glob("*.yml"))
        for env_id, config in yaml.safe_load(path.read_text(encoding="utf-8")).items()
    }


def train_model(algorithm, env_id, seed, *extra_arguments):
    """Run RL Zoo's training command, and return the final model that it saves and the command's CPU time in seconds."""
    with tempfile.TemporaryDirectory() as log_directory:
        argv = ["train", "--algo", algorithm, "--env", env_id, "--conf-file", str(ZOO / f"{algorithm}.yml")]
        argv += ["--gym-packages", "nca_envs", "--seed", str(seed), "--log-folder", log_directory, "--device", "cpu"]
        start_time = time.process_time()
        with mock.patch.object(sys, "argv", [*argv, *extra_arguments]), contextlib.redirect_stdout(io.StringIO()):
            train()
        seconds = time.process_time() - start_time
        (path,) = Path(log_directory).glob(f"*/*/{env_id.replace('/', '-')}.zip")
        return ALGOS[algorithm].load(path, device="cpu"), seconds


def compute_margin(values):
    """Return the half-width of the 95% t-interval of the mean of `values`."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def format_number(value, scale):
    """Format `value` with the precision that suits returns of magnitude `scale`."""
    decimal_count = 0 if scale >= 100 else 1 if scale >= 5 else 3
    return f"{value:z,.{decimal_count}f}".replace("-", "−")


def measure_config(name, seed):
    """Return the table row of the config `name`, and whether its gain over each baseline exceeds its 95% margin."""
    algorithm, env_id = name.split(":")
    untrained_model, _ = train_model(algorithm, env_id, seed, "--hyperparams", "n_timesteps:0")
    model, seconds = train_model(algorithm, env_id, seed)

    env_kwargs = read_configs()[name].get("env_kwargs", {})
    env_kwargs.pop("max_episode_steps", None)  # A shorter time limit is for training only.
    env_config = EnvConfig(env_id, env_kwargs)
    episode_seeds = range(EVALUATION_SEED, EVALUATION_SEED + EPISODE_COUNTS.get(env_id, DEFAULT_EPISODE_COUNT))
    agents = untrained_model, make_baseline("do-nothing", env_config.make_env(), seed), model
    metrics = [play_episodes(agent, env_config, episode_seeds) for agent in agents]
    returns = np.array([agent_metrics["return"] for agent_metrics in metrics])
    gains = returns[-1] - returns[:-1]
    min_gains = min(gains, key=np.mean)

    scale = np.abs(returns.mean(1)).max()
    cells = [f"`{algorithm}`", f"`{env_id}`", str(seed), f"{model.num_timesteps:,}", f"{seconds:.0f} s"]
    cells += [format_number(mean, scale) for mean in returns.mean(1)]
    cells.append(f"{format_number(min_gains.mean(), scale)} ± {format_number(compute_margin(min_gains), scale)}")
    cells.append(format_number(np.mean(metrics[-1]["score"]), 1) if "score" in metrics[-1] else "")
    return f"| {' | '.join(cells)} |", all(gain.mean() > compute_margin(gain) for gain in gains)


def main():
    config_names = list(read_configs())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=config_names, metavar="ALGORITHM:ID", help="default: every config")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(HEADER)
    failed_names = []
    for name in options.names or config_names:
        row, has_learned = measure_config(name, options.seed)
        print(row, flush=True)
        if not has_learned:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"no significant gain over both baselines: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
