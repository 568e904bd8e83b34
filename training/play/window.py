"""The pygame window: it displays a scene, and forwards mouse and keyboard events to it."""

import os
import time

import numpy as np
from numpy.typing import ArrayLike

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

from ..reports.frames import TEXT_COLOR
from .scenes import Scene

_FPS = 60
# The maximum size of the image, and the height of the status bar below it, in pixels.
_MAX_HEIGHT = 640
_MAX_WIDTH = 1000
_STATUS_BAR_HEIGHT = 52
_SPEEDS = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16)
_BRUSH_COLOR = (228, 87, 46)


def open_display() -> None:
    try:
        pygame.display.init()
        # Without a display, SDL falls back to an offscreen driver.
        has_display = pygame.display.get_driver() not in ("offscreen", "dummy") or "SDL_VIDEODRIVER" in os.environ
    except pygame.error:
        has_display = False
    if not has_display:
        raise ValueError("no display for a window")
    pygame.font.init()


class Window:
    """Shows a scene from the episode of `seed` on. Call `open_display` first."""

    def __init__(self, scene: Scene, title: str, seed: int) -> None:
        self.scene = scene
        self.seed = seed
        self.is_open = True
        self.paused = False
        self.speed_index = _SPEEDS.index(1)
        self._pending_steps = 0.0
        scene.reset(seed)
        self._frame_shape = height, width = scene.render_frame().shape[:2]
        scale = min(_MAX_HEIGHT / height, _MAX_WIDTH / width)
        self.size = round(width * scale), round(height * scale)
        self.brush_radius = self.size[1] / 14
        self.screen = pygame.display.set_mode((max(self.size[0], _MAX_HEIGHT), self.size[1] + _STATUS_BAR_HEIGHT))
        self.font = pygame.font.Font(None, 20)
        pygame.display.set_caption(f"nca play {title}")

    def run(self, seconds: float | None = None) -> float:
        """Run until the window is closed, or for `seconds`. Return the mean frame rate."""
        self.scene.step()  # Kernels are loaded before the clock starts.
        clock = pygame.time.Clock()
        start_time = time.perf_counter()
        frame_count = 0
        while self.is_open and (seconds is None or time.perf_counter() - start_time < seconds):
            for event in pygame.event.get():
                self.handle_event(event)
            self._advance(clock.tick(_FPS) / 1000)
            self.draw(clock.get_fps())
            frame_count += 1
        return frame_count / (time.perf_counter() - start_time)

    def _advance(self, elapsed: float) -> None:
        """Simulate `elapsed` seconds. Steps that do not fit in a frame are dropped, to keep the window responsive."""
        self._pending_steps += (not self.paused) * elapsed * self.scene.steps_per_second * _SPEEDS[self.speed_index]
        deadline = time.perf_counter() + 0.75 / _FPS
        while self._pending_steps >= 1 and time.perf_counter() < deadline:
            self.scene.step()
            self._pending_steps -= 1
        self._pending_steps %= 1

    def handle_event(self, event: pygame.event.Event) -> None:
        if event.type == pygame.QUIT:
            self.is_open = False
        elif event.type == pygame.KEYDOWN:
            self._handle_key(event.key)
        elif event.type == pygame.MOUSEWHEEL:
            self.brush_radius = float(np.clip(self.brush_radius * 1.2**event.y, 4, 300))
        elif event.type == pygame.MOUSEBUTTONDOWN and event.button == pygame.BUTTON_LEFT:
            self._apply_stroke(event.pos, event.pos)
        elif event.type == pygame.MOUSEMOTION and event.buttons[0]:
            self._apply_stroke(np.subtract(event.pos, event.rel), event.pos)

    def _handle_key(self, key: int) -> None:
        scene = self.scene
        if key in (pygame.K_ESCAPE, pygame.K_q):
            self.is_open = False
        elif key == pygame.K_SPACE:
            self.paused = not self.paused
        elif key in (pygame.K_UP, pygame.K_DOWN):
            self.speed_index = int(np.clip(self.speed_index + (1 if key == pygame.K_UP else -1), 0, len(_SPEEDS) - 1))
        elif key == pygame.K_r:
            self.seed += 1
            scene.reset(self.seed)
        elif key in (pygame.K_h, pygame.K_v):
            scene.view = (scene.view + 1) % len(scene.views)
        elif scene.goals and key == pygame.K_g:
            scene.set_goal((scene.goal + 1) % len(scene.goals))
        elif pygame.K_1 <= key <= pygame.K_9 and scene.goals:
            if key - pygame.K_1 < len(scene.goals):
                scene.set_goal(key - pygame.K_1)
        elif 0 <= key - pygame.K_1 < len(scene.views):
            scene.view = key - pygame.K_1

    def _apply_stroke(self, start: ArrayLike, end: ArrayLike) -> None:
        """Apply damage along the segment from `start` to `end`, because a fast drag produces few events."""
        scale = self._frame_shape[0] / self.size[1]
        length = float(np.linalg.norm(np.subtract(end, start)))
        point_count = 1 + int(2 * length / self.brush_radius)
        for x, y in np.linspace(np.asarray(end), np.asarray(start), point_count, endpoint=False):
            if 0 <= x < self.size[0] and 0 <= y < self.size[1]:
                self.scene.apply_damage(y * scale - 0.5, x * scale - 0.5, self.brush_radius * scale)

    def draw(self, fps: float) -> None:
        scene = self.scene
        frame = np.ascontiguousarray(self.scene.render_frame())
        self._frame_shape = frame.shape[:2]
        image = pygame.image.frombuffer(frame.data, self._frame_shape[::-1], "RGB").convert()
        self.screen.fill("white")
        self.screen.blit(pygame.transform.scale(image, self.size), (0, 0))
        if pygame.mouse.get_focused():
            pygame.draw.circle(self.screen, _BRUSH_COLOR, pygame.mouse.get_pos(), self.brush_radius, 2)
        self.screen.fill(TEXT_COLOR, (0, self.size[1], self.screen.get_width(), _STATUS_BAR_HEIGHT))
        speed_text = "paused" if self.paused else f"speed {_SPEEDS[self.speed_index]:g}"
        key_help = {1: "", 2: f"H: {scene.views[-1]}   "}.get(len(scene.views), "1 2 3: view   ")
        if scene.goals:
            key_help = f"1 to {min(len(scene.goals), 9)}, G: goal   H: hidden   "
        lines = (
            f"{scene.views[scene.view]}   |   {scene.get_status()}   |   {speed_text}   |   {fps:.0f} fps",
            f"drag: {scene.drag_label}   wheel: radius   space: pause   up, down: speed   {key_help}R: reset",
        )
        for index, (line, color) in enumerate(zip(lines, ("white", "grey75"), strict=True)):
            self.screen.blit(self.font.render(line, True, color), (10, self.size[1] + 8 + 21 * index))
        pygame.display.flip()
