"""Voxel targets: .vox files, 3-D damage masks and rendering."""

import struct

import gymnasium as gym
import numpy as np
import pytest

from nca_envs import VoxelTask, load_target, load_voxels
from nca_envs.morphogenesis.damage import FAMILIES
from nca_envs.morphogenesis.rendering import project_cube_centers, render_cubes
from tests.outside import DATA, needs_data

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def pack_ints(*values):
    return struct.pack(f"<{len(values)}i", *values)


def pack_chunk(chunk_id, content, children=b""):
    return chunk_id + pack_ints(len(content), len(children)) + content + children


def pack_dict(**pairs):
    words = [word.encode() for pair in pairs.items() for word in pair]
    return pack_ints(len(pairs)) + b"".join(pack_ints(len(word)) + word for word in words)


def pack_model(size, *voxels):
    return pack_chunk(b"SIZE", pack_ints(*size)) + pack_chunk(
        b"XYZI", pack_ints(len(voxels)) + np.uint8(voxels).tobytes()
    )


def pack_transform(node_id, child, layer=0, node_attributes=None, **frame):
    content = (
        pack_ints(node_id) + pack_dict(**node_attributes or {}) + pack_ints(child, -1, layer, 1) + pack_dict(**frame)
    )
    return pack_chunk(b"nTRN", content)


def pack_group(node_id, *children):
    return pack_chunk(b"nGRP", pack_ints(node_id) + pack_dict() + pack_ints(len(children), *children))


def pack_shape(node_id, model_index):
    return pack_chunk(b"nSHP", pack_ints(node_id) + pack_dict() + pack_ints(1, model_index) + pack_dict())


PALETTE = pack_chunk(b"RGBA", np.uint8([(*color, 255) for color in (RED, GREEN, BLUE)]).tobytes().ljust(1024, b"\0"))
BAR = pack_model((3, 1, 1), (0, 0, 0, 1), (1, 0, 0, 2), (2, 0, 0, 3))
DOT = pack_model((1, 1, 1), (0, 0, 0, 3))


@pytest.fixture
def read_chunks(tmp_path):
    """Return a function that loads a .vox file made of `chunks`, and returns its colors by voxel index."""

    def read_colors(*chunks):
        path = tmp_path / "model.vox"
        path.write_bytes(b"VOX " + pack_ints(200) + pack_chunk(b"MAIN", b"", b"".join(chunks)))
        volume = load_voxels(path)
        return {tuple(index): tuple((255 * volume[:3, *index]).round()) for index in np.argwhere(volume[3]).tolist()}

    return read_colors


def test_vox_with_scene_and_materials_equals_bare_model(read_chunks):
    bare = read_chunks(BAR, PALETTE)
    assert bare == {(0, 0, 0): RED, (1, 0, 0): GREEN, (2, 0, 0): BLUE}
    scene = pack_transform(0, 1, -1), pack_group(1, 2), pack_transform(2, 3, _t="5 -7 20"), pack_shape(3, 0)
    extras = (
        pack_chunk(b"MATL", pack_ints(1) + pack_dict(_type="_metal")),
        pack_chunk(b"rOBJ", pack_dict()),
        pack_chunk(b"IMAP", bytes(256)),
    )
    assert (
        read_chunks(
            BAR, *scene, pack_chunk(b"LAYR", pack_ints(0) + pack_dict(_name="a") + pack_ints(-1)), PALETTE, *extras
        )
        == bare
    )
    assert read_chunks(pack_chunk(b"PACK", pack_ints(2)), BAR, DOT, PALETTE) == bare  # The first frame of an animation.


