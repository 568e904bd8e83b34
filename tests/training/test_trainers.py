from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nca_policies import GridPolicy, load
from nca_policies.soap import Soap
from nca_training import evaluate, train
from nca_training.callbacks import TensorBoardCallback
from nca_training.cli import main
from nca_training.recipes import RECIPES
from nca_training.recipes.cells import CellPPO
from nca_training.recipes.control import Control
from tests.training.conftest import have_equal_weights

CUSTOM_MODULE = "tests.training.own_parts"
QUICK = "--episodes 4 --no-probes --json"


@pytest.mark.slow
def test_train_regenerate_learns_and_stores_target(nca, logged):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(2, 2, 3), dtype=np.uint8)).save("my picture.png")
    nca("train regenerate --target 'my picture.png' --target-size 8 --updates 400 --out run")
    Path("my picture.png").unlink()
    result = nca(f"evaluate run {QUICK}")
    assert result["score"] > 0.7
    assert [family["role"] for family in result["families"].values()][:1] == ["trained"]
    assert {"train/loss", "pool", "episode"} <= logged("run")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["grow", "persist", "regrow"])
def test_train_growth_recipe_learns_deterministically(nca, recipe):
    for out in ("a", "b"):
        nca(
            f"train {recipe} --target starfish --target-size 8 --grid-size 12 --rollout 12 20 --updates 150 --out {out}"
        )
    assert have_equal_weights("a", "b")
    rule = load("a")
    task = rule.record.make_env().unwrapped.task
    seed = torch.from_numpy(task.start_grid("seed"))[None]
    grown = rule.rollout(seed, 20, generator=torch.Generator().manual_seed(0))[0, :4].detach().numpy()
    assert np.square(grown - task.target).mean() < 0.5 * np.square(task.target).mean()


@pytest.mark.slow
@pytest.mark.parametrize("rule", [f"{CUSTOM_MODULE}:Convolution", f"{CUSTOM_MODULE}:Patch", "brainca"])
def test_train_other_rules_learn_with_custom_damage(nca, rule):
    env_settings = {
        "target": np.ones((5, 5, 3)),
        "target_size": 5,
        "grid_size": 5,
        "damage": f"{CUSTOM_MODULE}:top_third",
    }
    run = train(
        "grow", rule=rule, **env_settings, rollout=(16, 24), restart_share=0.3, updates=120, out="run", progress=False
    )
    # The seed alone leaves 99% of an empty grid's error.
    assert np.mean([row["residual"] for row in run.history[-10:]]) < 0.5
    result = nca(f"evaluate run {QUICK} " + ("" if rule == "brainca" else f"--rule {rule}"))
    assert result["score"] == evaluate(run, episodes=4, probes=False).result["score"]
    assert result["trained_on"] == [f"{CUSTOM_MODULE}:top_third"]
    assert result["families"]["vertical"]["role"] == "unknown"


@pytest.mark.slow
def test_train_excessive_learning_rate_triggers_rollback(nca):
    nca("train grow --target-size 6 --rollout 8 12 --learning-rate 2 --updates 500 --out run")
    assert load("run").record.training["rescues"] > 0
    assert all(parameter.isfinite().all() for parameter in load("run").parameters())


def test_soap_matches_adam_before_refresh_and_beats_it_when_ill_conditioned():
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(8, 8)).Q * torch.logspace(0, -0.75, 8) for _ in range(2))
    solution = torch.randn(8, 8)

    def fit(optimizer_class, steps):
        weight = torch.zeros(8, 8, requires_grad=True)
        optimizer = optimizer_class([weight], lr=0.05, betas=(0.9, 0.99))
        for _ in range(steps):
            optimizer.zero_grad()
            (left.T @ (weight - solution) @ right).square().sum().backward()
            optimizer.step()
        return weight.detach()

    torch.testing.assert_close(fit(Soap, 10), fit(torch.optim.Adam, 10), rtol=0, atol=1e-4)
    assert (fit(Soap, 300) - solution).norm() < 0.3 * (fit(torch.optim.Adam, 300) - solution).norm()


@pytest.mark.slow
def test_train_pattern_generalizes_to_new_initial_states(nca, logged):
    Image.fromarray(np.uint8([[0, 0, 0, 0], [0, 99, 99, 0], [0, 200, 200, 0], [0, 0, 0, 0]])).save("types.png")
    nca("train pattern --target types.png --episodes 600 --out run")
    assert load("run").record.training["reached"]
    assert nca("evaluate run --json")["mean_accuracy"] > 0.97
    assert {"train/accuracy", "episode"} <= logged("run")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if isinstance(recipe.settings, Control)])
