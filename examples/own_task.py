"""A custom task: each inked cell classifies the 8×8 digit that it is part of, from its neighbors' states only.

It follows Randazzo and others, "Self-classifying MNIST Digits" (Distill, 2020), on scikit-learn's copy of the UCI
digits (Alpaydin and Kaynak). Run it with `python examples/own_task.py`, after `pip install scikit-learn`.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from nca_envs import CrossEntropy, FixedMaskPhysics, Setup, Task
from nca_training import evaluate, train

INK_THRESHOLD = 0.1


class Digits(Task):
    shape = (20, 8, 8)  # A logit for each of the ten digits, and ten hidden channels.
    input_channels = 1  # The cell's own pixel, which it can read but not change.
    physics = FixedMaskPhysics(fire_rate=0.5)  # A cell is alive if its input is positive.
    objective = CrossEntropy()
    episode_steps = 24

    def __init__(self, images, labels):
        self.images = np.where(images / 16 > INK_THRESHOLD, images / 16, 0)
        self.labels = labels

    def draw(self, rng):
        index = rng.integers(len(self.images))
        image = self.images[index]
        target = np.zeros((10, 8, 8))
        target[self.labels[index]] = image > 0  # Blank cells have no target, and do not count.
        return Setup(grid=np.zeros(self.shape), target=target, inputs=image[None])


digits = load_digits()
images, test_images, labels, test_labels = train_test_split(digits.images, digits.target, random_state=0)

# With restart_share=1, every rollout starts on a fresh digit.
run = train("grow", task=Digits(images, labels), batch_size=16, rollout=(18, 26), restart_share=1, updates=1000)

report = evaluate(run.agent, env=Digits(test_images, test_labels), episodes=1000)
print(f"On the test digits, {report.result['mean_accuracy']:.1%} of the inked cells are correct.")
