"""The settings that recipes share: the optimizer, the fire rate, and those of any grid env."""

import dataclasses
import functools

import pytest
import torch

from nca_policies import Soap, load
from nca_training import train
from nca_training.recipes import RECIPES, Recipe
from nca_training.recipes.backpropagation import TaskBackpropagation
from nca_training.recipes.base import Picture
from nca_training.trainers.task_setup import make_task
from tests.training.test_graphed_update import RecordProgress

TINY = {
    "grow": {"target_size": 6, "rollout": (2, 3), "pool_size": 4, "updates": 4},
    "pattern": {"episodes": 2, "channels": 4},
    "grow-ppo": {"target_size": 6, "steps": 1, "grids": 2, "widths": 4},
    "regenerate-env-reward": {"target_size": 6, "steps": 128, "widths": 4},
    "lander-mlp": {"steps": 16, "envs": 2, "n_steps": 8, "batch_size": 16, "epochs": 1},
}


def get_optimizer(run):
    return getattr(run.trainer, "optimizer", None) or run.trainer.agent.optimizer


@pytest.mark.parametrize("recipe", TINY)
def test_train_uses_optimizer_setting(recipe):
    run = train(recipe, **TINY[recipe], optimizer="adamw", optimizer_settings=["weight_decay=0.25"], progress=False)
    assert type(get_optimizer(run)) is torch.optim.AdamW
    assert get_optimizer(run).param_groups[0]["weight_decay"] == 0.25
    assert get_optimizer(run).state


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("SOAP", Soap),
        ("torch.optim:RMSprop", torch.optim.RMSprop),
        (torch.optim.Adam, torch.optim.Adam),
        (functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.SGD),
    ],
)
def test_train_resumes_exactly_with_any_optimizer(tmp_path, source, expected):
    settings = TINY["grow"] | {"optimizer": source, "progress": False}
    whole = train("grow", **settings)
    assert type(get_optimizer(whole)) is expected
    with pytest.raises(KeyboardInterrupt):
        train("grow", **settings, out=tmp_path, checkpoint_seconds=0, callbacks=[RecordProgress(stop_at=2)])
    resumed = train("grow", **settings, resume=tmp_path)
    torch.testing.assert_close(resumed.agent.state_dict(), whole.agent.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"optimizer": "adma"}, "`optimizer`.*'adma'"),
        ({"optimizer": torch.nn.Linear}, "subclass of torch.optim.Optimizer"),
        ({"optimizer": "lbfgs"}, "without a closure"),
        ({"optimizer_settings": {"lr": 1}}, "set `learning_rate`"),
        ({"optimizer_settings": {"momentum": 1}}, "momentum"),
        ({"fire_rate": 0}, "fire_rate"),
    ],
)
def test_train_invalid_optimizer_or_fire_rate_raises(settings, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        train("grow", **TINY["grow"], **settings, progress=False)


@pytest.mark.parametrize("recipe", ["grow", "grow-ppo", "regenerate-env-reward"])
def test_train_fire_rate_reaches_training_and_agent_file(tmp_path, recipe):
    run = train(recipe, **TINY[recipe], fire_rate=0.8, out=tmp_path, progress=False)
    assert run.trainer.task.physics.fire_rate == 0.8
    assert load(tmp_path).record.make_env().unwrapped.task.physics.fire_rate == 0.8


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizedSettings(TaskBackpropagation):
    size: int = 36

    def get_env_kwargs(self):
        return {"grid_size": self.size}


def test_train_recipe_of_any_grid_env_resumes_with_default_loss_reference(monkeypatch, tmp_path):
    settings = SizedSettings(loss="nca_training:DefaultLoss", channels=6, rollout=(2, 3), pool_size=4, updates=3)
    monkeypatch.setitem(RECIPES, "sized", Recipe("", settings))
    with pytest.raises(KeyboardInterrupt):
        train("sized", size=28, out=tmp_path, checkpoint_seconds=0, callbacks=[RecordProgress(stop_at=2)])
    run = train("sized", resume=tmp_path, progress=False)
    assert run.agent.record.make_env().observation_space.shape == (6, 28, 28)


def test_train_uses_recipe_default_loss_unless_loss_is_set(monkeypatch):
    class OwnLoss(SizedSettings):
        def make_default_loss(self, task):
            return lambda states, targets: 0 * states.sum((1, 2, 3)) + task.shape[1]

    monkeypatch.setitem(RECIPES, "own", Recipe("", OwnLoss(rollout=(2, 3), pool_size=4, updates=1)))
    assert train("own", progress=False).history[0]["loss"] == 36
    assert train("own", loss="nca_training:DefaultLoss", progress=False).history[0]["loss"] < 2


def test_make_task_rejects_env_without_grid():
    with pytest.raises(ValueError, match="id of a grid env"):
        make_task(TaskBackpropagation(env="CartPole-v1"))


def test_make_task_rejects_image_setting_for_env_without_image():
    class AnyGrid(Picture):
        accepts_any_grid_env = True

    assert make_task(AnyGrid(env="NCA/Pattern-v0"))[1].env_id == "NCA/Pattern-v0"
    with pytest.raises(ValueError, match="`target_size` must be omitted"):
        make_task(AnyGrid(env="NCA/Pattern-v0", target_size=8))
