"""A sweep's histories, logs, callbacks, numeric tables, comparisons and curves."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from nca_training import Callback, SweepFailedError, run_sweep, train
from nca_training.evaluation.periodic import PeriodicEvaluation
from nca_training.sweep.charts import Curve
from nca_training.sweep.intervals import estimate_difference
from nca_training.sweep.plan import make_plan
from tests.training.test_periodic_evaluation import read_hyperparameters, read_scalars
from tests.training.test_sweeps_from_python import FIXTURES, QUIET, RULE

WORLD = {"height": 16, "generations": 30, "founders": 0.3, "inherit_prob": 0.4}


class WeightLogger(Callback):
    def on_progress(self, run, status):
        run.log_evaluation({"weights/sum": sum(weights.sum().item() for weights in run.trainer.agent.parameters())})


class FailAtSecondUpdate(Callback):
    def on_progress(self, run, status):
        if run.done == 2:
            raise RuntimeError("failed")


@pytest.fixture(scope="module")
def sweep():
    return run_sweep("substrate", WORLD | {"budget": [4, None]}, seeds=5, **QUIET)


def get_final_values(sweep, budget):
    return [row["gep"] for row in sweep.rows if row["budget"] == budget]


def test_table_holds_numbers_and_scipy_interval(sweep):
    values = get_final_values(sweep, 4)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    expected = {"budget": 4, "runs": 5, "mean": np.mean(values), "min": min(values), "max": max(values)}
    actual = dict(zip(sweep.table.header, sweep.table.rows[0], strict=True))
    assert actual == pytest.approx(expected | {"95% low": low, "95% high": high})


def test_table_of_many_conditions_groups_by_each_setting():
    grid = WORLD | {"generations": 2, "budget": range(2, 9), "threshold": [0, 0.5]}
    table = run_sweep("substrate", grid, **QUIET).table
    assert [row[:3] for row in table.rows[-3:]] == [["budget", 8, 2], ["threshold", 0, 7], ["threshold", 0.5, 7]]


@pytest.mark.parametrize("paired", [False, True])
def test_compare_conditions_matches_scipy(sweep, paired):
    first, second = get_final_values(sweep, 4), get_final_values(sweep, None)
    reference = stats.ttest_rel(first, second) if paired else stats.ttest_ind(first, second, equal_var=False)
    expected = (np.mean(first) - np.mean(second), *reference.confidence_interval())
    assert sweep.compare_conditions({"budget": 4}, {"budget": None}, paired=paired) == pytest.approx(expected)


def test_estimate_difference_of_unequal_counts_matches_scipy():
    first, second = [0.1, 0.9, 0.4], [3.0, 3.1, 2.9, 3.3, 3.0, 2.8, 3.2]
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert estimate_difference(first, second)[1:] == pytest.approx(expected)


def test_estimate_difference_of_constant_values_has_zero_width():
    assert estimate_difference([1, 1], [3, 3]) == (-2, -2, -2)


@pytest.mark.parametrize(
    ("condition", "message"),
    [({"budget": 5}, r"\[4, None\], got 5"), ({}, "varied settings"), ({"budget": 4, "x": 1}, "'x'"), (4, "dict")],
)
def test_compare_conditions_rejects_unknown_condition(sweep, condition, message):
    with pytest.raises(ValueError, match=message):
        sweep.compare_conditions(condition, {"budget": None})


def test_compare_conditions_requires_two_seeds():
    with pytest.raises(ValueError, match="at least 2 `seeds`"):
        run_sweep("substrate", WORLD | {"budget": [4, 8]}, **QUIET).compare_conditions({"budget": 4}, {"budget": 8})


def test_find_label_distinguishes_objects_with_equal_names():
    losses = [lambda states, targets, power=power: power for power in (1, 2)]
    plan = make_plan("grow", {"loss": losses})
    labels = plan.to_serializable().grid["loss"]
    assert [plan.find_label("loss", value) for value in (*losses, *labels)] == labels * 2


def test_plot_curves_draws_mean_and_scipy_interval(sweep):
    values = [[row["ghc"] for row in history] for history in sweep.histories[:5]]
    axes = sweep.plot_curves("ghc").axes[0]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), np.mean(values, 0))
    vertices = axes.collections[0].get_paths()[0].vertices
    expected = stats.ttest_1samp(np.array(values)[:, -1], 0).confidence_interval()
    np.testing.assert_allclose(np.unique(vertices[vertices[:, 0] == 30, 1]), expected)


def test_plot_curves_rejects_unknown_metric(sweep):
    with pytest.raises(ValueError, match=r"'gep'.*got 'entropy'"):
        sweep.plot_curves("entropy")


@pytest.mark.parametrize(("is_complete", "last"), [(True, 4), (False, np.nan)])
def test_curve_keeps_last_value_only_if_run_ended(is_complete, last):
    curve = Curve(np.array([1, 3]), np.array([2.0, 4.0]), is_complete)
    np.testing.assert_array_equal(curve.interpolate(np.array([0, 2, 5])), [np.nan, 3, last])


def test_curve_downsample_averages_blocks():
    curve = Curve(np.arange(1, 202), np.arange(1, 202) * 2.0, is_complete=True).downsample()
    np.testing.assert_array_equal(curve.steps, range(2, 201, 3))
    np.testing.assert_array_equal(curve.values, 2 * curve.steps)


@pytest.mark.slow
def test_sweep_keeps_history_and_log_of_train(nca):
    callbacks = [PeriodicEvaluation(count=2, episodes=1), WeightLogger()]
    grid = RULE | {"rule_settings": {"hidden": 8}}
    sweep = run_sweep("grow", grid, seed=3, episodes=1, callbacks=callbacks, out="s", **QUIET)
    expected = train("grow", **grid, seed=3, callbacks=callbacks, progress=False).history
    assert {"loss", "eval/score", "weights/sum"} <= expected[0].keys()
    assert sweep.histories == [[pytest.approx(row, rel=1e-4) for row in expected]]
    assert run_sweep(grid=grid, resume="s", **QUIET).histories == sweep.histories
    assert sweep.rows[0]["rule_settings.hidden"] == 8
    assert sweep.rows[0]["mean_error"] == pytest.approx(expected[-1]["eval/error"], rel=1e-4)
    scores = {row["step"]: row["eval/score"] for row in sweep.histories[0]}
    assert read_scalars("s/logs/0,seed=3")["eval/score"] == pytest.approx(scores)
    assert read_hyperparameters("s/logs/0,seed=3")["seed"] == 3
    assert sweep.plot_curves().axes[0].get_ylabel() == "eval/score"
    assert Path("s/curves.png").exists()


def test_failed_run_keeps_history():
    with pytest.raises(SweepFailedError) as raised:
        run_sweep("grow", RULE | {"updates": 5}, callbacks=[FailAtSecondUpdate()], **QUIET)
    assert [row["step"] for row in raised.value.report.histories[0]] == [1, 2]


@pytest.mark.slow
def test_callbacks_run_in_worker_processes():
    sweep = run_sweep("grow", RULE, episodes=1, callbacks=[WeightLogger()], workers=1, progress=False)
    assert "weights/sum" in sweep.histories[0][-1]


@pytest.mark.parametrize(
    ("source", "callbacks"), [("grow", [WeightLogger]), ("grow", WeightLogger()), ("substrate", [WeightLogger()])]
)
def test_run_sweep_rejects_invalid_callbacks_before_writing(tmp_path, source, callbacks):
    with pytest.raises(ValueError, match="`callbacks` must be"):
        run_sweep(source, callbacks=callbacks, out=tmp_path / "s", **QUIET)
    assert not (tmp_path / "s").exists()


def test_released_sweep_has_histories_of_new_runs_only(nca):
    shutil.copytree(FIXTURES / "sweep-v1", "s")
    sweep = run_sweep(resume="s", **QUIET)
    assert [len(history) for history in sweep.histories] == [0, 4]
    assert [text.get_text() for text in sweep.plot_curves().axes[0].get_legend().get_texts()] == ["0.6"]


def test_make_plan_accepts_env_variants_as_dicts():
    variants = ({"grid_size": 20}, {"grid_size": 24})
    assert make_plan("grow", {"env_variants": variants}).grid["env_variants"] == [variants]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "grid", "metric"),
    [
        ("maze", {"updates": 2}, "solved"),
        ("texture", {"updates": 1}, "recovery"),
        ("grow-es", {"target_size": 8, "generations": 2, "population_size": 8, "group_size": 4}, "alive"),
    ],
)
def test_task_metric_reaches_rows_and_curves(recipe, grid, metric):
    sweep = run_sweep(recipe, grid, episodes=1, measure=metric, callbacks=[PeriodicEvaluation(1, 1)], **QUIET)
    assert sweep.rows[0][metric] == pytest.approx(sweep.histories[0][-1][f"eval/{metric}"], rel=1e-3)
    assert sweep.plot_curves().axes[0].get_ylabel() == f"eval/{metric}"
