"""The layout of the HTML reports on a phone, in a real browser."""

import pytest

from nca_training.reports import page
from nca_training.reports.tables import Table
from tests.training.test_live_page import PHONE, browser  # noqa: F401

NUMBERS = ["1.94e-03", "-7.5e+02", "-0.125", "1,234,567", "12.5%"]
SECTIONS = [
    page.render_paragraph("directory_" * 20),
    page.render_table(Table("Wide", ["family", *["metric"] * 15], [["module:" + "function" * 12, *NUMBERS * 3]])),
    page.render_table(Table("List", ["metric", "values"], [["errors", " ".join(NUMBERS * 4)]])),
    page.render_iframe("<p>content</p>", "frame"),
]
# Returns each number in a table cell, with the count of lines that it occupies.
COUNT_LINES = """() => {
    const counts = [];
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        if (!walker.currentNode.parentElement.closest("td")) continue;
        for (const match of walker.currentNode.data.matchAll(/\\S*\\d\\S*/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, match.index);
            range.setEnd(walker.currentNode, match.index + match[0].length);
            counts.push([match[0], new Set([...range.getClientRects()].map((rect) => rect.top)).size]);
        }
    }
    return counts;
}"""


@pytest.fixture(scope="module", params=[(360, 640), (640, 360)], ids=["portrait", "landscape"])
def tab(request, browser):  # noqa: F811
    width, height = request.param
    with browser.new_page(**PHONE | {"viewport": {"width": width, "height": height}}) as tab:
        tab.set_content(page.render_page("Report", SECTIONS).decode())
        yield tab


def test_report_fits_viewport_width(tab):
    assert tab.evaluate("document.documentElement.scrollWidth") == tab.viewport_size["width"]


def test_wide_table_scrolls_to_last_column(tab):
    cell = tab.locator("table").first.locator("td").last
    cell.evaluate("(cell) => cell.scrollIntoView()")
    bounds = cell.bounding_box()
    assert bounds["x"] + bounds["width"] <= tab.viewport_size["width"]


def test_table_number_occupies_one_line(tab):
    assert tab.evaluate(COUNT_LINES) == [[number, 1] for number in NUMBERS * 7]


def test_inline_page_fits_viewport_height(tab):
    assert tab.locator("iframe").bounding_box()["height"] <= tab.viewport_size["height"]
