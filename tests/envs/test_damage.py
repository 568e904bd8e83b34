import numpy as np
import pytest

from nca_envs.morphogenesis.damage import FAMILIES, TargetGeometry, draw_family
from nca_envs.morphogenesis.task import PictureTask


def make_square_geometry(hole=0):
    """Return the geometry of a white 40 px square at indices 30 to 69 of a grid that clips no damage mask."""
    target = np.zeros((4, 100, 100), np.float32)
    target[:, 30:70, 30:70] = 1
    target[:, 50 - hole : 50 + hole, 50 - hole : 50 + hole] = 0
    return TargetGeometry(target, 40)


def draw_masks(family, geometry=None):
    rng = np.random.default_rng(0)
    return [draw_family(family, geometry or make_square_geometry(), rng) for _ in range(60)]


def compute_center(mask):
    return np.argwhere(mask).mean(0)


def compute_radius(mask):
    return (mask.sum() / np.pi) ** 0.5


@pytest.mark.parametrize("family", FAMILIES)
def test_damage_removes_5_to_80_percent(family):
    task = PictureTask()
    for mask in draw_masks(family, geometry=task.anatomy):
        assert 0.05 <= np.square(task.target[:, mask]).sum() / np.square(task.target).sum() <= 0.8


def test_disc_families_have_documented_size_and_position():
    radii = [compute_radius(mask) for mask in draw_masks("disc")]
    assert 5.8 < min(radii) < 7
    assert 12 < max(radii) < 13.1
    for mask in draw_masks("disc"):
        assert compute_center(mask).min() >= 30
        assert compute_center(mask).max() <= 69
    for mask in draw_masks("central"):
        assert compute_radius(mask) == pytest.approx(8, abs=0.2)
        assert (compute_center(mask) == 49.5).all()
    for mask in draw_masks("edge"):
        assert compute_radius(mask) == pytest.approx(10, abs=0.2)
        assert {30, 69} & set(compute_center(mask))
    assert max(mask.sum() for mask in draw_masks("multiple")) == 6 * 29  # A disc of radius 3 has 29 cells.


def test_straight_families_have_documented_shape():
    for mask in draw_masks("horizontal"):
        assert mask.all(1).sum() == 5
        assert mask.sum() == 500
    for mask in draw_masks("vertical"):
        assert mask.all(0).sum() == 5
        assert mask.sum() == 500
    for mask in draw_masks("rectangle"):
        height, width = mask.any(1).sum(), mask.any(0).sum()
        assert 9 <= min(height, width) <= max(height, width) <= 21
        assert mask.sum() == height * width
    half_planes = draw_masks("catastrophic")
    assert all((mask ^ mask[::-1, ::-1]).all() for mask in half_planes)
    assert len({tuple(compute_center(mask) > 49.5) for mask in half_planes}) == 4


def test_draw_wound_samples_families_uniformly():
    task, rng = PictureTask(), np.random.default_rng(0)
    horizontal = [task.draw_wound(["horizontal", "vertical"], task.target, rng).all(1).any() for _ in range(400)]
    assert np.mean(horizontal) == pytest.approx(0.5, abs=0.08)


def test_undrawable_damage_raises():
    with pytest.raises(ValueError, match="can remove 5% to 80% of the target, got 'central'"):
        draw_masks("central", geometry=make_square_geometry(hole=12))
    with pytest.raises(ValueError, match=r"must return booleans of shape \(32, 32\)"):
        PictureTask(damage=lambda target, rng: target[3]).check_trainable()
