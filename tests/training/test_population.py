import copy
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nca_policies import BraiNCARule, GrowingRule, Rule
from nca_training import evaluate, evaluate_population
from nca_training.evaluation import population
from tests.custom_tasks import Flood, Tint, erase_hidden_channels, erase_left_half

SMALL = {"target_size": 6, "grid_size": 8, "channels": 6, "start": "target", "max_episode_steps": 12}


class ConvolutionRule(Rule):
    def __init__(self):
        super().__init__(6)
        self.convolution = torch.nn.Conv2d(6, 6, 3, padding=1)

    def forward(self, grid):
        return 0.1 * self.convolution(grid)


class HalvingWrapper(gym.ActionWrapper):
    def action(self, action):
        return action / 2


def make_small_env(env_id="NCA/Grow-v0", **kwargs):
    return gym.make(env_id, **SMALL | kwargs)


def make_growing_rule(env, **kwargs):
    channels, *spatial_shape = env.observation_space.shape
    rule = GrowingRule(channels, hidden=8, dimensions=len(spatial_shape), **kwargs)
    rule.input_channels = channels - env.action_space.shape[0]
    return rule


def sample_vectors(rule, count=4):
    mean = parameters_to_vector(rule.parameters()).detach()
    return mean + 0.03 * torch.randn(count, len(mean), generator=torch.Generator().manual_seed(0))


def copy_with_weights(rule, vector):
    member = copy.deepcopy(rule)
    vector_to_parameters(vector.clone(), member.parameters())
    return member


def play_with_gymnasium(rule, env, seeds):
    """Return the mean final score from the plain Gymnasium loop."""
    rule = rule.with_physics(env.unwrapped.task.physics)
    scores = []
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, info = env.step(rule.predict(observation)[0])
        scores.append(info["score"])
    return np.mean(scores)


def assert_matches_gymnasium(rule, vectors, env):
    expected = [play_with_gymnasium(copy_with_weights(rule, vector), env, range(7, 10)) for vector in vectors]
    assert len(set(expected)) > 1
    np.testing.assert_allclose(evaluate_population(rule, vectors, env=env, episodes=3, seed=7), expected, atol=1e-6)


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: make_small_env(start="seed"),
        lambda: make_small_env("NCA/Regenerate-v0", wound_step=4, damage=["disc", "edge"]),
        lambda: make_small_env("NCA/Morph-v0", switch_step=4, wound_step=8),
        lambda: make_small_env("NCA/Regenerate3D-v0", wound_step=4),
        lambda: make_small_env(torus=True, grid_size=6, morphogen=True, fire_rate=0.7, max_episode_steps=70),
        lambda: gym.make("NCA/Pattern-v0", channels=4, max_episode_steps=5),
        lambda: gym.make(Flood(damage=[erase_left_half, erase_hidden_channels], switch_step=5).spec()),
        lambda: gym.make(Tint().spec()),
    ],
    ids=["grow", "damage", "goals", "voxels", "torus", "pattern", "fixed-mask", "whole-grid-objective"],
)
def test_batched_scores_match_gymnasium(monkeypatch, make_env):
    monkeypatch.delattr("nca_policies.rules.population._run_one_by_one")
    monkeypatch.delattr(population, "play_episodes")
    env = make_env()
    rule = make_growing_rule(env)
    assert_matches_gymnasium(rule, sample_vectors(rule), env)


@pytest.mark.parametrize("switch_step", [1, 2, 9, 12])
def test_scores_of_extinct_grids_match_gymnasium(switch_step):
    env = make_small_env("NCA/Morph-v0", start="seed", switch_step=switch_step, wound_step=10)
    rule = make_growing_rule(env)
    vectors = sample_vectors(rule)
    vectors[:2, -rule.channels + 3] = torch.tensor([-1, -0.3])  # The bias of alpha's update.
    assert_matches_gymnasium(rule, vectors, env)


@pytest.mark.parametrize(
    ("make_rule", "make_env"),
    [
        (ConvolutionRule, make_small_env),
        (lambda: BraiNCARule(6), make_small_env),
        (lambda: GrowingRule(6, hidden=8).double(), make_small_env),
        (lambda: GrowingRule(6, hidden=8, max_update=0.02), make_small_env),
        (lambda: GrowingRule(6, hidden=8), lambda: make_small_env(state_noise=0.02)),
        (lambda: GrowingRule(6, hidden=8), lambda: HalvingWrapper(make_small_env())),
    ],
    ids=["custom", "brainca", "float64", "max-update", "noise", "wrapper"],
)
def test_unbatched_scores_match_gymnasium(make_rule, make_env):
    rule = make_rule()
    assert_matches_gymnasium(rule, sample_vectors(rule, 3), make_env())


