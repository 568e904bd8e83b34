import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from nca_policies import load
from nca_training import Callback, evaluate_population, train
from nca_training.evaluation.population import PopulationScorer
from nca_training.trainers.search_distribution import MatrixNormal, compute_pair_utilities
from tests.custom_tasks import Flood

SHORT = {"generations": 3, "population_size": 8, "group_size": 4, "hidden": 8, "progress": False}
SMALL = {"target_size": 6, "grid_size": 8}


def get_weights(agent):
    return parameters_to_vector(agent.parameters())


def test_pair_utilities_are_centered_ranks_within_groups():
    scores = torch.tensor([[[0.1, 0.9], [0.2, 0.3]], [[5.0, 5.0], [5.0, 5.0]]])
    slopes, curvatures = compute_pair_utilities(scores)  # The first group's ranks are −3, 3, −1 and 1.
    np.testing.assert_allclose(slopes, np.sqrt(2) * np.array([-1, 1, 0, 0]), atol=1e-6)
    np.testing.assert_allclose(curvatures, np.sqrt(2) * np.array([-1, 1, 0, 0]), atol=1e-6)


def test_pair_utilities_of_even_function_have_no_slope():
    slopes, curvatures = compute_pair_utilities(torch.tensor([[[0.0, -4.0], [0.0, -4.0]]]))
    assert slopes.tolist() == [0, 0]
    assert curvatures.tolist() == [1, -1]


def test_matrix_normal_learns_inverse_curvature():
    """Under a quadratic score, the variance along a sensitive input falls until it costs as little as the others."""
    torch.manual_seed(0)
    sensitive = torch.tensor([1.0, 1, 1, 1]) / 2
    hessian = torch.eye(4) + 99 * torch.outer(sensitive, sensitive)
    distribution = MatrixNormal((3, 4), 1.0)
    for _ in range(100):
        normals = torch.randn(256, 3, 4)
        perturbations = distribution.transform(normals)
        scores = -(perturbations @ hessian * perturbations).sum((1, 2))
        distribution.adapt(normals, compute_pair_utilities(scores.expand(1, 2, -1))[1], 0.08)
    samples = distribution.transform(torch.randn(10_000, 3, 4))
    ratio = (samples @ torch.tensor([1.0, -1, 1, -1]) / 2).var() / (samples @ sensitive).var()
    assert ratio == pytest.approx(100, rel=0.3)
    torch.testing.assert_close(distribution.whiten(distribution.transform(normals)), normals, atol=1e-3, rtol=0)


def test_matrix_normal_log_gain_matches_determinant():
    torch.manual_seed(0)
    distribution = MatrixNormal((3, 4), 0.1)
    distribution.adapt(torch.randn(8, 3, 4), torch.randn(8), 0.5)
    jacobian = distribution.transform(torch.eye(12).view(12, 3, 4)).flatten(1) / 0.1
    assert distribution.compute_log_gain() == pytest.approx(jacobian.slogdet()[1].item() / 12, abs=1e-5)


@pytest.mark.parametrize("log_factor", [0.0, -2.0])
def test_grow_es_flat_score_bounds_perturbation_size(monkeypatch, log_factor):
    """The bound applies to the product of the scale and the covariance's factors."""

    class SetDistribution(Callback):
        def on_start(self, run):
            run.trainer.scale["log_scale"] = 10.0
            for distribution in run.trainer.distributions:
                distribution.row_log_factor.fill_diagonal_(log_factor)

    monkeypatch.setattr(PopulationScorer, "compute_scores", lambda _, vectors, *args: np.zeros(len(vectors)))
    run = train("grow-es", callbacks=[SetDistribution()], **SHORT, **SMALL)
    assert run.history[-1]["perturbation_scale"] * np.exp(log_factor) == pytest.approx(30, rel=0.01)


@pytest.mark.slow
def test_grow_es_learns_small_target():
    run = train("grow-es", generations=120, population_size=64, target="starfish", progress=False, **SMALL)
    env = run.agent.record.make_env()
    assert evaluate_population(run.agent, get_weights(run.agent)[None], env=env, episodes=16)[0] > 0.5


