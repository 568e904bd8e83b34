"""`train`, `evaluate` and `film`, through the public API."""

import functools
import json
import random
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy

from nca_envs import CellVecEnv, load_target
from nca_policies import BraiNCAPolicy, CellRule, GrowingRule, load
from nca_training import Callback, DefaultLoss, TrainingFailedError, evaluate, film, train
from tests.envs.custom_task import Signs
from tests.training.own_parts import Convolution, Patch, top_third

SMALL = {"target_size": 6, "rollout": (6, 10), "pool_size": 8, "progress": False}
CONTROL = {"env": "CartPole-v1", "steps": 256, "envs": 2, "n_steps": 64, "batch_size": 64, "epochs": 1}
EVALUATION_KWARGS = {"episodes": 2, "probes": False, "progress": False}


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")  # Otherwise SDL may warn that there is no display.


def flatten_weights(agent):
    return torch.cat([parameter.flatten() for parameter in agent.parameters()])


class StopAt(Callback):
    def __init__(self, done):
        self.done = done

    def on_progress(self, run, status):
        if run.done >= self.done:
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("regenerate", SMALL | {"updates": 3}),
        ("pattern", {"episodes": 3}),
        ("grow-ppo", {"target_size": 6, "widths": 8, "steps": 1, "grids": 2}),
        ("lander", CONTROL | {"region_size": 2}),
    ],
)
def test_train_without_out_has_no_side_effects(recipe, settings, capfd):
    def get_rng_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002

    initial_states = get_rng_states()
    run = train(recipe, **settings | {"progress": False})
    report, episode_film = evaluate(run.agent, **EVALUATION_KWARGS), film(run.agent, every=16)
    assert get_rng_states() == initial_states
    assert not list(Path().iterdir())
    assert capfd.readouterr() == ("", "")
    assert run.history
    assert all(np.isfinite(row["loss"]) for row in run.history)
    assert run.history[-1]["step"] == run.done
    assert "<img" in run._repr_html_()
    assert "<table" in report._repr_html_()
    assert "image/gif" in episode_film._repr_html_()

    torch.rand(3)
    repeated_run = train(recipe, **settings | {"progress": False, "out": "run"})
    assert type(load("run")) is type(run.agent)
    assert torch.equal(flatten_weights(load("run")), flatten_weights(run.agent))
    assert evaluate(repeated_run, **EVALUATION_KWARGS).rows == report.rows == evaluate("run", **EVALUATION_KWARGS).rows


def test_train_target_accepts_path_image_or_array():
    pixels = np.random.default_rng(0).integers(256, size=(6, 6, 3), dtype=np.uint8)
    Image.fromarray(pixels).save("my.png")
    sources = "my.png", Path("my.png"), Image.fromarray(pixels), pixels, load_target(pixels, 6)
    first, *others = (flatten_weights(train("grow", target=source, updates=2, **SMALL).agent) for source in sources)
    assert all(torch.equal(first, other) for other in others)


def test_train_minimizes_custom_loss():
    shapes = set()

    def compute_red_loss(states, targets):
        shapes.add((states.shape, targets.shape))
        return (states[:, :4] - targets * torch.tensor([1, 0, 0, 1]).view(4, 1, 1)).square().mean((1, 2, 3))

    run = train("persist", target=np.ones((6, 6, 3)), start="target", loss=compute_red_loss, updates=80, **SMALL)
    red, green = film(run.agent, max_episode_steps=10).states[-1, :2, 5:9, 5:9].mean((1, 2))
    assert shapes == {((4, 16, 14, 14), (4, 4, 14, 14))}
    assert red > 0.8
    assert green < 0.4


def test_default_loss_matches_hand_computed_value():
    states = torch.tensor([0.5, 0.5, 0.5, 0.5, 3.0]).view(1, 5, 1, 1)
    assert DefaultLoss(power=0.5)(states, torch.ones(1, 4, 1, 1)).item() == pytest.approx(0.251**0.5 + 2 / 5)


@pytest.mark.parametrize(
    ("rule", "settings", "expected_type"),
    [
        (Patch, {}, Patch),
        (functools.partial(GrowingRule, hidden=5), {}, GrowingRule),
        (GrowingRule(hidden=5), {}, GrowingRule),
        (CellRule, {"active_channels": 5}, CellRule),
    ],
)
def test_train_rule_accepts_class_or_instance(rule, settings, expected_type):
    agent = train("grow", rule=rule, rule_settings=settings, updates=2, **SMALL).agent
    assert type(agent) is expected_type
    assert agent is not rule
    assert settings.items() <= agent.settings().items()


