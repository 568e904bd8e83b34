"""The window, on SDL's dummy driver, through pygame's own event queue."""

import os
import subprocess
import sys

import numpy as np
import pygame
import pytest

from nca_training.play.scenes import make_scene
from nca_training.play.window import Window, open_display


@pytest.fixture
def open_window(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    open_display()
    yield lambda name: Window(make_scene(name, preset=None), name, 0)
    pygame.display.quit()


def send_events(window, *events):
    for event in events:
        if isinstance(event, int):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=event))
        else:
            pygame.event.post(pygame.event.Event(pygame.MOUSEBUTTONDOWN, button=1, pos=event))
    for event in pygame.event.get():
        window.handle_event(event)
    window.draw(0)
    return pygame.surfarray.array3d(window.screen)


def test_grid_scene_click_damages_and_organism_recovers(open_window):
    window = open_window("regenerate-bptt")
    window.run(0.7)
    episodes, steps = window.scene.episodes, window.scene.episodes.steps[0]
    assert (send_events(window, pygame.K_SPACE, (310, 250))[310, 250] == 255).all()
    assert episodes.errors[0] > 1e-3
    assert not episodes.grids[0, :, 12, 15].any()
    assert episodes.grids[0, 3, 17, 15] > 0.5
    window.run(0.1)
    assert episodes.steps[0] == steps + 1  # Only the step that loads the kernels.
    assert (send_events(window, pygame.K_h) != send_events(window, pygame.K_h)).any()
    for _ in range(60):
        window.scene.step()
    assert episodes.errors[0] < 5e-4
    send_events(window, pygame.K_r, pygame.K_UP, pygame.K_q)
    assert (window.scene.episodes.steps[0], window.speed_index, window.is_open) == (0, 4, False)


@pytest.mark.parametrize("name", ["substrate", "steward-ppo"])
def test_substrate_scene_click_damages_and_keys_switch_views(open_window, name):
    window = open_window(name)
    for _ in range(60):
        window.scene.step()
    initial_alive_count = window.scene.world.alive.sum()
    images = [
        send_events(window, *((x, 320) for x in range(40, 640, 40)), key)[:, :640]
        for key in (pygame.K_1, pygame.K_2, pygame.K_3)
    ]
    assert window.scene.world.alive.sum() < initial_alive_count
    assert not any(image[40:600, 310:330].any() for image in images)
    assert len({image.tobytes() for image in images}) == 3


def test_control_scene_click_lesions_until_reset(open_window):
    window = open_window("brainca-lander")
    window.brush_radius = 4
    # The map's 16-pixel cells start at (672, 28), so this is the third row's second.
    assert tuple(send_events(window, (696, 68), (100, 100))[696, 68]) == (150, 150, 150)
    assert np.flatnonzero(~window.scene.policy.tissue.intact).tolist() == [33]
    send_events(window, pygame.K_r)
    assert window.scene.policy.tissue.intact.all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere there is always a display")
def test_play_without_display_suggests_gif_commands():
    environment = {
        key: value for key, value in os.environ.items() if "DISPLAY" not in key and not key.startswith("SDL")
    }
    process = subprocess.run(
        [sys.executable, "-m", "nca_training", "play", "--seconds", "1"],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "no display" in process.stderr
    assert "nca demo" in process.stderr


def test_grid_scene_goal_changes_only_by_key(open_window):
    window = open_window("morph-bptt")
    episodes = window.scene.episodes
    for key, goal in ((pygame.K_3, 2), (pygame.K_g, 0), (pygame.K_9, 0)):
        send_events(window, key)
        for _ in range(70):
            window.scene.step()
        assert episodes.goals[0] == goal
        assert episodes.errors[0] < 0.1 * episodes.empty_errors[0]
    assert "goal gecko" in window.scene.get_status()


def test_grid_scene_3d_click_damages_along_line_of_sight(open_window):
    window = open_window("regenerate3d-bptt")
    x, y = (length // 2 for length in window.size)
    assert (send_events(window)[x, y] != 255).any()
    assert (send_events(window, (x, y))[x, y] == 255).all()
    assert 0 < window.scene.episodes.errors[0] < 0.5 * window.scene.episodes.empty_errors[0]


def test_surgeon_scene_click_damages_organism(open_window):
    window = open_window("surgeon-ppo")
    x, y = (length // 2 for length in window.size)
    assert (send_events(window)[x, y] != 255).any()
    assert (send_events(window, (x, y))[x, y] == 255).all()
    for _ in range(30):
        window.scene.step()
    assert (send_events(window)[x, y] != 255).any()
    assert window.scene.episodes.info()["cuts"][0] > 0