def test_grow_es_learns_custom_task():
    run = train("grow-es", task=Flood(), **SHORT | {"generations": 60, "population_size": 16})
    assert run.history[-1]["score"] > 0.8


@pytest.mark.parametrize("env", ["NCA/Grow-v0", "NCA/Regenerate-v0", "NCA/Morph-v0", "NCA/Regenerate3D-v0"])
def test_grow_es_search_scores_equal_full_rule_scores(monkeypatch, env):
    """The search runs without the unused channels, so its scores must carry over to the rule that it returns."""
    calls, weights = [], []
    compute_scores = PopulationScorer.compute_scores

    def record_scores(scorer, vectors, first_seeds, episodes):
        calls.append((first_seeds[-1], compute_scores(scorer, vectors, first_seeds, episodes)))
        return calls[-1][1]

    class RecordWeights(Callback):
        def on_progress(self, run, status):
            weights.append(get_weights(run.agent).detach())

    monkeypatch.setattr(PopulationScorer, "compute_scores", record_scores)
    rule = train("grow-es", env=env, start="target", callbacks=[RecordWeights()], **SHORT, **SMALL).agent
    seed, scores = calls[-1]  # The last score is that of the unperturbed weights from the generation before.
    actual = evaluate_population(rule, weights[-2][None], env=rule.record.make_env(), seed=seed)[0]
    assert rule.state_channels == 16
    assert actual not in (-1, 0, 1)
    assert actual == pytest.approx(scores[-1], abs=1e-6)


@pytest.mark.parametrize("env", ["NCA/Pattern-v0", "NCA/Maze-v0"])
def test_grow_es_trains_on_env_without_image(env):
    rule = train("grow-es", env=env, **SHORT).agent
    registered_env = gym.make(env)
    assert rule.out.weight.any()
    assert rule.predict(registered_env.reset(seed=0)[0])[0] in registered_env.action_space


def test_grow_es_records_env_damage_and_steps():
    record = train("grow-es", env="NCA/Regenerate-v0", episodes=2, **SHORT, **SMALL).agent.record
    assert record.trained_on == ["disc"]
    assert record.training["env_steps"] == 3 * (8 + 2) * 2 * 64


@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_grow_es_resume_matches_uninterrupted_run(tmp_path, optimizer):
    class Interrupt(Callback):
        def on_progress(self, run, status):
            if run.done == 3:
                raise KeyboardInterrupt

    settings = SHORT | SMALL | {"generations": 6, "optimizer": optimizer}
    expected = train("grow-es", **settings).agent
    with pytest.raises(KeyboardInterrupt):
        train("grow-es", out=tmp_path / "cut", checkpoint_seconds=0, callbacks=[Interrupt()], **settings)
    resumed = train("grow-es", resume=tmp_path / "cut", progress=False).agent
    assert torch.equal(get_weights(resumed), get_weights(expected))


def test_grow_es_command_writes_agent_and_log(nca, logged):
    nca("train grow-es --generations 2 --population-size 32 --target starfish --target-size 6 --out run")
    assert load("run").record.env_id == "NCA/Grow-v0"
    assert {"train/score", "train/population_score", "eval/score", "episode"} <= logged("run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group_size": 3}, "`group_size` must be even, got 3"),
        ({"population_size": 10}, "`population_size` must be a multiple of group_size=4, got 10"),
        ({"damage": "disc"}, "`damage` must be omitted, because 'NCA/Grow-v0' has none"),
        ({"active_channels": 3}, "`active_channels` must be an integer from 4 to 16"),
        ({"active_channels": 8, "env": "NCA/Pattern-v0"}, "`active_channels` requires an image env"),
        ({"target": "starfish", "env": "NCA/Pattern-v0"}, "`target` must be omitted"),
        ({"env": "CartPole-v1"}, "`env` must be the id of a grid env"),
        ({"score_drop": 0}, "`score_drop` must be a number above 0"),
    ],
)
def test_grow_es_invalid_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        train("grow-es", **SHORT | settings)
