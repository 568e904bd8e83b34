"""The layouts and size limits of targets that are passed as arrays."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

from nca_envs import MorphTask, load_target, load_voxels
from nca_envs.morphogenesis import image_reader, morph


def make_red_array(shape, dtype):
    return np.broadcast_to(np.array([1, 0, 0, 1][: shape[-1]], dtype), shape)


@pytest.mark.parametrize(("shape", "dtype"), [((4, 6, 4), "f4"), ((4, 6, 3), "f4"), ((4, 4, 4), "f8")])
def test_load_target_rejects_ambiguous_layout(shape, dtype):
    with pytest.raises(ValueError, match="ambiguous"):
        load_target(make_red_array(shape, dtype), 6)


@pytest.mark.filterwarnings("error")
def test_load_target_accepts_array_with_equal_readings():
    np.testing.assert_array_equal(load_target(np.ones((4, 4, 4)), 4), np.ones((4, 4, 4)))


def test_load_voxels_rejects_ambiguous_layout():
    with pytest.raises(ValueError, match="ambiguous"):
        load_voxels(make_red_array((4, 5, 6, 4), "f8"))


@pytest.mark.parametrize(
    ("load", "shape"), [(load_target, (4, 6, 4)), (load_target, (4, 6, 3)), (load_voxels, (4, 5, 6, 4))]
)
def test_float_array_that_cannot_be_premultiplied_is_channels_last(load, shape):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.testing.assert_allclose(load(pixels / np.float32(255), 6), load(pixels, 6), atol=1e-6)


@pytest.mark.parametrize("size", [3, 4])
def test_load_target_reloads_its_ambiguous_output(size):
    target = load_target(np.random.default_rng(0).integers(256, size=(size, size, 4)), size)
    with pytest.warns(UserWarning, match="ambiguous"):
        np.testing.assert_array_equal(load_target(target, size), target)


@pytest.mark.parametrize("height", [3, 4])
def test_voxel_env_reloads_its_ambiguous_target(height):
    task = gym.make("NCA/Regenerate3D-v0", target=np.ones((6, 5, height), bool)).unwrapped.task
    with pytest.warns(UserWarning, match="ambiguous"):
        reloaded = gym.make("NCA/Regenerate3D-v0", target=task.portable_target).unwrapped.task
    np.testing.assert_array_equal(reloaded.target, task.target)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((257, 2, 2), bool), "limit is 256 on a side"),
        (np.ones((2, 257, 2, 3), np.uint8), "limit is 256 on a side"),
        (np.ones((2, 2, 257, 4)), "limit is 256 on a side"),
        (np.broadcast_to(True, (256, 256, 65)), "limit is 4,194,304"),
        (np.zeros((300, 2, 2), bool), "empty"),
    ],
)
def test_load_voxels_enforces_limits_on_arrays(array, message):
    with pytest.raises(ValueError, match=message):
        load_voxels(array)


def test_load_voxels_limit_excludes_empty_margins():
    assert load_voxels(np.pad(np.ones((256, 2, 2), bool), 3)).shape == (4, 256, 2, 2)


@pytest.mark.parametrize("source", [Image.new("RGB", (6, 5)), np.ones((5, 6, 3), np.uint8), np.ones((4, 5, 6))])
def test_load_target_enforces_pixel_limit_in_memory(source, monkeypatch):
    monkeypatch.setattr(image_reader, "MAX_PIXELS", 29)
    with pytest.raises(ValueError, match="6×5, and the limit is 29 pixels"):
        load_target(source)


def test_morph_rejects_oversized_goals_before_allocating():
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"32 goals.*the limit is 536,870,912"):
            gym.make("NCA/Morph-v0", target=["gecko"] * 32, grid_size=1024, channels=4)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 2**28


@pytest.mark.parametrize("morphogen", [False, True])
def test_morph_limit_counts_allocated_values(morphogen, monkeypatch):
    value_count = sum(goal.target.size + goal.inputs.size for goal in MorphTask(morphogen=morphogen).goals)
    monkeypatch.setattr(morph, "MAX_GOAL_VALUES", value_count - 1)
    with pytest.raises(ValueError, match=f"hold {value_count:,} values"):
        MorphTask(morphogen=morphogen)
