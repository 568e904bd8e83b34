"""Terminal output: results on standard output, and notes on standard error."""

import math
import sys

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text
from tqdm import tqdm

from nca_envs.frames import Frame

from ..reports.tables import Table

_MAX_IMAGE_SIZE = 48


def _make_console(*, stderr: bool) -> Console:
    # Paths and names are user input, and must not be parsed as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_note(text: str) -> None:
    """Print a line on standard error, above any progress bar."""
    with tqdm.external_write_mode(file=sys.stderr):
        _make_console(stderr=True).print(text)


def print_image(frame: Frame) -> None:
    """Print a downsampled (H, W, 3) image, two pixels per character, if standard error is a terminal."""
    console = _make_console(stderr=True)
    if console.is_terminal and not console.options.ascii_only:
        stride = math.ceil(max(frame.shape) / _MAX_IMAGE_SIZE)
        rows = [[f"#{bytes(pixel).hex()}" for pixel in row] for row in frame[::stride, ::stride].tolist()]
        for upper, lower in zip(rows[::2], [*rows[1::2], rows[-1]], strict=False):
            pixels = (("▀", f"{top} on {bottom}") for top, bottom in zip(upper, lower, strict=True))
            console.print(Text.assemble(*pixels))


def print_table(table: Table) -> None:
    """Print `table`. Columns that do not fit continue below, with the first column repeated, so no number wraps."""
    console = _make_console(stderr=False)
    if not console.is_terminal:
        console.width = 160
    widths = [max(map(len, column)) + 2 for column in zip(table.header, *table.rows, strict=True)]
    pages: list[list[int]] = []
    for column in range(1, len(widths)):
        if not pages or sum(widths[index] for index in (*pages[-1], column)) > console.width:
            pages.append([0])
        pages[-1].append(column)
    console.print(table.title, style="bold")
    for columns in pages:
        rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in columns:
            rich_table.add_column(table.header[column], overflow="fold")
        for row in table.rows:
            rich_table.add_row(*(row[column] for column in columns))
        console.print(rich_table, soft_wrap=False)
