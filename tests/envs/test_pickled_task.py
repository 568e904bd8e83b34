"""A `GridPolicy` zip pickles the task of its rule, so a task that 2df546c pickled must stay usable."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np

from nca_envs import AnyRotation

FIXTURE = Path(__file__).parents[1] / "fixtures" / "task-2df546c.pickle"


def test_released_task_pickle_draws_same_episode():
    task, expected_target, expected_mask = pickle.loads(FIXTURE.read_bytes())
    rng = np.random.default_rng(0)
    assert isinstance(task.objective, AnyRotation)
    np.testing.assert_allclose(task.draw(rng).target, expected_target, atol=1e-6)
    np.testing.assert_array_equal(task.draw_wound(["disc"], task.target, rng), expected_mask)
    assert gym.make(task.spec()).reset(seed=0)[0].shape == (4, 10, 10)
