"""Rendering of a BraiNCA tissue's attention weights. Cell positions match those of the fire map."""

import numpy as np
from PIL import Image, ImageDraw

from nca_envs.frames import Frame
from nca_policies.brainca.tissue import Tissue
from nca_policies.kernels.attention import NO_EDGE

from .frames import TEXT_COLOR, draw_text
from .tissue_map import IMAGE_SIZE, LESION_COLOR, TOP_MARGIN, compute_cell_centers, compute_cell_pitch

# PIL does not antialias, so the image is drawn at this scale and then downsampled.
_SUPERSAMPLING = 2
# At most this many local edges are drawn, and as many long-range edges.
_MAX_EDGES = 2500
_LOCAL_COLOR = (40, 90, 170)
_LONG_RANGE_COLOR = (228, 87, 46)
_REGION_COLORS = [(222, 226, 240), (205, 235, 210), (250, 225, 200), (232, 212, 238)]
_NO_VOTE_COLOR = (255, 255, 255)
_MIN_LABELED_PITCH = 24


def render_attention(tissue: Tissue, weights: np.ndarray, alive: np.ndarray | None = None) -> Frame:
    """Draw a tissue's attention. An edge's width and opacity increase with its weight.

    Args:
        tissue: the cells and their edges.
        weights: (N, K), for the entries of `tissue.speakers()`, as in `policy.attention(...).weights[0, -1]`.
        alive: (N,), False for temporarily damaged cells.
    """
    alive_mask = tissue.intact.cpu().numpy() & (True if alive is None else alive)
    sources = tissue.speakers().cpu().numpy()
    active_weights = weights * ((sources != NO_EDGE) & alive_mask[sources] & alive_mask[:, None])
    local_count = tissue.neighbours.shape[1]
    centers = compute_cell_centers(tissue)[:, ::-1] * _SUPERSAMPLING
    pitch = compute_cell_pitch(tissue) * _SUPERSAMPLING

    image = Image.new("RGB", (IMAGE_SIZE * _SUPERSAMPLING, IMAGE_SIZE * _SUPERSAMPLING), "white")
    canvas = ImageDraw.Draw(image, "RGBA")
    for (x, y), region, is_alive in zip(centers, tissue.regions, alive_mask, strict=True):
        color = _REGION_COLORS[region % len(_REGION_COLORS)] if region >= 0 else _NO_VOTE_COLOR
        box = (x - pitch / 2, y - pitch / 2, x + pitch / 2, y + pitch / 2)
        canvas.rectangle(box, color if is_alive else LESION_COLOR, (200, 200, 210) if pitch > 12 else None)
    for target, source, weight in _select_strongest_edges(sources[:, :local_count], active_weights[:, :local_count]):
        _draw_wedge(canvas, centers[target], centers[source], weight, pitch)
    long_range_edges = _select_strongest_edges(sources[:, local_count:], active_weights[:, local_count:])
    for target, source, weight in long_range_edges:
        _draw_arc(canvas, centers[target], centers[source], weight, pitch)

    image = image.reduce(_SUPERSAMPLING)
    _draw_labels(image, tissue, has_long_range=bool(long_range_edges))
    return np.asarray(image)


def _select_strongest_edges(sources: np.ndarray, weights: np.ndarray) -> list[tuple[int, int, float]]:
    """Return (target, source, weight) of the edges to draw, in ascending order of weight."""
    order = np.argsort(weights, axis=None)[-_MAX_EDGES:]
    targets, slots = np.unravel_index(order[weights.flat[order] > 0.01], weights.shape)
    return list(zip(targets.tolist(), sources[targets, slots].tolist(), weights[targets, slots], strict=True))


def _draw_wedge(
    canvas: ImageDraw.ImageDraw, target: np.ndarray, source: np.ndarray, weight: float, pitch: float
) -> None:
    """Draw a wedge from `target` toward `source`. It ends before the midpoint, leaving room for the reverse edge."""
    direction = 0.46 * (source - target)
    normal = np.array([-direction[1], direction[0]]) * pitch * 0.3 * weight**0.5 / (2 * np.hypot(*direction))
    corners = [target, target + 0.6 * direction + normal, target + direction, target + 0.6 * direction - normal]
    canvas.polygon([tuple(corner) for corner in corners], (*_LOCAL_COLOR, _compute_opacity(weight)))


def _draw_arc(canvas: ImageDraw.ImageDraw, target: np.ndarray, source: np.ndarray, weight: float, pitch: float) -> None:
    """Draw an arc from `source`, with a dot at `target`."""
    direction = target - source
    fraction = np.linspace(0, 1, 12)[:, None]
    points = source + fraction * direction + 0.5 * fraction * (1 - fraction) * (-direction[1], direction[0])
    color = (*_LONG_RANGE_COLOR, _compute_opacity(weight**2))
    canvas.line([tuple(point) for point in points], color, max(1, round(4 * weight)))
    canvas.circle(tuple(target), max(2.0, pitch / 12), color)


def _compute_opacity(weight: float) -> int:
    return round(40 + 215 * min(1, 1.5 * weight))


def _draw_labels(image: Image.Image, tissue: Tissue, *, has_long_range: bool) -> None:
    draw_text(image, IMAGE_SIZE / 2, TOP_MARGIN / 2, "attention weights", align=0.5)
    legend = [("wedge: points to the neighbor that the cell attends to", _LOCAL_COLOR)]
    if has_long_range:
        legend.append(("arc: long-range edge, with a dot at its target", _LONG_RANGE_COLOR))
    legend.append(("width and opacity: attention weight", TEXT_COLOR))
    legend.append(("cell color: voting region (white: no vote)", TEXT_COLOR))
    pitch = compute_cell_pitch(tissue)
    if tissue.sensors is not None and pitch >= _MIN_LABELED_PITCH:
        legend.append(("number: observation index of the cell (+: several)", TEXT_COLOR))
        for (row, col), sensor_mask in zip(compute_cell_centers(tissue), tissue.sensors.cpu().numpy(), strict=True):
            entries = np.flatnonzero(sensor_mask)
            if len(entries):
                text = str(entries[0]) if tissue.tagged and len(entries) == 1 else "+"
                draw_text(image, col - pitch / 4, row - pitch / 2 + 7, text, align=0.5, size=11)
    for line, (text, color) in enumerate(legend):
        draw_text(image, IMAGE_SIZE / 2, IMAGE_SIZE - 96 + 18 * line, text, align=0.5, color=color, size=12)