def test_scores_match_env_score_of_evaluate():
    env = make_small_env("NCA/Regenerate-v0", wound_step=4)
    rule = make_growing_rule(env)
    vectors = sample_vectors(rule, 2)
    kwargs = {"env": env, "episodes": 2, "seed": 5}
    reports = [
        evaluate(copy_with_weights(rule, vector), probes=False, failure_steps=0, progress=False, **kwargs)
        for vector in vectors
    ]
    expected = [report.result["env_score"] for report in reports]
    np.testing.assert_allclose(evaluate_population(rule, vectors, **kwargs), expected, atol=1e-9)


def test_scores_do_not_depend_on_batch_size(monkeypatch):
    env = make_small_env("NCA/Regenerate-v0", wound_step=4)
    rule = make_growing_rule(env)
    vectors = sample_vectors(rule, 5)
    expected = evaluate_population(rule, vectors, env=env, episodes=3)
    monkeypatch.setattr(population, "_BATCH_ELEMENTS_PER_THREAD", 2500 // torch.get_num_threads())
    np.testing.assert_array_equal(evaluate_population(rule, vectors, env=env, episodes=3), expected)


def test_memory_does_not_grow_with_population_size(monkeypatch):
    monkeypatch.setattr(population, "_BATCH_ELEMENTS_PER_THREAD", 2**17 // torch.get_num_threads())
    env = make_small_env(grid_size=32, max_episode_steps=2)
    rule = make_growing_rule(env)
    peaks = []
    for count in (20, 40, 400):  # The first call loads the kernels.
        vectors = sample_vectors(rule, count)
        tracemalloc.start()
        evaluate_population(rule, vectors, env=env)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    "convert",
    [lambda v: v.double().numpy(), lambda v: list(v.requires_grad_()), lambda v: v.tolist(), lambda v: v.T.clone().T],
)
def test_vector_containers_give_equal_scores(convert):
    rule = GrowingRule(6, hidden=8)
    vectors = sample_vectors(rule)
    expected = evaluate_population(rule, vectors, env=make_small_env())
    np.testing.assert_array_equal(evaluate_population(rule, convert(vectors), env=make_small_env()), expected)


def test_empty_population_gives_no_scores():
    rule = GrowingRule(6, hidden=8)
    assert evaluate_population(rule, sample_vectors(rule, 0), env=make_small_env()).shape == (0,)


@pytest.mark.parametrize("make_rule", [ConvolutionRule, lambda: GrowingRule(6, hidden=8)])
def test_rule_and_global_generator_are_unchanged(make_rule):
    rule = make_rule()
    weights, random_state = parameters_to_vector(rule.parameters()), torch.get_rng_state()
    evaluate_population(rule, sample_vectors(rule), env=make_small_env())
    assert torch.equal(parameters_to_vector(rule.parameters()), weights)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert rule.training


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"parameter_vectors": np.zeros(206)}, r"shape \(K, 206\).*got shape \(206,\)"),
        ({"parameter_vectors": np.zeros((2, 205))}, r"shape \(K, 206\).*got shape \(2, 205\)"),
        ({"parameter_vectors": [np.zeros(206), np.zeros(3)]}, "got rows of shapes"),
        ({"parameter_vectors": np.full((2, 206), np.nan)}, r"must be finite, got NaN at \(0, 0\)"),
        ({"parameter_vectors": np.full((2, 206), 1e300)}, "must be finite, got infinity"),
        ({"parameter_vectors": np.full((2, 206), "0")}, "`parameter_vectors` must be numbers"),
        ({"episodes": 0}, "`episodes` must be an integer"),
        ({"seed": -1}, "`seed` must be an integer"),
        ({"env": "CartPole-v1"}, "`env` must be a grid env, got CartPole-v1"),
        ({"env": "NCA/Grow-v0"}, "`rule` must observe the env's 16 channels.*got 6"),
        ({"rule": "do-nothing"}, "`rule` must be a torch module with parameters"),
        ({"rule": torch.nn.Linear(1, 1)}, "`rule` must subclass nca_policies.Rule"),
    ],
)
def test_invalid_argument_is_named(overrides, message):
    kwargs = {"rule": GrowingRule(6, hidden=8), "parameter_vectors": np.zeros((2, 206)), "env": make_small_env()}
    with pytest.raises(ValueError, match=message):
        evaluate_population(**kwargs | overrides)
