"""Runs the snippets of the README and the manual, with training and evaluation cut short."""

import dataclasses
import re
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

import nca_training
from nca_envs.morphogenesis import target
from nca_envs.morphogenesis.image_reader import read_image
from nca_policies import GrowingRule, save
from nca_training.cli import commands
from nca_training.cli.train import Train
from nca_training.leaderboard import protocol
from nca_training.sweep.plan import make_plan

ROOT = Path(__file__).parents[1]
GUIDES = ROOT / "docs" / "guides"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHORT_SETTINGS = {"updates": 2, "steps": 1, "episodes": 1, "stability_steps": 2, "generations": 2, "lesions": 1}
SHORT_SETTINGS |= {"seconds": 0.01, "envs": 2, "n_steps": 8, "batch_size": 4, "grids": 2, "failure_steps": 2}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def find_commands(page):
    return re.findall("^nca (.*)", "".join(find_code_blocks(page, "sh")), re.M)


def parametrize_pages(predicate):
    pages = [page for page in PAGES if predicate(page)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: f"{page.parent.name}/{page.stem}")


def get_short_settings(settings):
    return {key: value for key, value in SHORT_SETTINGS.items() if hasattr(settings, key)}


@pytest.fixture(autouse=True)
def short_training(tmp_path, monkeypatch):
    """Run in an empty directory, and stop all training after one or two updates."""
    learn, train = OnPolicyAlgorithm.learn, nca_training.train

    def learn_briefly(model, total_timesteps, *args, **kwargs):
        if model.n_steps > 64:
            model.n_epochs, model.n_steps = 1, 64
            model._setup_model()
        return learn(model, model.n_steps * model.n_envs, *args, **kwargs)

    def train_briefly(recipe, **settings):
        return train(recipe, **settings | get_short_settings(nca_training.RECIPES[recipe].settings))

    def evaluate_briefly(agent, **kwargs):
        return evaluate(
            agent, **kwargs | {key: SHORT_SETTINGS[key] for key in ("episodes", "stability_steps", "failure_steps")}
        )

    evaluate = nca_training.evaluate
    monkeypatch.setattr(nca_training, "evaluate", evaluate_briefly)
    monkeypatch.setattr(OnPolicyAlgorithm, "learn", learn_briefly)
    monkeypatch.setattr(nca_training, "train", train_briefly)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    image = read_image(Path(target.__file__).with_name("targets") / "starfish.png")
    image.save("my.png"), image.save("lizard.png")
    Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB").save("drawing.jpg")
    np.savez("lizard.npz", w1=np.zeros((48, 2)), b1=np.zeros(2), w2=np.zeros((2, 16)), b2=np.zeros(16))


# The tutorial is run whole, as a notebook, with the examples.
@pytest.mark.slow
@parametrize_pages(lambda page: find_code_blocks(page, "python") and page.stem != "tutorial")
def test_python_snippets_run(page):
    exec("\n".join(find_code_blocks(page, "python")), {"__name__": "__main__"})


@pytest.mark.slow
@parametrize_pages(find_commands)
def test_command_snippets_run(page, monkeypatch):
    """Sweeps, studies, `verify` and `--resume` are only parsed: their own tests run them."""
    monkeypatch.setattr(protocol, "EPISODES_PER_FAMILY", 1)
    if "my_module" in page.read_text("utf-8"):
        monkeypatch.setitem(sys.modules, "my_module", module := types.ModuleType("my_module"))
        with monkeypatch.context() as patch:
            patch.setattr(nca_training, "train", lambda *_, **__: types.SimpleNamespace(agent=None))
            patch.setattr(nca_training, "evaluate", lambda *_, **__: types.SimpleNamespace(result={"mean_score": 0}))
            exec("\n".join(find_code_blocks(GUIDES / "extending.md", "python")), vars(module))
    for line in find_commands(page):
        words = shlex.split(line, comments=True)
        command = commands.parse_command(words)
        if "runs/first" in line and "--out" not in line and not Path("runs/first").exists():
            save(GrowingRule(), "runs/first/agent.safetensors", env="NCA/Regenerate-v0")
        if {"sweep", "--study", "verify", "--resume"} & set(words):
            continue
        if isinstance(command, Train):
            short = get_short_settings(command.job.settings)
            command = Train(dataclasses.replace(command.job, settings=command.job.settings.changed(short)))
        else:
            short = get_short_settings(command)
            command = dataclasses.replace(command, **short)
        command.run(commands.get_explicit_options(words) | set(short))


def test_sweep_file_plans_twelve_runs():
    Path("sweep.toml").write_text(find_code_blocks(GUIDES / "sweeps.md", "toml")[0], encoding="utf-8")
    assert len(make_plan("sweep.toml", {}).runs()) == 12


def test_readme_links_resolve():
    """The manual's links are checked when it is built."""
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    for name, anchor in links:
        assert (ROOT / name).exists()
        if anchor:
            headings = re.findall("^#+ (.*)", (ROOT / name).read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