def test_train_control_recipe_records_env(nca, logged, name):
    sizes = "--steps 1024 --envs 2 --n-steps 64 --batch-size 64 --epochs 1 --small-size 2 --region-size 3"
    nca(f"train {name} {sizes} --out run")
    recipe, policy = RECIPES[name].settings, load("run")
    assert (policy.record.env_id, policy.record.hidden, policy.record.training["done"]) == (
        recipe.env,
        [*recipe.hide],
        1024,
    )
    assert {"rollout/ep_rew_mean", "train/value_loss"} <= logged("run")
    if recipe.policy not in ("mlp", "steward", "surgeon"):
        assert policy.tissue.cells == 9 * getattr(policy.action_space, "n", 10)
        assert "tissue/fire_map" in logged("run")
        assert (policy.tissue.wiring is not None) == ("long-range" in name)
    assert len(nca("evaluate run --episodes 2 --json")["per_episode"]["return"]) == 2


@pytest.mark.slow
def test_train_grow_ppo_learns_without_coordinates(nca, logged):
    nca(
        "train grow-ppo --target starfish --target-size 5 --grid-size 7 --widths 48 --steps 1500000 "
        "--episode-steps 24 --learning-rate 3e-3 --out run"
    )
    assert nca(f"evaluate run {QUICK} --families disc")["score"] > 0.5
    assert {"nca/score", "nca/film_score", "episode", "train/approx_kl"} <= logged("run")


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if isinstance(recipe.settings, CellPPO)])
def test_train_cell_recipe_saves_rule_for_registered_env(nca, name):
    nca(f"train {name} --steps 1 --grids 2 --widths 4 --out run")
    rule, registered = (
        load("run"),
        gym.make(RECIPES[name].settings.env, **{"morphogen": True} if "morphogen" in name else {}),
    )
    env = rule.record.make_env()
    assert (env.observation_space, env.spec.max_episode_steps) == (
        registered.observation_space,
        registered.spec.max_episode_steps,
    )
    assert rule.predict(env.reset()[0])[0] in registered.action_space
    assert getattr(env.unwrapped.task, "wound_step", 0) == getattr(registered.unwrapped.task, "wound_step", 0)


def test_tensorboard_callback_logs_metrics_and_images(tmp_path, logged):
    env = make_vec_env("NCA/Regenerate-v0", env_kwargs={"target_size": 6, "grid_size": 8})
    with pytest.raises(ValueError, match="tensorboard_log"):
        PPO(GridPolicy, env, n_steps=64).learn(1, TensorBoardCallback())
    PPO(GridPolicy, env, n_steps=64, n_epochs=1, tensorboard_log=tmp_path).learn(128, TensorBoardCallback())
    assert {"nca/score", "nca/recovery", "episode", "rollout/ep_rew_mean"} <= logged(tmp_path / "PPO_1")
    assert len(list((tmp_path / "PPO_1").iterdir())) == 1  # TensorBoard follows only a directory's newest file.


def test_tensorboard_callback_off_policy_films_first_and_last_step(tmp_path):
    env = gym.make("NCA/Substrate-v0", size=16, founders=0.3, max_episode_steps=5)
    model = SAC("MlpPolicy", env, buffer_size=100, learning_starts=1000, tensorboard_log=tmp_path)
    model.learn(250, TensorBoardCallback(every=1))
    log = EventAccumulator(str(tmp_path / "SAC_1"), {"images": 0}).Reload()
    assert [image.step for image in log.Images("episode")] == [1, 250]
    assert log.Scalars("nca/score")


def test_train_opaque_target_warns_unless_background_is_set(nca, capsys):
    drawing = Image.new("RGB", (12, 12), "white")
    drawing.paste("red", (2, 2, 8, 10))
    drawing.save("drawing.bmp")
    for out, option in (("kept", ""), ("gone", "--background white")):
        main(f"train grow --target drawing.bmp --target-size 12 --updates 1 --out {out} {option}".split())
        assert ("every cell of it will be alive" in capsys.readouterr().err) == (out == "kept")
        assert load(out).record.make_env().unwrapped.task.target[3].sum() == (144 if out == "kept" else 48)
        assert Path(out, "target.png").exists()
