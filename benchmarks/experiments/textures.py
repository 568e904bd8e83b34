"""Reproduces the texture results: python -m benchmarks.experiments.textures controls | train | figure

`controls` scores degraded copies of each target. `train` trains the stock recipe, unless its run exists, and evaluates
it. `figure` draws those runs. The photographs are scikit-image's, under CC0.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import skimage.data
from PIL import Image
from scipy.ndimage import gaussian_filter

from nca_envs import TextureTask
from nca_policies import load
from nca_training import evaluate, train

BUILT_IN = ("mosaic", "spots", "stripes", "weave")
PHOTOGRAPHS = ("brick", "grass", "gravel")
CROP_COUNT = 100
# The env's episodes, and those on a grid twice as wide that last ten times as long: the episode count and env kwargs.
CONDITIONS = {"id": (100, {}), "wide and long": (8, {"grid_size": 96, "max_episode_steps": 1280})}
FIGURE_GRID_SIZE = 128


def get_target(name):
    return Path(skimage.data.data_dir, f"{name}.png") if name in PHOTOGRAPHS else name


def sample_crops(image, rng):
    corners = rng.integers(np.subtract(image.shape[1:], 47), size=(CROP_COUNT, 2))
    return np.array([image[:, y : y + 48, x : x + 48] for y, x in corners])


def make_controls(task, rng):
    crops = sample_crops(task.image, rng)
    phases = np.exp(1j * np.angle(np.fft.fft2(rng.random((CROP_COUNT, 1, 48, 48)))))
    return {
        "crop": crops,
        "noise": np.array([task.draw(rng).grid for _ in crops]),
        "flat": np.ones_like(crops) * crops.mean((2, 3), keepdims=True),
        "shuffled": rng.permutation(crops.reshape(CROP_COUNT, 3, -1), axis=2).reshape(crops.shape),
        "blur 1": sample_crops(gaussian_filter(task.image, (0, 1, 1)), rng),
        "blur 2": sample_crops(gaussian_filter(task.image, (0, 2, 2)), rng),
        "random phases": np.fft.ifft2(np.fft.fft2(crops) * phases).real,
    }


def print_controls(name):
    task = TextureTask(target=get_target(name))
    controls = make_controls(task, np.random.default_rng(1))
    scores = {key: task.objective.figures(grids, grids)["score"].mean() for key, grids in controls.items()}
    print(name, *(f"{key} {score:.2f}" for key, score in scores.items()), sep=" | ")


def train_and_evaluate(name, seed, run_directory):
    if not run_directory.exists():
        start_time = time.process_time()
        train("texture", target=get_target(name), seed=seed, device="cpu", out=run_directory, progress=False)
        print(f"{name}, seed {seed}: {time.process_time() - start_time:.0f} s of CPU")
    for condition, (episodes, env_kwargs) in CONDITIONS.items():
        report = evaluate(run_directory, episodes=episodes, families=(), probes=False, progress=False, **env_kwargs)
        scores = np.array(report.result["per_episode"]["score"])
        summary = f"score {scores.mean():.3f}, minimum {scores.min():.2f}, {(scores < 0.5).sum()} of {episodes} failed"
        print(f"{name}, seed {seed}, {condition}: {summary}", flush=True)


def draw_row(run_directory):
    """Return the target, and one episode before its damage, after it, and at its end."""
    rule = load(run_directory / "agent.safetensors")
    env = gym.make("NCA/Texture-v0", target=rule.record.env_kwargs["target"], grid_size=FIGURE_GRID_SIZE)
    observation, _ = env.reset(seed=0)
    images = [env.unwrapped.task.target]
    for step in range(1, 129):
        observation = env.step(rule.predict(observation)[0])[0]
        if step in (63, 64, 128):
            images.append(observation[:3])
    return np.concatenate([np.pad(image, ((0, 0), (2, 2), (2, 2)), constant_values=1) for image in images], 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["controls", "train", "figure"])
    parser.add_argument("--targets", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=Path, default=Path("runs/textures"))
    options = parser.parse_args()

    default_targets = (*BUILT_IN, *PHOTOGRAPHS) if options.command == "controls" else ("mosaic", *PHOTOGRAPHS)
    directories = {name: options.runs / f"{name}-seed{options.seed}" for name in options.targets or default_targets}
    if options.command == "figure":
        figure = np.concatenate([draw_row(directory) for directory in directories.values()], 1)
        pixels = (255 * figure.clip(0, 1)).round().astype(np.uint8).transpose(1, 2, 0)
        Image.fromarray(pixels.repeat(2, 0).repeat(2, 1)).save(options.runs / "textures.png", optimize=True)
    for name, directory in directories.items():
        if options.command == "controls":
            print_controls(name)
        elif options.command == "train":
            train_and_evaluate(name, options.seed, directory)
