"""A reader for MagicaVoxel .vox files: models, palette and scene graph."""

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BYTES = 2**26
MAX_SIDE = 256
MAX_VOXELS = 2**22
MAX_NODES = 10_000

Int64Array = NDArray[np.int64]


class _Model(NamedTuple):
    size: Int64Array  # (3,)
    voxels: NDArray[np.uint8]  # (N, 4): x, y, z and color index.


class _Node(NamedTuple):
    """A scene graph node, which transforms its children or references a model."""

    hidden: bool
    children: tuple[int, ...] = ()
    model: int | None = None
    layer: int | None = None
    rotation: Int64Array = np.eye(3, dtype=np.int64)
    translation: Int64Array = np.zeros(3, np.int64)


class _Reader:
    """Reads little-endian values sequentially from a buffer."""

    def __init__(self, content: memoryview) -> None:
        self.remaining = content

    def read_bytes(self, count: int) -> memoryview:
        if not 0 <= count <= len(self.remaining):
            raise ValueError("it is truncated or corrupt")
        data = self.remaining[:count]
        self.remaining = self.remaining[count:]
        return data

    def read_int(self) -> int:
        return struct.unpack("<i", self.read_bytes(4))[0]

    def read_string(self) -> bytes:
        return bytes(self.read_bytes(self.read_int()))

    def read_dict(self) -> dict[bytes, bytes]:
        return {self.read_string(): self.read_string() for _ in range(self.read_int())}


