"""The JSON result files. Each has a header with its format and version."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nca_envs.checks import check_int
from nca_envs.storage import write_atomically

# The version of each format that this release writes. It also reads all earlier versions.
VERSIONS = {
    "nca-evaluation": 2,  # See evaluation/migration.py.
    "nca-leaderboard-entry": 2,
    "nca-lesions": 1,
    "nca-substrate-run": 2,  # Version 1 lacks `founders` among its settings.
    "nca-sweep": 2,  # See sweep/results.py.
}


def add_format_header(format_name: str, result: dict[str, Any]) -> dict[str, Any]:
    """Return `result` preceded by its format name, the format's version and this package's release."""
    return {"format": format_name, "version": VERSIONS[format_name], "release": version("nca-gym")} | result


def to_json(result: dict[str, Any]) -> str:
    """Return `result` as strict JSON. NaN and infinity raise a ValueError."""
    return json.dumps(result, allow_nan=False)


def replace_nan_with_none(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """Return `metrics` with None for each non-finite value, which JSON cannot represent."""
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}


def read_json(path: Path, format_name: str) -> dict[str, Any]:
    """Return the contents of a JSON file whose header has `format_name`, without migrating them.

    Raises:
        ValueError: if the file is unreadable, has another format, or has a newer version than this release reads.
    """
    max_version = VERSIONS[format_name]
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        if not isinstance(document, dict) or document.get("format") != format_name:
            raise ValueError(f"expected a JSON object whose format is {format_name!r}, got another format")
        if check_int("version", document.get("version"), 1, 10**6) > max_version:
            raise ValueError(f"version must be at most {max_version}, got {document['version']}; upgrade nca-gym")
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {str(path)!r} as {format_name}: {error}") from error
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        duplicate, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {duplicate!r} is given twice")
    return document


def write_result(directory: Path, result: dict[str, Any]) -> None:
    """Write `result` to result.json in `directory`."""
    write_atomically(directory / "result.json", to_json(result).encode())