def test_vox_scene_rotates_translates_and_hides_models(read_chunks):
    quarter_turn = str(0b0010001)  # The rows are (0, −1, 0), (1, 0, 0) and (0, 0, 1), so x becomes y.
    actual = read_chunks(
        BAR,
        DOT,
        *(pack_transform(0, 1, -1), pack_group(1, 2, 4, 6, 8)),
        *(pack_transform(2, 3, _r=quarter_turn), pack_shape(3, 0)),
        *(pack_transform(4, 5, _t="-1 0 2"), pack_shape(5, 1)),
        pack_transform(6, 5, node_attributes={"_hidden": "1"}, _t="9 9 9"),
        pack_transform(8, 5, layer=2, _t="-9 0 0"),
        pack_chunk(b"LAYR", pack_ints(2) + pack_dict(_hidden="1") + pack_ints(-1)),
        PALETTE,
    )
    assert actual == {(0, 0, 0): RED, (0, 1, 0): GREEN, (0, 2, 0): BLUE, (0, 1, 2): BLUE}


def test_vox_skips_shape_node_without_models(read_chunks):
    scene = pack_transform(0, 1), pack_group(1, 2, 4), pack_transform(2, 3), pack_shape(3, 0), pack_transform(4, 5)
    assert read_chunks(BAR, *scene, pack_chunk(b"nSHP", pack_ints(5, 0, 0)), PALETTE) == read_chunks(BAR, PALETTE)


@pytest.mark.parametrize("color_count", [2, 255, 256])
def test_vox_reads_palette_of_any_sufficient_length(read_chunks, color_count):
    colors = np.uint8([(index, 0, 7, 255) for index in range(color_count)])
    last_index = min(color_count, 255)
    actual = read_chunks(
        pack_model((2, 1, 1), (0, 0, 0, 1), (1, 0, 0, last_index)), pack_chunk(b"RGBA", colors.tobytes())
    )
    assert actual == {(0, 0, 0): (0, 0, 7), (1, 0, 0): (last_index - 1, 0, 7)}


def test_vox_without_palette_uses_default_palette(read_chunks):
    colors = {1: (255, 255, 255), 2: (255, 255, 204), 7: (255, 204, 255), 215: (0, 0, 51), 216: (238, 0, 0)}
    colors |= {226: (0, 238, 0), 245: (0, 0, 17), 255: (17, 17, 17)}
    voxels = [(x, 0, 0, color_index) for x, color_index in enumerate(colors)]
    assert list(read_chunks(pack_model((8, 1, 1), *voxels)).values()) == list(colors.values())


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([BAR[:-2]], "truncated"),
        ([pack_model((1, 1, 1), (0, 0, 1, 1))], "outside its size"),
        ([PALETTE], "missing node or model"),
        ([pack_model((2, 2, 2))], "visible voxels, got 0"),
        ([BAR, pack_transform(0, 1), pack_group(1, 0)], "a cycle"),
        ([BAR, pack_transform(0, 1, _r="15"), pack_shape(1, 0)], "must encode a permutation"),
        ([BAR, pack_group(0, 1, 2), pack_shape(1, 0), pack_transform(2, 1, _t="0 0 2000000000")], "limit is 256"),
        ([BAR, pack_chunk(b"nGRP", pack_ints(0, 2**31 - 1))], "truncated"),
        ([BAR, pack_chunk(b"RGBA", bytes(8))], "color 3, but the palette has 2"),
        (
            [pack_chunk(b"SIZE", pack_ints(1, 1, 1)), pack_chunk(b"TDCZ", bytes(8)), PALETTE],
            "TDCZ chunks, which are unsupported",
        ),
    ],
)
def test_invalid_vox_error_names_cause(read_chunks, chunks, message):
    with pytest.raises(ValueError, match=message):
        read_chunks(*chunks)


def test_corrupt_vox_loads_or_raises_value_error(read_chunks):
    content = b"".join(
        [
            BAR,
            DOT,
            pack_transform(0, 1),
            pack_group(1, 2, 3),
            pack_shape(2, 1),
            pack_transform(3, 4, _t="1 2 3"),
            pack_shape(4, 0),
        ]
    )
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        try:
            assert read_chunks(bytes(damaged))
        except ValueError:
            error_count += 1
    assert 50 < error_count < 200


