"""Evaluation during training, and the hyperparameters in the TensorBoard log."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from nca_training import Callback, evaluate, train
from nca_training.evaluation.periodic import PeriodicEvaluation

RULE = {"target": Image.new("RGB", (4, 4), "red"), "target_size": 4, "updates": 6, "rollout": (4, 6), "progress": False}
CONTROL = {"policy": "mlp", "envs": 1, "n_steps": 8, "batch_size": 8, "epochs": 1, "steps": 24, "progress": False}


def read_scalars(directory):
    events = EventAccumulator(str(directory)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def read_hyperparameters(directory):
    content = EventAccumulator(str(directory)).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


def get_evaluated_steps(run):
    return [row["step"] for row in run.history if "eval/mean_reward" in row]


def flatten_weights(run):
    return torch.nn.utils.parameters_to_vector(run.agent.parameters())


class Interrupt(Callback):
    def __init__(self, done):
        self.done = done

    def on_progress(self, run, status):
        if run.done >= self.done:
            raise KeyboardInterrupt


class EndlessEnv(gym.Env):
    """Never ends an episode, and draws its observations from all three global generators."""

    observation_space = gym.spaces.Box(0, 1, (3,))
    action_space = gym.spaces.Discrete(2)

    def observe(self):
        return np.array([random.random(), np.random.rand(), torch.rand(()).item()], np.float32)  # noqa: NPY002

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action), False, False, {}


@pytest.fixture
def endless_env_id():
    gym.register("Endless-v0", EndlessEnv, disable_env_checker=True)
    yield "Endless-v0"
    del gym.registry["Endless-v0"]


def test_last_evaluation_equals_evaluate_on_tuning_seeds():
    run = train("regenerate", **RULE, callbacks=[PeriodicEvaluation(count=3, episodes=2)])
    result = evaluate(run.agent, episodes=2, seed=500_000, families=(), probes=False, progress=False).result
    expected = [result["mean_return"], 64, result["mean_score"], result["mean_error"]]
    tags = ["eval/mean_reward", "eval/mean_ep_length", "eval/score", "eval/error"]
    assert [run.history[-1][tag] for tag in tags] == pytest.approx(expected)
    assert get_evaluated_steps(run) == [2, 4, 6]
    assert len(run.history) == 6


def test_evaluation_leaves_backpropagation_unchanged():
    first, second = (train("regenerate", **RULE, callbacks=[PeriodicEvaluation(count, 1)]) for count in (0, 3))
    assert not get_evaluated_steps(first)
    assert torch.equal(flatten_weights(first), flatten_weights(second))


def test_evaluation_of_endless_env_ends_and_leaves_ppo_unchanged(endless_env_id):
    first, second = (
        train("lander-mlp", env=endless_env_id, **CONTROL, callbacks=[PeriodicEvaluation(count, 1)]) for count in (0, 2)
    )
    assert second.history[-1]["eval/mean_ep_length"] == 1000
    assert torch.equal(flatten_weights(first), flatten_weights(second))


@pytest.mark.parametrize("done", [3, 4])
def test_resumed_run_has_same_evaluations(nca, done):
    evaluation = PeriodicEvaluation(count=2, episodes=1)
    with pytest.raises(KeyboardInterrupt):
        train("grow", **RULE, out="run", checkpoint_seconds=0, callbacks=[Interrupt(done), evaluation])
    resumed = train("grow", **RULE, resume="run", callbacks=[evaluation])
    assert resumed.history == train("grow", **RULE, callbacks=[evaluation]).history
    assert list(read_scalars("run")["eval/score"]) == [3, 6]


def test_default_evaluation_scales_with_run():
    # 110 updates of 4 grids and 20 steps are 137 episodes' steps, of which 3% are two evaluations of two episodes.
    run = train("grow", **RULE | {"updates": 110, "batch_size": 4, "rollout": (18, 22)})
    assert get_evaluated_steps(run) == [55, 110]


def test_tiny_run_without_log_is_not_evaluated():
    assert not get_evaluated_steps(train("grow", **RULE))


def test_tiny_run_logs_hyperparameters_and_final_evaluation(nca):
    run = train("grow", **RULE | {"updates": 2}, learning_rate=0.003, out="run")
    expected = {"recipe": "grow", "learning_rate": 0.003, "rollout": "4 6", "torus": False, "loss": "none"}
    assert expected.items() <= read_hyperparameters("run").items()
    assert read_scalars("run")["eval/mean_reward"] == pytest.approx({2: run.history[-1]["eval/mean_reward"]})


def test_run_that_stops_early_is_evaluated_at_its_end():
    run = train("pattern", accuracy=0, fixed_start=True, progress=False, callbacks=[PeriodicEvaluation(episodes=1)])
    assert run.done < run.total
    assert "eval/accuracy" in run.history[-1]


def test_train_rejects_two_evaluations():
    with pytest.raises(ValueError, match="at most one PeriodicEvaluation, got 2"):
        train("grow", **RULE, callbacks=[PeriodicEvaluation(), PeriodicEvaluation()])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("pattern", {"episodes": 4}),
        ("grow-ppo", {"target_size": 8, "steps": 40_000}),
        ("regenerate-env-reward", {"target_size": 8, "steps": 1000}),
        ("cartpole-hidden", {"envs": 2, "n_steps": 8, "batch_size": 16, "epochs": 1, "steps": 48}),
        ("grow-es", {"target_size": 8, "generations": 3, "population_size": 8, "group_size": 4}),
    ],
)
def test_evaluation_leaves_other_trainers_unchanged(recipe, settings):
    first, second = (
        train(recipe, **settings, progress=False, callbacks=[PeriodicEvaluation(count, 1)]) for count in (0, 3)
    )
    assert len(get_evaluated_steps(second)) > 1
    assert torch.equal(flatten_weights(first), flatten_weights(second))
