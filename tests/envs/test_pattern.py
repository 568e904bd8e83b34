import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import nca_envs  # noqa: F401


def test_pattern_reset_samples_new_noise():
    env = gym.make("NCA/Pattern-v0")
    first, second = env.reset(seed=0)[0], env.reset()[0]
    assert first.var() == pytest.approx(0.1, rel=0.1)
    assert (first != second).all()


def test_pattern_reward_accuracy_and_score_match_reference():
    labels = np.array([[0, 0, 0], [0, 1, 2]])
    env = gym.make("NCA/Pattern-v0", target=labels, channels=4)
    start, _ = env.reset(seed=0)

    def compute_cross_entropy(grid):
        return torch.nn.functional.cross_entropy(torch.tensor(grid[None, :3]), torch.tensor(labels[None])).item()

    majority_grid = np.eye(4, dtype=np.float32)[labels * 0].transpose(2, 0, 1)
    grid, reward, _, _, info = env.step(majority_grid - start)
    assert reward == pytest.approx(compute_cross_entropy(start) - compute_cross_entropy(majority_grid), abs=1e-6)
    assert (info["accuracy"], info["score"]) == (4 / 6, 0)
    info = env.step(np.eye(4, dtype=np.float32)[labels].transpose(2, 0, 1) - grid)[4]
    assert (info["accuracy"], info["score"]) == (1, 1)


def test_label_image_has_one_type_per_color(tmp_path):
    pixels = [[(9, 9, 9, 0), (255, 0, 0, 255), (7, 7, 7, 0)], [(0, 0, 255, 255), (255, 0, 0, 255), (0, 0, 0, 0)]]
    Image.fromarray(np.array(pixels, np.uint8)).save(tmp_path / "labels.png")
    env = gym.make("NCA/Pattern-v0", target=tmp_path / "labels.png")
    assert env.unwrapped.task.labels.tolist() == [[0, 1, 0], [2, 1, 0]]


@pytest.mark.parametrize("labels", [np.zeros((4, 4), int), np.arange(25).reshape(5, 5)])
def test_invalid_type_count_raises(labels):
    with pytest.raises(ValueError, match="number of types"):
        gym.make("NCA/Pattern-v0", target=labels)


@pytest.mark.parametrize("levels", [(0, 1, 2), (300, 301, 9000)])
def test_16_bit_label_image_keeps_labels_distinct(tmp_path, levels):
    labels = np.array([[0, 0, 1], [1, 2, 2], [0, 0, 0]])
    image = Image.fromarray(np.uint16(levels)[labels])
    image.save(tmp_path / "labels.png")
    for source in (image, tmp_path / "labels.png"):
        np.testing.assert_array_equal(gym.make("NCA/Pattern-v0", target=source).unwrapped.task.labels, labels)
