"""`GrowingRule.from_state_dict` against modules that are written as the public PyTorch ports are."""

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from nca_policies import GrowingRule, load, save
from nca_training import evaluate
from tests.outside import DATA, needs_data

CHANNELS = 5
IDENTITY = torch.tensor([[0.0, 0, 0], [0, 1, 0], [0, 0, 0]])
SOBEL_X = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
SOBEL_Y = SOBEL_X.T
LAPLACIAN = torch.tensor([[1.0, 2, 1], [2, -12, 2], [1, 2, 1]])
BY_FILTER_XY = {"feature_order": "by_filter", "gradient_order": "xy"}


def apply_filter(grids, weights):
    return F.conv2d(grids, weights.repeat(CHANNELS, 1, 1, 1), padding=1, groups=CHANNELS)


class TransposingLinearPort(nn.Module):
    """It swaps the spatial axes before filtering, stores no filters, and has no second bias."""

    def __init__(self):
        super().__init__()
        self.fc0 = nn.Linear(3 * CHANNELS, 7)
        self.fc1 = nn.Linear(7, CHANNELS, bias=False)

    def forward(self, grids):
        grids = grids.mT
        features = torch.cat([grids, apply_filter(grids, SOBEL_X / 8), apply_filter(grids, SOBEL_Y / 8)], 1)
        return self.fc1(self.fc0(features.transpose(1, 3)).relu()).permute(0, 3, 1, 2)


class DepthwisePort(nn.Sequential):
    def __init__(self, *filters, hidden=7):
        feature_count = len(filters) * CHANNELS
        perception = nn.Conv2d(CHANNELS, feature_count, 3, padding=1, groups=CHANNELS, bias=False)
        perception.weight.data = torch.stack(filters).repeat(CHANNELS, 1, 1)[:, None]
        super().__init__(perception, nn.Conv2d(feature_count, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, CHANNELS, 1))


class BufferPort(nn.Module):
    """It has bare parameters, registers its output layer first, and stores only the x filter."""

    def __init__(self):
        super().__init__()
        self.w2 = nn.Parameter(torch.randn(CHANNELS, 7))
        self.b2 = nn.Parameter(torch.randn(CHANNELS))
        self.w1 = nn.Parameter(torch.randn(7, 3 * CHANNELS))
        self.b1 = nn.Parameter(torch.randn(7))
        self.register_buffer("sobel", -SOBEL_X / 4)

    def forward(self, grids):
        features = torch.cat([grids, apply_filter(grids, self.sobel), apply_filter(grids, self.sobel.T)], 1)
        hidden = F.linear(features.movedim(1, -1), self.w1, self.b1).relu()
        return F.linear(hidden, self.w2, self.b2).movedim(-1, 1)


class StackPort(nn.Module):
    def __init__(self, *filters):
        super().__init__()
        self.register_buffer("filters", torch.stack(filters))
        self.layers = nn.Sequential(
            nn.Conv2d(len(filters) * CHANNELS, 7, 1, bias=False), nn.ReLU(), nn.Conv2d(7, CHANNELS, 1)
        )

    def forward(self, grids):
        return self.layers(torch.cat([apply_filter(grids, weights) for weights in self.filters], 1))


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def compute_max_difference(rule, module):
    grids = torch.rand(2, CHANNELS, 4, 6)
    with torch.no_grad():
        return float((rule(grids) - module(grids)).abs().max())


PORTS = {
    "transposing": (TransposingLinearPort, "by_filter", "yx"),
    "depthwise": (lambda: DepthwisePort(IDENTITY, SOBEL_X / 8, SOBEL_Y / 8), "by_channel", "xy"),
    "unscaled": (lambda: DepthwisePort(IDENTITY, SOBEL_Y, SOBEL_X), "by_channel", "yx"),
    "equal-widths": (lambda: DepthwisePort(IDENTITY, SOBEL_X, SOBEL_Y, hidden=CHANNELS), "by_channel", "xy"),
    "laplacian": (lambda: DepthwisePort(IDENTITY, SOBEL_X, SOBEL_Y, LAPLACIAN), "by_channel", "xy"),
    "bare-parameters": (BufferPort, "by_filter", "xy"),
    "identity-last": (lambda: StackPort(SOBEL_X / 3, -SOBEL_Y, 2 * IDENTITY), "by_filter", "xy"),
    "laplacian-second": (lambda: StackPort(IDENTITY, LAPLACIAN / 16, SOBEL_Y, SOBEL_X), "by_filter", "yx"),
}


@pytest.mark.parametrize(("make_module", "feature_order", "gradient_order"), PORTS.values(), ids=PORTS)
@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_from_state_dict_matches_port(make_module, feature_order, gradient_order, prefix):
    module = make_module()
    state_dict = module.state_dict(prefix=prefix)
    rule = GrowingRule.from_state_dict(state_dict, feature_order=feature_order, gradient_order=gradient_order)
    assert compute_max_difference(rule, module) < 1e-4


@pytest.mark.parametrize(("feature_order", "gradient_order"), [("by_filter", "xy"), ("by_channel", "yx")])
def test_from_state_dict_wrong_order_changes_updates(feature_order, gradient_order):
    module = TransposingLinearPort()
    rule = GrowingRule.from_state_dict(module.state_dict(), feature_order=feature_order, gradient_order=gradient_order)
    assert compute_max_difference(rule, module) > 0.01


