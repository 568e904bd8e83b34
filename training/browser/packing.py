"""Serialize the page's data to a base64 string, which page/unpack.js decodes and HTML cannot parse as markup."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

JsonValue = str | float | None | Sequence["JsonValue"] | Mapping[str, "JsonValue"]


def encode_integers(values: ArrayLike) -> JsonValue:
    """Return `values` flattened and delta-encoded. The deltas mostly repeat, so they compress well."""
    return {"$deltas": np.diff(np.asarray(values).astype(np.int64).ravel(), prepend=0).tolist()}


def encode_floats(values: ArrayLike) -> JsonValue:
    """Return `values` flattened, as little-endian float32 bytes in base64."""
    return {"$float32": base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()}


def pack_json(data: JsonValue) -> str:
    """Return `data` as zlib-compressed JSON in base64."""
    return base64.b64encode(zlib.compress(json.dumps(data, separators=(",", ":"), allow_nan=False).encode())).decode()