def read_vox(path: Path) -> NDArray[np.uint8]:
    """Return the visible voxels as RGBA (X, Y, Z, 4), with z upward and without empty margins.

    Models are positioned by the scene graph. Only the first frame of an animation is read. Raises a ValueError if the
    file has another format, is corrupt, has no visible voxels, or exceeds the limits.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _Scene(content).as_array()
    except (OSError, ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {str(path)!r} as a MagicaVoxel model: {error}") from error


class _Scene:
    def __init__(self, content: bytes) -> None:
        if content[:4] != b"VOX " or content[8:12] != b"MAIN":
            raise ValueError("it does not start with the .vox header")
        self.models: list[_Model] = []
        self.nodes: dict[int, _Node] = {}
        self.hidden_layers: set[int] = set()
        self.palette = _make_default_palette()
        self._size: Int64Array | None = None
        self._has_tdcz_chunks = False

        main = _Reader(memoryview(content)[12:])
        content_length = main.read_int()
        children_length = main.read_int()
        main.read_bytes(content_length)
        chunks = _Reader(main.read_bytes(children_length))
        while chunks.remaining:
            chunk_id = bytes(chunks.read_bytes(4))
            content_length = chunks.read_int()
            children_length = chunks.read_int()
            self._read_chunk(chunk_id, _Reader(chunks.read_bytes(content_length)))
            chunks.read_bytes(children_length)
        if self._has_tdcz_chunks and not self.models:
            raise ValueError("its voxels are in TDCZ chunks, which are unsupported: export it with XYZI chunks")

    def _read_chunk(self, chunk_id: bytes, chunk: _Reader) -> None:
        """Read one chunk. Chunks that affect no voxel, such as materials and cameras, are ignored."""
        if chunk_id == b"SIZE":
            self._size = np.array([chunk.read_int() for _ in range(3)])
        elif chunk_id == b"XYZI":
            voxels = np.frombuffer(chunk.read_bytes(4 * chunk.read_int()), np.uint8).reshape(-1, 4)
            if self._size is None or (voxels[:, :3] >= self._size).any():
                raise ValueError("a model has voxels outside its size")
            self.models.append(_Model(self._size, voxels))
        elif chunk_id == b"TDCZ":
            self._has_tdcz_chunks = True
        elif chunk_id == b"RGBA":
            self.palette = _read_palette(chunk)
        elif chunk_id in (b"nTRN", b"nGRP", b"nSHP", b"LAYR"):
            node_id = chunk.read_int()
            hidden = chunk.read_dict().get(b"_hidden") == b"1"
            if chunk_id != b"LAYR":
                self.nodes[node_id] = _read_node(chunk_id, chunk, hidden)
            elif hidden:
                self.hidden_layers.add(node_id)

    def _iter_visible_models(self) -> Iterator[tuple[_Model, Int64Array, Int64Array]]:
        """Yield each visible model with its rotation and translation."""
        if not self.nodes:  # In files without a scene graph, further models are animation frames.
            self.nodes[0] = _Node(hidden=False, model=0)
        stack = [(0, np.eye(3, dtype=np.int64), np.zeros(3, np.int64))]
        visits = 1
        while stack:
            node_id, rotation, translation = stack.pop()
            node = self.nodes.get(node_id)
            if node is None or (node.model is not None and not 0 <= node.model < len(self.models)):
                raise ValueError(f"its scene references a missing node or model at node {node_id}")
            if node.hidden or node.layer in self.hidden_layers:
                continue
            if node.model is not None:
                yield self.models[node.model], rotation, translation
            visits += len(node.children)
            if visits > MAX_NODES:
                raise ValueError(f"its scene has a cycle or more than {MAX_NODES:,} nodes")
            transform = rotation @ node.rotation, rotation @ node.translation + translation
            stack += [(child, *transform) for child in reversed(node.children)]

    def as_array(self) -> NDArray[np.uint8]:
        instances = list(self._iter_visible_models())
        count = sum(len(model.voxels) for model, _, _ in instances)
        if not 0 < count <= MAX_VOXELS:
            raise ValueError(f"it must have 1 to {MAX_VOXELS:,} visible voxels, got {count:,}")
        # A model rotates about the voxel corner at its middle, so the rotation applies to voxel centers.
        centers = [(model.voxels[:, :3] + 0.5 - model.size // 2) @ r.T + t for model, r, t in instances]
        positions = np.floor(np.concatenate(centers)).astype(np.int64)
        positions -= positions.min(0)
        spatial_shape = positions.max(0) + 1
        if spatial_shape.max() > MAX_SIDE:
            raise ValueError(f"it spans {tuple(spatial_shape.tolist())} voxels, and the limit is {MAX_SIDE} on a side")
        color_indices = np.concatenate([model.voxels[:, 3] for model, _, _ in instances])
        if color_indices.max() >= len(self.palette):
            raise ValueError(f"a voxel has color {color_indices.max()}, but the palette has {len(self.palette) - 1}")
        colors = self.palette[color_indices]
        array = np.zeros((*spatial_shape, 4), np.uint8)
        array[tuple(positions.T)] = np.pad(colors, ((0, 0), (0, 1)), constant_values=255)
        return array


def _read_palette(chunk: _Reader) -> NDArray[np.uint8]:
    """Return RGB rows by color index. The chunk starts at index 1, and a 256th entry, if present, is index 0."""
    color_count = min(len(chunk.remaining) // 4, 256)
    colors = np.frombuffer(chunk.read_bytes(4 * color_count), np.uint8).reshape(color_count, 4)[:, :3]
    return np.roll(colors, 1, 0) if color_count == 256 else np.pad(colors, ((1, 0), (0, 0)))


def _read_node(chunk_id: bytes, chunk: _Reader, hidden: bool) -> _Node:
    if chunk_id == b"nGRP":
        return _Node(hidden, tuple(chunk.read_int() for _ in range(chunk.read_int())))
    if chunk_id == b"nSHP":
        model_count = chunk.read_int()  # One for each animation frame. VoxEdit can write 0.
        return _Node(hidden, model=chunk.read_int() if model_count else None)
    child = chunk.read_int()
    chunk.read_int()  # Reserved.
    layer = chunk.read_int()
    first_frame = chunk.read_dict() if chunk.read_int() else {}
    translation = np.array([int(word) for word in first_frame.get(b"_t", b"0 0 0").split()], np.int32).reshape(3)
    rotation = _decode_rotation(int(first_frame.get(b"_r", b"4")))
    return _Node(hidden, (child,), layer=layer, rotation=rotation, translation=translation.astype(np.int64))


def _decode_rotation(code: int) -> Int64Array:
    """Decode a signed permutation matrix: bits 0-3 are the columns for rows 0 and 1, and bits 4-6 the row signs."""
    columns = [code & 3, code >> 2 & 3]
    columns.append(3 - sum(columns))
    if sorted(columns) != [0, 1, 2]:
        raise ValueError(f"a rotation code must encode a permutation, got {code}")
    signs = np.array([-1 if code >> bit & 1 else 1 for bit in (4, 5, 6)])
    return np.eye(3, dtype=np.int64)[columns] * signs[:, None]


def _make_default_palette() -> NDArray[np.uint8]:
    """Return MagicaVoxel's default palette: a color cube without black, then red, green, blue and gray ramps."""
    cube = list(itertools.product(range(255, -1, -51), repeat=3))[:-1]
    levels = [17 * step for step in range(14, 0, -1) if step % 3]
    ramps = [np.multiply(level, hue) for hue in ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)) for level in levels]
    return np.array([(0, 0, 0), *cube, *ramps], np.uint8)
