"""CSV encoding of result rows."""

import csv
import io
import math
from collections.abc import Mapping, Sequence


def format_setting(value: object) -> str:
    """Return a setting's value as text. The items of a sequence are separated by spaces."""
    if isinstance(value, tuple | list):
        return " ".join(map(str, value))
    return "none" if value is None else str(value)


def _format_cell(value: object) -> float | str:
    if isinstance(value, int | float):
        return "" if math.isnan(value) else value
    text = format_setting(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula else text


def encode_csv(rows: Sequence[Mapping[str, object]]) -> bytes:
    """Return a CSV file with a column for every key, in the order of the longest row.

    NaN and missing values are empty. Text that a spreadsheet would run as a formula gets a leading apostrophe.
    """
    longest_row = max(rows, key=len)
    columns = list(dict.fromkeys(key for row in (longest_row, *rows) for key in row))
    file = io.StringIO()
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    writer.writerows({key: _format_cell(value) for key, value in row.items()} for row in rows)
    return file.getvalue().encode(errors="backslashreplace")
