import numpy as np
import pytest
import torch

from nca_training import evaluate, train
from nca_training.task_losses.maze import compute_path_loss


def test_path_loss_matches_hand_computed_value():
    targets = torch.tensor([[[[1.0, -1.0, 0.0]]]])
    states = torch.tensor([[[[0.5, 0.0, 0.0]], [[-3.0, 1.0, 0.0]]]])
    path_term, off_path_term, overflow_term = 4 * 0.5**2, 1, (3 - 1) / 2
    assert compute_path_loss(states, targets).tolist() == [(path_term + off_path_term + overflow_term) / 2]


@pytest.mark.slow
def test_maze_recipe_records_env_without_training_damage_or_noise():
    rule = train("maze", maze_size=5, updates=2, progress=False).agent
    task = rule.record.make_env().unwrapped.task
    assert (task.maze_size, task.damage, task.physics.state_noise) == (5, (), 0)
    assert rule.physics.state_noise == 0
    assert rule.record.trained_on == ["disc"]


@pytest.mark.slow
def test_maze_recipe_reduces_loss():
    losses = [row["loss"] for row in train("maze", maze_size=5, updates=200, progress=False).history]
    assert np.mean(losses[-20:]) < 0.5 * np.mean(losses[:20])


@pytest.mark.slow
@pytest.mark.parametrize("kwargs", [{"maze_size": 59}, {"maze_size": 31, "move_endpoint": True, "damage": "disc"}])
def test_pretrained_rule_solves_larger_mazes(kwargs):
    result = evaluate("maze-bptt", episodes=4, families=(), progress=False, **kwargs).result
    assert result["mean_solved"] == 1