def test_train_warm_start_accumulates_trained_on():
    pretrained = load("regenerate-bptt")
    before = flatten_weights(pretrained).clone()
    agent = train("regenerate", rule=pretrained, damage="central", updates=2, progress=False).agent
    assert torch.equal(flatten_weights(pretrained), before)
    assert 0 < (flatten_weights(agent) - before).abs().max() < 0.01
    assert agent.record.trained_on == ["disc", "edge", "central"]
    assert pretrained.record.trained_on == ["disc", "edge"]


@pytest.mark.slow
def test_train_custom_task_learns_resumes_and_evaluates(logged):
    settings = {"task": Signs, "updates": 150, "rollout": (8, 12), "restart_share": 0.5, "progress": False}
    uninterrupted = train("grow", **settings)
    assert evaluate(uninterrupted.agent, **EVALUATION_KWARGS).result["mean_score"] > 0.7

    with pytest.raises(KeyboardInterrupt):
        train("grow", **settings, out="run", checkpoint_seconds=0, callbacks=[StopAt(20)])
    with pytest.raises(ValueError, match="pass `task` again"):
        train("grow", resume="run")
    resumed = train("grow", resume="run", task=Signs(), progress=False)
    assert torch.equal(flatten_weights(resumed.agent), flatten_weights(uninterrupted.agent))
    assert resumed.history == uninterrupted.history
    assert {"train/loss", "pool", "episode"} <= logged("run")

    with pytest.raises(ValueError, match="custom task"):
        evaluate("run")
    assert (
        evaluate("run", env="tests.envs.custom_task:Signs", **EVALUATION_KWARGS).rows
        == evaluate(uninterrupted, **EVALUATION_KWARGS).rows
    )
    assert film(load("run"), env=Signs()).states.shape == (13, 3, 4, 5)
    assert train("grow-ppo", task=Signs, steps=1, widths=4, progress=False).agent.input_channels == 1


def test_train_custom_start_and_damage_reach_pool_and_evaluation():
    def make_dim_start(target, rng):
        return np.concatenate([target / 2, np.zeros((12, *target.shape[1:]))])

    class RecordPoolMaximum(Callback):
        def on_start(self, run):
            self.maximum = run.trainer.pool.grids.max().item()

    recorder = RecordPoolMaximum()
    run = train(
        "regenerate",
        target=np.ones((6, 6, 3)),
        start=make_dim_start,
        damage=top_third,
        updates=2,
        callbacks=[recorder],
        **SMALL,
    )
    assert recorder.maximum == 0.5 == film(run.agent).states[0].max()
    report = evaluate(run.agent, episodes=1, stability_steps=2, progress=False)
    assert report.result["trained_on"] == ["tests.training.own_parts:top_third"]
    assert report.result["env_score"] == pytest.approx(film(run.agent, seed=1_000_000).infos[-1]["score"])


class FiveChannelPolicy(BraiNCAPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **{"channels": 5} | kwargs)


def test_train_policy_subclass_receives_policy_settings():
    run = train(
        "lander", policy=FiveChannelPolicy, policy_settings={"inner_steps": 1}, region_size=3, progress=False, **CONTROL
    )
    assert type(run.agent) is FiveChannelPolicy
    assert run.agent.settings["channels"] == 5
    assert run.agent.settings["inner_steps"] == 1
    assert len(evaluate(run, **EVALUATION_KWARGS).rows) == 2
    assert type(train("lander", policy=ActorCriticPolicy, progress=False, **CONTROL).agent) is ActorCriticPolicy


def test_train_rule_killing_all_cells_raises():
    lethal_rule = GrowingRule()
    torch.nn.init.constant_(lethal_rule.out.bias, -1)
    with pytest.raises(TrainingFailedError, match="nothing alive") as failure:
        train("grow", rule=lethal_rule, updates=2, **SMALL)
    assert len(failure.value.run.history) == 2


