import math

import pytest

from nca_policies import load
from nca_policies.serialization.agent_file import list_pretrained
from nca_training.recipes import RECIPES, format_command_line
from nca_training.recipes.cells import CellPPO
from nca_training.trainers.cells import CellTrainer

CELL_RECIPES = [name for name, recipe in RECIPES.items() if isinstance(recipe.settings, CellPPO)]


def make_trainer(recipe, **changes):
    return CellTrainer(RECIPES[recipe].settings.changed({"widths": 4, "grids": 2} | changes))


@pytest.mark.parametrize("name", CELL_RECIPES)
def test_pretrained_agent_was_trained_with_recipe_defaults(name):
    assert format_command_line(load(name).record.training["recipe"]) == f"nca train {name}"


def test_command_line_of_released_agent_restores_released_settings():
    path = list_pretrained()["regrow-ppo"].parent / "0.2" / "regrow-ppo.safetensors"
    command = format_command_line(load(path).record.training["recipe"])
    assert "--tries 4 --acting-fraction 1 --periods 44 8 --no-nested-periods" in command
    assert "--update-noise --max-distance --stray-probability 0" in command


@pytest.mark.parametrize(("progress_remaining", "expected"), [(1, (0.4, 1)), (0.5, (0.2, 2)), (0, (0.1, 4))])
def test_cell_trainer_schedules_are_geometric(progress_remaining, expected):
    trainer = make_trainer("regenerate-ppo", update_noise=(0.4, 0.1), max_distance=(1, 4))
    trainer._anneal(trainer.model, progress_remaining)
    assert (trainer.env.update_noise, trainer.env.max_distance) == pytest.approx(expected)


def test_cell_trainer_without_schedules_leaves_updates_unchanged():
    trainer = make_trainer("regenerate-ppo", update_noise=None, max_distance=None)
    trainer._anneal(trainer.model, 0.5)
    assert (trainer.env.update_noise, trainer.env.max_distance) == (0, math.inf)


@pytest.mark.parametrize("changes", [{"update_noise": (0.1,)}, {"max_distance": (0, 1)}, {"noise": (1, 2, 3)}])
def test_cell_trainer_rejects_invalid_schedule(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        make_trainer("regenerate-ppo", **changes)
