"""A run's history as CSV, the form in which workers return it and sweeps store it."""

import csv
import io
from typing import Any

import numpy as np

from ..reports.spreadsheet import encode_csv

History = list[dict[str, float]]


def encode_history(history: History) -> bytes | None:
    """Return `history` as CSV with all digits, or None if it is empty."""
    rows = [
        {key: value.item() if isinstance(value, np.generic) else value for key, value in row.items()} for row in history
    ]
    return encode_csv(rows) if rows else None


def decode_history(content: bytes) -> History:
    """Return the rows of `content`. A value that was missing or NaN is omitted from its row."""
    rows = csv.DictReader(io.StringIO(content.decode(), newline=""), restval="")
    return [{key: _parse_cell(text) for key, text in row.items() if text} for row in rows]


def _parse_cell(text: str) -> Any:
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:  # A callback may have added text.
        return text