@pytest.mark.slow
def test_train_grows_ring_from_seed_on_ring():
    distances = np.hypot(*(np.indices((9, 9)) - 4))
    ring = np.ones((4, 9, 9), np.float32) * ((distances > 2.9) & (distances < 4.6))
    run = train("grow", target=ring, target_size=9, rollout=(20, 30), updates=250, progress=False)
    assert film(run.agent, max_episode_steps=30).infos[-1]["score"] > 0.6


def test_train_resume_of_running_directory_raises():
    class ResumeConcurrently(Callback):
        def on_progress(self, run, status):
            with pytest.raises(ValueError, match="another process is using"):
                train("grow", resume=run.folder)
            self.was_called = True

    callback = ResumeConcurrently()
    assert train("grow", updates=2, out="run", callbacks=[callback], **SMALL).done == 2
    assert callback.was_called


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"update": 3}, "'update' is not a setting"),
        ({"rollout": 8}, "`rollout` must be a pair"),
        ({"loss": lambda states, targets: states.mean()}, r"shape \(4,\), got shape \(\)"),
        ({"loss": lambda states, targets: targets.sum((1, 2, 3))}, "no gradient"),
        ({"loss": DefaultLoss(), "loss_power": 1}, "loss_power"),
        ({"task": Signs, "target": "gecko"}, "`target` must be omitted if `task` is set"),
        ({"task": int}, "`task` must be"),
        ({"rule": GrowingRule(8)}, "8 channels"),
        ({"rule_settings": {"widht": 3}}, "'widht'"),
        ({"rule": Convolution(), "rule_settings": {"width": 3}}, "already built"),
        ({"env": "NCA/Pattern-v0"}, "grows or regenerates"),
        ({"target": np.eye(4)[[0, 1, 1, 1, 1, 1, 0]][:, :1, None].repeat(4, 2)}, "separate parts"),
    ],
)
def test_train_invalid_setting_raises_with_cause(settings, pattern):
    with pytest.raises(ValueError, match=pattern):
        train("grow", **{"updates": 1, "progress": False} | settings)


@pytest.mark.slow
def test_report_has_serializable_row_per_family():
    report = evaluate("regenerate-bptt", **EVALUATION_KWARGS, out="report")
    assert [row["family"] for row in report.rows] == list(report.result["families"])
    assert len(report.rows) == 8
    assert json.loads(json.dumps(report.rows))[0]["score"] == np.mean(report.result["families"]["disc"]["scores"])
    assert json.loads(Path("report/result.json").read_text()) == report.result


def test_evaluate_accepts_model_and_wrapped_env():
    cells = PPO("MlpPolicy", CellVecEnv("NCA/Grow-v0", target_size=4, grid_size=6), n_steps=16)
    assert evaluate(cells, **EVALUATION_KWARGS).result["env"] == "NCA/Grow-v0"
    doubled = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 2 * reward)
    assert all(row["return"] == 2 * row["length"] for row in evaluate("random", env=doubled, **EVALUATION_KWARGS).rows)


def test_evaluate_accepts_agent_without_time_limit():
    rule = GrowingRule()
    rule.record = type(rule.record).of(gym.make("NCA/Grow-v0", max_episode_steps=-1))
    assert rule.record.make_env().spec.max_episode_steps is None
    assert evaluate(rule, families=(), **EVALUATION_KWARGS).rows[0]["length"] == 64


def test_film_matches_env_states_and_saves_gif_and_mp4():
    rule, env = load("regenerate-bptt"), gym.make("NCA/Regenerate-v0", damage="edge", render_mode="rgb_array")
    states = [env.reset(seed=3)[0]]
    for _ in range(64):
        states.append(env.step(rule.predict(states[-1])[0])[0])
    episode_film = film(rule, seed=3, damage="edge")
    np.testing.assert_array_equal(episode_film.states, states)
    np.testing.assert_array_equal(episode_film.frames[-1], env.render())
    assert film(rule, captions=True, every=10).frames.shape == (9, 256 + 24, 256, 3)
    with Image.open(episode_film.save("a.gif")) as animation:
        assert animation.n_frames > 30
    reader = imageio_ffmpeg.read_frames(str(episode_film.save("films/a.MP4")))
    assert next(reader)["size"] == (256, 256)
    last = np.frombuffer(list(reader)[-1], np.uint8).reshape(256, 256, 3)
    assert np.abs(last.astype(int) - episode_film.frames[-1]).mean() < 4
    with pytest.raises(ValueError, match="suffix"):
        episode_film.save("a.avi")
