"""The labels, colors and explanations of the substrate's reports."""

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from nca_training import run_study, run_substrate
from nca_training.substrate import charts

SMALL = {"height": 12, "founders": 0.3, "generations": 30, "progress": False}


@pytest.fixture(scope="module")
def report():
    return run_substrate(**SMALL, budget=8, inherit_prob=0.4, threshold=0)


@pytest.fixture(scope="module")
def extinct_report():
    return run_substrate(**SMALL, budget=1)


@pytest.fixture(scope="module")
def figures(report):
    return report.charts()


def get_table_values(report, title):
    return dict(next(table.rows for table in report.tables if table.title == title))


@pytest.mark.parametrize("name", ["diversity", "saturation", "weights", "muller", "tree", "recovery"])
def test_chart_axes_are_labeled(name, figures):
    panels = [axes for axes in figures[name].axes if axes.get_label() != "<colorbar>"]
    assert all(axes.get_xlabel() for axes in panels)
    assert all(axes.get_ylabel() for axes in panels)


@pytest.mark.parametrize("name", ["trade-off", "genome-width"])
def test_study_chart_axes_are_labeled(name):
    figure = run_study(name, **SMALL | {"generations": 1}, seeds=1).plot()
    assert all(axes.get_ylabel() for axes in figure.axes if axes.get_label() != "<colorbar>")


@pytest.mark.parametrize("threshold", [0, 0.5])
def test_phenotype_lines_match_color_key(threshold):
    report = run_substrate(**SMALL, budget=8, threshold=threshold, wound=0)
    key_axes = charts.plot_color_keys(report.world).axes[0]
    names = [label.get_text() for label in key_axes.get_xticklabels()]
    expected = dict(zip(names[1:], key_axes.images[0].get_array()[0, 1:].tolist(), strict=True))
    actual = {
        f"{float(line.get_label()):g}": [round(255 * value) for value in to_rgb(line.get_color())]
        for line in charts.plot_diversity(report.history).axes[0].lines
    }
    assert actual == expected


def test_alive_count_and_fraction_have_distinct_labels(report, figures):
    living_count = report.world.alive.sum()
    count_line = figures["diversity"].axes[2].lines[0]
    assert (count_line.get_label(), count_line.get_ydata()[-1]) == ("living cells", living_count)

    fraction_axes = figures["recovery"].axes[2]
    assert fraction_axes.get_ylabel() == "living fraction"
    assert fraction_axes.lines[1].get_ydata()[0] == pytest.approx(living_count / 144)


def test_births_key_is_labeled_lineage_depth(report):
    genealogy = report.world.genealogy
    expected = genealogy["depth"][genealogy.cells[report.world.alive]].mean()
    values = get_table_values(report, "The last generation")
    assert values["mean lineage depth"] == f"{expected:.3f}"
    assert "births" not in values
    assert report.result["final"]["births"] == pytest.approx(expected)


@pytest.mark.slow
def test_extinct_report_explains_black_film(extinct_report):
    html = extinct_report._repr_html_()
    assert html.index("No cell is alive at generation 1,") < html.index("image/gif")
    assert "budget of 1" in html


def test_extinct_film_captions_only_last_frame(extinct_report):
    pairs = zip(extinct_report.frames, extinct_report.sights, strict=True)
    assert [np.array_equal(frame, sample.render()) for frame, sample in pairs] == [True, False]


@pytest.mark.slow
def test_living_report_omits_extinction_notice(report):
    assert "extinct" not in report._repr_html_().split("<img")[0]
