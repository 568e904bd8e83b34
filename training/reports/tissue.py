"""Images of a BraiNCA policy for one observation: its fire map with the regions' votes, and its attention."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from nca_envs.checks import check_choice
from nca_envs.frames import Frame
from nca_envs.interfaces import RecurrentState
from nca_policies.brainca.base import Observation, TissuePolicy
from nca_policies.brainca.layout import EMPTY
from nca_policies.brainca.tissue import Tissue
from nca_policies.brainca.vote import compute_confidence, compute_vote

from .attention import render_attention
from .frames import TEXT_COLOR, draw_text
from .tissue_map import IMAGE_SIZE, LESION_COLOR, TOP_MARGIN, compute_cell_centers, compute_cell_pitch

VIEWS = ("fire map", "attention")
_BARS_HEIGHT = 96
_COLOR_MAP = np.array([(24, 15, 62), (114, 31, 129), (205, 64, 113), (253, 150, 104), (252, 253, 191)])
_BAR_COLOR = (176, 180, 200)
_SELECTED_BAR_COLOR = (228, 87, 46)
_ACTION_NAMES = {"LunarLander-v3": ("noop", "left", "main", "right"), "CartPole-v1": ("left", "right")}


def _get_action_names(env_id: str | None, tissue: Tissue) -> Sequence[str]:
    names = _ACTION_NAMES.get(env_id or "", ())
    return names if len(names) == len(tissue.voters) else [str(region) for region in range(len(tissue.voters))]


def draw_tissue(
    policy: TissuePolicy,
    observation: Observation,
    state: RecurrentState = None,
    *,
    view: str = "fire map",
    env_id: str | None = None,
) -> Frame:
    """Draw a BraiNCA policy for one observation, or for the first of a batch.

    Args:
        policy: any BraiNCA policy.
        observation, state: the arguments of `predict`.
        view: "fire map", or "attention" for the attention weights of the last inner step.
        env_id: the env whose action names label the regions.

    Returns:
        An RGB image, (400, 400, 3).
    """
    with torch.no_grad():
        alive = policy.percept(policy.obs_to_tensor(observation)[0]).alive
    first_alive = None if alive is None else alive[0]
    if check_choice("view", view, VIEWS) == "fire map":
        logits = policy.cell_logits(observation, state)[0]
        return _render_fire_map(policy.tissue, logits, _get_action_names(env_id, policy.tissue), first_alive)
    weights = policy.attention(observation, state).weights[0, -1].cpu().numpy()
    return render_attention(policy.tissue, weights, None if first_alive is None else first_alive.cpu().numpy())


def append_tissue_panel(
    frame: Frame, policy: Any, env: gym.Env, observations: Observation, state: RecurrentState, view: str = "fire map"
) -> Frame:
    """Return an env's frame with the image of `draw_tissue` on its right."""
    panels = frame, draw_tissue(policy, observations, state, view=view, env_id=env.spec.id if env.spec else None)
    height = max(map(len, panels))
    padded = [np.pad(panel, ((0, height - len(panel)), (0, 0), (0, 0)), constant_values=255) for panel in panels]
    return np.hstack(padded)


def _render_fire_map(tissue: Tissue, logits: Tensor, names: Sequence[str], alive: Tensor | None = None) -> Frame:
    """Render the cell logits (N, 2) of one observation. A cell's brightness is its confidence in firing."""
    alive_mask = tissue.intact if alive is None else tissue.intact & alive
    cell_image = _render_confidences(tissue, compute_confidence(logits).cpu().numpy(), alive_mask.cpu().numpy())
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    left = (IMAGE_SIZE - cell_image.width) // 2
    image.paste(cell_image, (left, TOP_MARGIN))
    canvas = ImageDraw.Draw(image)
    draw_text(image, IMAGE_SIZE / 2, TOP_MARGIN / 2, f"{tissue.cells} cells: brightness is fire confidence", align=0.5)
    scale = cell_image.width / tissue.layout.shape[1]
    probabilities = compute_vote(logits[None], tissue, alive_mask[None])[0].softmax(0).tolist()
    pitch = min(24, _BARS_HEIGHT / len(probabilities))
    for region, (name, probability) in enumerate(zip(names, probabilities, strict=True)):
        y = IMAGE_SIZE - _BARS_HEIGHT - 8 + pitch * region
        bar_color = _SELECTED_BAR_COLOR if probability == max(probabilities) else _BAR_COLOR
        canvas.rectangle((70, y + pitch * 0.15, 70 + 260 * probability, y + pitch * 0.85), bar_color)
        if pitch >= 12:
            row, col = tissue.cell_coordinates[tissue.regions == region][0] * scale
            for shadow, color in ((1, TEXT_COLOR), (0, (255, 255, 255))):
                draw_text(image, left + col + 4 + shadow, TOP_MARGIN + row + 10 + shadow, name, color=color, size=12)
            draw_text(image, 62, y + pitch / 2, name, align=1)
            draw_text(image, 380, y + pitch / 2, f"{probability:.0%}", align=1)
    return np.asarray(image)


def find_cells_in_disc(tissue: Tissue, row: float, col: float, radius: float) -> np.ndarray:
    """Return the cells whose centers lie in the disc or that contain its center, in `draw_tissue`'s pixels."""
    offsets = np.abs(compute_cell_centers(tissue) - (row, col))
    return np.flatnonzero((np.hypot(*offsets.T) <= radius) | (offsets.max(1) <= compute_cell_pitch(tissue) / 2))


def _render_confidences(tissue: Tissue, confidences: np.ndarray, alive_mask: np.ndarray) -> Image.Image:
    layout = tissue.layout
    # Non-voting cells are drawn with confidence 0.
    confidences = np.where(tissue.regions >= 0, confidences, 0)
    levels = np.linspace(0, 1, len(_COLOR_MAP))
    cell_colors = np.stack([np.interp(confidences, levels, channel) for channel in _COLOR_MAP.T], 1)
    colors = np.full((*layout.shape, 3), 255, np.uint8)
    colors[layout != EMPTY] = np.where(alive_mask[:, None], cell_colors, LESION_COLOR)
    size = [max(1, int(length * compute_cell_pitch(tissue))) for length in layout.shape[::-1]]
    image = Image.fromarray(colors).resize((size[0], size[1]), Image.Resampling.NEAREST)
    region_image = Image.fromarray(layout.astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
    regions = np.pad(np.asarray(region_image), 1, "edge")
    borders = (regions[:-2, 1:-1] != regions[2:, 1:-1]) | (regions[1:-1, :-2] != regions[1:-1, 2:])
    image.paste("white", mask=Image.fromarray(borders))
    return image