def test_from_state_dict_uses_filters_added_by_caller():
    module = DepthwisePort(IDENTITY, SOBEL_X, SOBEL_Y)
    state_dict = module.state_dict() | {"filters": torch.stack([IDENTITY, SOBEL_X, SOBEL_Y]).int()}
    del state_dict["0.weight"]
    rule = GrowingRule.from_state_dict(state_dict, feature_order="by_channel", gradient_order="xy")
    assert compute_max_difference(rule, module) < 1e-4


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.bfloat16, torch.Tensor.double])
def test_from_state_dict_accepts_other_array_types(convert):
    module = BufferPort().bfloat16().float()
    state_dict = {key: convert(tensor) for key, tensor in module.state_dict().items()}
    assert compute_max_difference(GrowingRule.from_state_dict(state_dict, **BY_FILTER_XY), module) < 1e-4


def test_from_state_dict_rule_survives_save_and_load(tmp_path):
    module = BufferPort()
    save(GrowingRule.from_state_dict(module.state_dict(), **BY_FILTER_XY), tmp_path / "agent.pt")
    assert compute_max_difference(load(tmp_path / "agent.pt"), module) < 1e-4


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"fc2.weight": torch.ones(7, 7)}, r"neither.*'fc2.weight': \(7, 7\)"),
        ({"norm.weight": torch.ones(7), "norm.bias": torch.ones(7)}, "neither.*norm.weight"),
        ({"gain": torch.ones(CHANNELS)}, "neither.*gain"),
        ({"fc0.bias": torch.ones(8)}, "neither.*fc0.bias"),
        ({"fc0.weight": torch.ones(7, 9 * CHANNELS)}, r"two Linear.*\(7, 45\)"),
        ({"fc0.weight": torch.ones(3 * CHANNELS, 7), "fc1.weight": torch.ones(7, CHANNELS)}, "from_arrays"),
        ({"fc0.weight": torch.ones(7, 4 * CHANNELS)}, r"\(4, 3, 3\) tensor"),
        ({"fc0.bias": torch.full((7,), torch.nan)}, "fc0.bias.*finite"),
        ({"learned": torch.arange(9.0).view(3, 3)}, "learned.*multiple of the identity"),
        ({"laplacian": LAPLACIAN}, "must be among"),
        ({"x": SOBEL_X, "y": -SOBEL_Y}, "different scales"),
        ({"x": SOBEL_X, "scaled_x": SOBEL_X / 8}, "one scale"),
        ({"filters": torch.stack([IDENTITY, SOBEL_X, SOBEL_Y] * CHANNELS)}, "must be 'by_channel'"),
        ({"filters": torch.stack([SOBEL_X, SOBEL_Y] * CHANNELS)}, "neither `feature_order`"),
        ({"epoch": 3}, "epoch.*got int"),
        ({"model": {}, "epoch": 3}, r"nested dicts under \['model'\]"),
    ],
)
def test_from_state_dict_other_architecture_raises(entries, message):
    with pytest.raises(ValueError, match=message):
        GrowingRule.from_state_dict(TransposingLinearPort().state_dict() | entries, **BY_FILTER_XY)


@pytest.mark.parametrize("hidden_size", [7, CHANNELS])
def test_from_state_dict_does_not_guess_bias_of_bare_parameters(hidden_size):
    state_dict = {"w1": np.ones((hidden_size, 3 * CHANNELS)), "w2": np.ones((CHANNELS, hidden_size))}
    key = "b2" if hidden_size == CHANNELS else "gain"
    with pytest.raises(ValueError, match=f"neither.*{key}"):
        GrowingRule.from_state_dict(state_dict | {key: np.ones(CHANNELS)}, **BY_FILTER_XY)


@pytest.mark.parametrize("source", ["model.pt", nn.Identity()])
def test_from_state_dict_non_mapping_raises(source):
    with pytest.raises(TypeError, match=r"module\.state_dict"):
        GrowingRule.from_state_dict(source, **BY_FILTER_XY)


@pytest.mark.parametrize("name", BY_FILTER_XY)
def test_from_state_dict_requires_valid_orders(name):
    state_dict = BufferPort().state_dict()
    with pytest.raises(TypeError, match=name):
        GrowingRule.from_state_dict(state_dict, **{key: BY_FILTER_XY[key] for key in BY_FILTER_XY if key != name})
    with pytest.raises(ValueError, match=name):
        GrowingRule.from_state_dict(state_dict, **BY_FILTER_XY | {name: "auto"})


@pytest.mark.parametrize("name", ["model.pt", "model.PTH", "model.bin"])
@pytest.mark.parametrize("is_zip", [True, False])
def test_load_torch_file_points_to_from_state_dict(tmp_path, name, is_zip):
    torch.save(BufferPort().state_dict(), tmp_path / name, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match=r"from_state_dict\(torch.load\(.*weights_only=True"):
        load(tmp_path / name)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_load_foreign_safetensors_points_to_from_state_dict(tmp_path, metadata):
    safetensors.torch.save_file(BufferPort().state_dict(), tmp_path / "model.safetensors", metadata)
    with pytest.raises(ValueError, match=r"from_state_dict\(safetensors"):
        load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("function", [load, evaluate])
def test_state_dict_as_agent_points_to_from_state_dict(function):
    with pytest.raises(TypeError, match="from_state_dict"):
        function(BufferPort().state_dict())


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(("gradient_order", "heals"), [("yx", True), ("xy", False)])
def test_public_port_lizard_heals_only_in_its_gradient_order(gradient_order, heals):
    state_dict = safetensors.torch.load_file(DATA / "pytorch-port" / "lizard.safetensors")
    rule = GrowingRule.from_state_dict(state_dict, feature_order="by_filter", gradient_order=gradient_order)
    options = {"families": ["disc"], "episodes": 8, "probes": False, "failure_steps": 0}
    (row,) = evaluate(rule, env="NCA/Regrow-v0", target=DATA / "emoji" / "lizard.png", **options).rows
    assert (row["final_error"] < 4e-3) == heals
