"""Tissue attention and lesions in training, evaluation, sweeps and the interactive window."""

from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN

from nca_policies import BraiNCADQNPolicy, load
from nca_policies.brainca.tissue import Tissue
from nca_training import Callback, compare_lesions, evaluate, train
from nca_training.callbacks import TensorBoardCallback
from nca_training.play.scenes import make_scene
from nca_training.reports.attention import render_attention
from nca_training.reports.tissue_map import compute_cell_centers
from nca_training.sweep.intervals import estimate_mean
from nca_training.sweep.plan import make_plan

FAST_SETTINGS = {"steps": 256, "envs": 2, "n_steps": 32, "batch_size": 32, "epochs": 1, "progress": False}


def test_evaluate_scattered_sensor_tissue_requires_edges():
    report = evaluate("brainca-lander-senses", episodes=6, progress=False)
    assert report.result["mean_return"] > 240
    assert report.result["edges_cut"]["mean_return"] < 50
    html = report._repr_html_()
    assert "return, all edges cut" in html
    assert "Attention weights" in html


def test_render_attention_wedge_points_from_target_to_source():
    tissue = Tissue(np.zeros((3, 3), int), long_range=[(0, 8)])
    weights = np.zeros((9, 9))
    blank = render_attention(tissue, weights)
    weights[4, 4] = 1  # The center attends to the cell to its right.
    rows, cols = np.nonzero((render_attention(tissue, weights) != blank).any(-1))
    center, right = compute_cell_centers(tissue)[[4, 5]]
    assert rows.mean() == pytest.approx(center[0], abs=1.5)
    assert center[1] - 2 <= cols.min() < cols.max() < (center[1] + right[1]) / 2

    weights[0, 8] = 1
    row, col = compute_cell_centers(tissue)[0].astype(int)
    assert render_attention(tissue, weights)[row + 3, col - 3].tolist() == [228, 87, 46]


class InterruptCallback(Callback):
    def on_progress(self, run, status):
        if run.done == 128:
            raise KeyboardInterrupt


def test_train_with_learned_wiring_resumes_tissue_and_logs_attention(logged, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = FAST_SETTINGS | {"long_range": "learned", "edges": 2, "region_size": 2}
    with pytest.raises(KeyboardInterrupt):
        train("lander-wounded", out="run", checkpoint_seconds=1e-6, callbacks=[InterruptCallback()], **settings)
    before = load("run").tissue
    after = train("lander-wounded", resume="run", progress=False).agent.tissue
    assert (after.sensors == before.sensors).all()
    assert after.edges().wiring.shape == (16, 2)
    assert 0 < (after.learned.affinity - before.learned.affinity).abs().max() < 0.01
    assert "tissue/attention" in logged("run")
    assert not Path("run/checkpoint.safetensors").exists()


def test_compare_lesions_measures_only_requested_types():
    run = train("lander-mlp", wound_share=0.25, **FAST_SETTINGS)
    kwargs = {"shares": [0.5], "lesions": 1, "episodes": 1, "progress": False}
    (curve,) = compare_lesions([run], only="a disc in mid-flight", **kwargs).result["curves"]
    assert curve["lesion"] == "a disc in mid-flight"
    assert len(curve["returns"]) == 2
    with pytest.raises(ValueError, match="hidden units"):
        compare_lesions([run], only=["edges"], **kwargs)


def test_sweep_parses_sensor_values_and_reports_t_interval():
    runs = make_plan("lander", {"sensors": ["0.5", "scattered"]}).runs()
    assert [run["sensors"] for run in runs] == [0.5, "scattered"]
    assert len(make_plan("far-senses", {}).runs()) == 20
    assert estimate_mean([1, 2, 3, 4, 10]) == pytest.approx((4, -0.3899, 8.39), abs=1e-4)  # 4 ± 2.776 × 3.536 ÷ √5


def test_tensorboard_callback_logs_off_policy_tissue(tmp_path, logged):
    model = DQN(
        BraiNCADQNPolicy, "CartPole-v1", buffer_size=9, policy_kwargs={"region_size": 1}, tensorboard_log=str(tmp_path)
    )
    model.learn(4, TensorBoardCallback())
    assert {"tissue/attention", "tissue/fire_map"} <= logged(tmp_path / "DQN_1")


def test_control_scene_renders_attention_view(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    scene = make_scene("brainca-lander-senses", preset=None)
    scene.reset(0)
    scene.view = scene.views.index("attention")
    weights = scene.policy.attention(scene.player.episodes.observe()).weights[0, -1].numpy()
    np.testing.assert_array_equal(scene.render_frame()[:, -400:], render_attention(scene.policy.tissue, weights))