def test_loaders_reject_source_of_other_dimensionality(tmp_path):
    with pytest.raises(ValueError, match="NCA/Regenerate3D-v0 or the recipe 'regenerate3d'"):
        load_target("cat.vox")
    (tmp_path / "cat.png").write_bytes(b"\x89PNG")
    with pytest.raises(ValueError, match="does not start with the"):
        load_voxels(tmp_path / "cat.png")
    with pytest.raises(ValueError, match=r"X, Y, Z"):
        load_voxels(np.zeros((5, 5, 4)))


@needs_data
@pytest.mark.parametrize(
    ("name", "spatial_shape", "voxel_count", "color_count"),
    [("penguin", (6, 6, 9), 144, 5), ("cat2", (9, 14, 7), 348, 3), ("bear", (8, 17, 11), 590, 2)],
)
def test_third_party_vox_matches_published_counts(name, spatial_shape, voxel_count, color_count):
    volume = load_voxels(DATA / "voxels" / f"mob_{name}.vox")
    assert volume.shape[1:] == spatial_shape
    assert volume[3].sum() == voxel_count
    assert len(np.unique(volume[:3, volume[3] > 0].T, axis=0)) == color_count


def test_load_voxels_accepts_all_array_layouts_and_resizing_keeps_mass():
    turtle = load_voxels("turtle")
    assert turtle[3].sum() >= 500
    straight = np.pad(np.moveaxis(turtle, 0, -1), ((2, 1), (0, 3), (1, 1), (0, 0)))
    for array in (turtle, straight, (straight * 255).round().astype(np.uint8)):
        np.testing.assert_allclose(load_voxels(array), turtle, atol=1e-6)
    np.testing.assert_array_equal(load_voxels(straight[..., 3] > 0)[3], turtle[3])
    np.testing.assert_allclose(load_voxels(turtle, 32), turtle.repeat(2, 1).repeat(2, 2).repeat(2, 3), atol=1e-6)
    assert load_voxels(turtle, 7).mean() == pytest.approx(turtle.mean())


def test_voxel_damage_masks_are_balls_slabs_and_half_spaces():
    task = VoxelTask(grid_size=30)
    rng = np.random.default_rng(0)
    masks = {name: task.draw_wound([name], task.target, rng) for name in FAMILIES}
    extents = {name: (np.ptp(np.argwhere(mask), axis=0) + 1).tolist() for name, mask in masks.items()}
    assert (extents["horizontal"], extents["vertical"], extents["edge"]) == ([30, 30, 2], [30, 2, 30], [9, 9, 9])
    assert masks["edge"].sum() == pytest.approx(4 / 3 * np.pi * 4**3, rel=0.05)
    assert masks["catastrophic"].mean() == pytest.approx(0.5, abs=0.1)


def test_voxel_seed_has_26_alive_neighbors():
    env = gym.make("NCA/Regenerate3D-v0", start="seed", seed_cell=(4, 5, 6), fire_rate=1)
    env.reset(seed=0)
    grid = env.step(np.full(env.action_space.shape, 0.5, np.float32))[0]
    assert grid[3].astype(bool).sum() == 27
    assert grid[3, 3:6, 4:7, 5:8].all()


def test_render_cubes_occludes_by_depth_with_z_up():
    grids = np.zeros((1, 4, 3, 3, 3), np.float32)
    grids[0, :, 0, 2, 0] = 1, 0, 0, 1
    rows, cols = (np.int64(coordinates) for coordinates in project_cube_centers((3, 3, 3)))
    assert rows[0, 0, 2] < rows[0, 0, 0]
    pixel = rows[0, 2, 0], cols[0, 2, 0]
    assert render_cubes(grids)[0][pixel].argmax() == 0
    assert (render_cubes(grids)[0, 0, 0] == 255).all()
    grids[0, :, 1, 1, 1] = 0, 0, 1, 1
    assert render_cubes(grids)[0][pixel].argmax() == 2
