"""Agent files of each version keep their meaning. Never regenerate a fixture."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from nca_envs import GrowingPhysics, Physics
from nca_envs.morphogenesis.seeding import find_seed_cell
from nca_envs.morphogenesis.target import center_in_grid
from nca_envs.storage import read_document
from nca_policies import load, save
from nca_policies.serialization.agent_file import VERSION, list_pretrained, read_record
from nca_policies.serialization.class_registry import RULES
from nca_policies.serialization.migration import from_version_1
from tests.policies.test_custom_code_in_files import Scaled

FIXTURES = Path(__file__).parents[1] / "fixtures"
RING = FIXTURES / "agent-v1-ring.safetensors"


def find_seed_cells(env):
    return np.argwhere(env.reset(seed=0)[0][3]).tolist()


def test_load_version_1_ring_keeps_centered_seed(tmp_path):
    save(load(RING), tmp_path / "again")
    for record in (load(RING).record, read_record(RING), read_record(tmp_path / "again")):
        assert find_seed_cells(record.make_env()) == [[6, 6]]
        np.testing.assert_array_equal(record.make_env().unwrapped.task.picture, record.env_kwargs["target"])
    assert find_seed_cells(record.make_env(target=record.env_kwargs["target"])) != [[6, 6]]


def test_load_current_version_ring_uses_default_seed(tmp_path):
    rule = load(RING)
    del rule.record.env_kwargs["seed_cell"]
    save(rule, tmp_path / "new")
    assert find_seed_cells(read_record(tmp_path / "new").make_env()) != [[6, 6]]


def test_from_version_1_sets_seed_cell_where_default_differs():
    rng = np.random.default_rng(0)
    has_seed_cell = []
    for _ in range(300):
        target_size = int(rng.integers(2, 14))
        grid_size = target_size + int(rng.integers(0, 4))
        image = np.float32(rng.random((target_size, target_size)) < rng.uniform(0.02, 0.3))[None].repeat(4, 0)
        if image.any():
            record = {"env_id": "NCA/Grow-v0", "env_kwargs": {"target": image, "grid_size": grid_size}}
            document = {"kind": "GrowingRule", "settings": {"channels": 4}, "record": record}
            env_kwargs = from_version_1(document)["record"]["env_kwargs"]
            has_seed_cell.append("seed_cell" in env_kwargs)
            assert (
                list(env_kwargs.get("seed_cell") or find_seed_cell(center_in_grid(image, grid_size)))
                == [grid_size // 2] * 2
            )
    assert 50 < sum(has_seed_cell) < len(has_seed_cell) - 50


def test_from_version_1_converts_morphogen_flag():
    settings = {"channels": 6, "active_channels": 4, "morphogen": True}
    document = {"kind": "CellRule", "settings": settings, "morphogen": True, "record": {}}
    before = copy.deepcopy(document)
    assert from_version_1(document) == {
        "kind": "CellRule",
        "settings": {"channels": 6, "active_channels": 4, "input_channels": 2},
        "channels": 6,
        "input_channels": 2,
        "record": {},
    }
    assert document == before


def test_read_record_keeps_pretrained_env_kwargs():
    for name, path in list_pretrained().items():
        stored = read_document(path, "nca-agent", VERSION)["record"]
        assert read_record(name).env_kwargs.keys() == stored["env_kwargs"].keys()


def test_load_version_2_custom_rule():
    rule = load(FIXTURES / "agent-v2-rule.safetensors", rule=partial(Scaled, activation=nn.Tanh))
    # Its weights are 0 and its biases 1.
    np.testing.assert_allclose(rule.predict(np.zeros((4, 3, 3)))[0], 0.75 * np.tanh(1), rtol=1e-6)
    assert rule.record.make_env().action_space.shape == (4, 5, 5)


def test_load_version_2_normalizing_policy():
    policy = load(FIXTURES / "agent-v2-policy.safetensors")
    # It pushes right when the normalized position is above 1. The mean is 2, and the deviation 3.
    assert policy.predict(np.float32([[4.9, 0, 0, 0], [5.1, 0, 0, 0]]), deterministic=True)[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "path", [RING, FIXTURES / "agent-v1.safetensors", *list_pretrained().values()], ids=lambda p: p.stem
)
def test_stored_rule_has_physics_of_recorded_env(path):
    if read_document(path, "nca-agent", VERSION)["kind"] in RULES:
        rule = load(path)
        assert rule.physics.matches(rule.record.make_env().unwrapped.task.physics)
    else:
        assert not hasattr(load(path), "physics")


def test_version_2_built_in_physics_is_restored_from_recipe():
    rule = load(FIXTURES / "agent-v2-always-alive.safetensors")
    expected = Physics(max_update=1, torus=True, state_noise=0.01)
    assert rule.physics.matches(expected)
    assert rule.record.make_env().unwrapped.task.physics.matches(expected)


def test_version_2_torus_and_fire_rate_come_from_record():
    rule = load(FIXTURES / "agent-v2-torus-env.safetensors")
    assert rule.physics.matches(GrowingPhysics(fire_rate=0.75, max_update=1, torus=True))
    assert rule.max_update == 32


def test_version_2_custom_physics_rollout_raises():
    rule = load(FIXTURES / "agent-v2-custom-physics.safetensors")
    with pytest.raises(ValueError, match="custom physics or task"):
        rule.rollout(torch.ones(1, 4, 3, 3), 1)
