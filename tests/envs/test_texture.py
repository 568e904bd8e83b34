"""The texture task: its targets, its score and its episodes."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import skimage.data
from PIL import Image
from scipy.ndimage import gaussian_filter

from nca_envs import CellVecEnv, parallel_env
from nca_envs.errors import MissingFileError
from nca_envs.texture.images import load_texture
from nca_envs.texture.procedural import TEXTURES
from nca_envs.texture.statistics import compute_statistics
from nca_envs.texture.task import TextureTask
from tests.envs.small_envs import play_idle_episode
from tests.oracles import texture as oracle

ENV_ID = "NCA/Texture-v0"
every_texture = pytest.mark.parametrize("name", [*TEXTURES, "brick", "grass", "gravel"])


@functools.cache
def make_task(name):
    return TextureTask(target=name if name in TEXTURES else getattr(skimage.data, name)())


def sample_crops(image, side=48, count=16):
    corners = np.random.default_rng(1).integers(np.subtract(image.shape[1:], side - 1), size=(count, 2))
    return np.array([image[:, y : y + side, x : x + side] for y, x in corners])


def compute_scores(name, grids):
    return make_task(name).objective.figures(grids, grids)["score"]


def test_statistics_match_oracle():
    windows = np.array([sample_crops(make_task(name).image)[0] for name in ("spots", "brick")])
    groups = compute_statistics(windows)
    for index, window in enumerate(windows):
        for actual, expected in zip(groups, oracle.compute_statistics(window), strict=True):
            np.testing.assert_allclose(actual[index], expected, atol=1e-3)


@every_texture
@pytest.mark.parametrize("side", [48, 70, 96])
def test_score_of_crops_is_one(name, side):
    scores = compute_scores(name, sample_crops(make_task(name).image, side))
    assert np.median(scores) == pytest.approx(1, abs=0.01)
    assert scores.mean() > 0.95  # By definition, 5% of the windows have a positive error.


def test_score_of_crops_outside_target_is_near_one():
    pixels = load_texture(skimage.data.gravel())
    objective = TextureTask(target=pixels[:96]).objective
    crops = sample_crops(make_task("gravel").image[:, 96:])
    assert objective.figures(crops, crops)["score"].mean() > 0.9


@every_texture
def test_score_of_starting_noise_is_zero(name):
    grids = np.array([make_task(name).draw(np.random.default_rng(seed)).grid for seed in range(1, 9)])
    assert compute_scores(name, grids).max() < 0.01


@every_texture
def test_score_of_mean_color_is_low(name):
    crops = sample_crops(make_task(name).image)
    assert compute_scores(name, np.ones_like(crops) * crops.mean((2, 3), keepdims=True)).max() < 0.05


@every_texture
def test_score_of_shuffled_pixels_is_low(name):
    crops = sample_crops(make_task(name).image)
    shuffled = np.random.default_rng(0).permutation(crops.reshape(len(crops), 3, -1), axis=2)
    assert compute_scores(name, shuffled.reshape(crops.shape)).mean() < 0.2


@every_texture
@pytest.mark.parametrize(("sigma", "max_score"), [(1, 0.35), (2, 0.15)])
def test_score_of_blurred_copy_is_low(name, sigma, max_score):
    blurred = gaussian_filter(make_task(name).image, (0, sigma, sigma))
    assert compute_scores(name, sample_crops(blurred)).mean() < max_score


@pytest.mark.parametrize(("name", "other"), list(itertools.permutations(TEXTURES, 2)))
def test_score_of_other_texture_is_low(name, other):
    assert compute_scores(name, sample_crops(make_task(other).image)).mean() < 0.25


def test_score_depends_on_orientation():
    assert compute_scores("stripes", np.rot90(sample_crops(make_task("stripes").image), axes=(2, 3))).mean() < 0.2


def test_score_ignores_hidden_channels_and_clips_colors():
    grids = np.random.default_rng(0).normal(0.5, 1, (2, 16, 48, 48)).astype(np.float32)
    errors = make_task("mosaic").objective.errors
    np.testing.assert_array_equal(errors(grids, grids), errors(grids[:, :3].clip(0, 1), grids))


@pytest.mark.parametrize("corner", [np.s_[..., :20, :20], np.s_[..., -20:, -20:]])
def test_error_covers_whole_grid(corner):
    grids = make_task("mosaic").image[None, :, :70, :110].copy()
    grids[corner] = 0
    assert make_task("mosaic").objective.errors(grids, grids)[0] > 0.1


def test_error_of_small_grid_equals_that_of_its_tiling():
    grids = sample_crops(make_task("spots").image, 16)
    errors = make_task("spots").objective.errors
    np.testing.assert_array_equal(errors(grids, grids), errors(np.tile(grids, (3, 3)), grids))


def test_failure_mask_marks_half_erased_grid():
    grids = sample_crops(make_task("mosaic").image, count=2)
    grids[1, :, :24] = 0
    assert make_task("mosaic").objective.get_failure_mask(grids, grids).tolist() == [False, True]


@pytest.mark.parametrize(
    ("width", "height", "size", "expected_shape"),
    [
        (400, 300, None, (192, 256)),
        (100, 150, None, (150, 100)),
        (8, 16, None, (128, 64)),
        (3000, 100, None, (100, 200)),
        (400, 300, 90, (90, 120)),
    ],
)
def test_load_texture_scales_shorter_side(width, height, size, expected_shape):
    pixels = load_texture(np.random.default_rng(0).random((height, width, 3)), size)
    assert pixels.shape == (*expected_shape, 3)
    np.testing.assert_array_equal(load_texture(pixels, size), pixels)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("LA", "png"), ("P", "gif"), ("RGBA", "png"), ("RGB", "jpg"), ("CMYK", "tif"), ("I;16", "png")],
)
def test_load_texture_reads_image_modes(tmp_path, mode, suffix):
    levels = skimage.data.brick()[:80, :100]
    image = Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    image.save(tmp_path / f"brick.{suffix}")
    assert abs(load_texture(tmp_path / f"brick.{suffix}") - levels[..., None].astype(float)).mean() < 2


def test_load_texture_composites_over_white():
    assert (load_texture(Image.new("RGBA", (64, 64), (255, 0, 0, 51))) == (255, 204, 204)).all()


def test_missing_target_lists_built_in_names():
    with pytest.raises(MissingFileError, match="mosaic, spots, stripes, weave, got 'gecko'"):
        gym.make(ENV_ID, target="gecko")


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"target": np.zeros((3, 64, 64))}, r"`target` .* shape \(3, 64, 64\)"),
        ({"target": np.full((64, 64), 2.0)}, "`target` must be from 0 to 1"),
        ({"target": np.full((64, 64), np.nan)}, "`target` must be from 0 to 1"),
        ({"target": np.full((64, 64), 0.5)}, "more than one color"),
        ({"target": np.random.default_rng(1).random((96, 96, 3))}, "distinguishable from the starting noise"),
        ({"target": np.pad([[0.1]], 64)}, "distinguishable from a black grid"),
        ({"target_size": 32}, "`target_size` must be an integer from 64"),
        ({"grid_size": 4}, "`grid_size` must be an integer from 8"),
        ({"grid_size": (8, 8, 8)}, "`grid_size` must be one side length"),
        ({"channels": 2}, "`channels` must be an integer from 3"),
        ({"damage": "edge"}, "`damage` must be one of 'disc'"),
    ],
)
def test_invalid_kwarg_raises(kwargs, message):
    with pytest.raises(ValueError, match=message):
        gym.make(ENV_ID, **kwargs)


def test_grid_size_is_independent_of_target():
    env = gym.make(ENV_ID, grid_size=(20, 300))
    assert env.reset(seed=0)[0].shape == (16, 20, 300)
    np.testing.assert_array_equal(env.unwrapped.task.image, make_task("mosaic").image)


def test_idle_episode_is_damaged_at_step_64_and_scores_zero():
    infos = play_idle_episode(gym.make(ENV_ID))
    assert [info["damaged"] for info in infos] == [False] * 64 + [True] * 65
    assert infos[-1]["score"] < 0.05


def test_damage_disc_wraps_around_edges():
    task = make_task("mosaic")
    masks = np.array([task.draw_wound(task.damage, task.target, np.random.default_rng(seed)) for seed in range(50)])
    assert masks.mean((1, 2)).min() > 0.95 * np.pi * 0.2**2
    assert masks.mean((1, 2)).max() < 1.05 * np.pi * 0.35**2
    assert (masks[:, 0] & masks[:, -1]).any()


def test_reward_for_reaching_crop_is_positive():
    env = gym.make(ENV_ID, fire_rate=1, channels=3)
    observation, info = env.reset(seed=0)
    task = env.unwrapped.task
    _, reward, _, _, final_info = env.step(task.target - observation)
    empty = np.zeros_like(observation)[None]
    assert reward == pytest.approx(info["error"] / task.objective.errors(empty, empty)[0])
    assert final_info["score"] == 1


@pytest.mark.parametrize("make_view", [CellVecEnv, parallel_env])
def test_view_of_cells_is_refused(make_view):
    with pytest.raises(ValueError, match="scores whole grids"):
        make_view(ENV_ID)
