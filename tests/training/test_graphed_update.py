"""The backpropagation update as a replayed graph. Without a GPU, graphs are simulated on the CPU."""

import copy

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from nca_policies import Soap, cuda_graphs
from nca_training import Callback, DefaultLoss, train
from nca_training.recipes import RECIPES
from nca_training.trainers import backpropagation
from tests.simulated_graphs import capture_operations, simulate_graphs
from tests.training.test_pool import Copy, FromNoise, compute_mean_loss


class Convolution(torch.nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3, padding=1)
        self.weight.data *= 0.1
        self.bias.data.zero_()


SMALL = {"rollout": (3, 4), "batch_size": 2, "pool_size": 20}
# A module runs the reference rollout in eager updates too, so they equal the replays exactly.
TRAINING = SMALL | {"task": Copy, "rule": Convolution, "updates": 20, "progress": False}


class RecordProgress(Callback):
    def __init__(self, *, accepts_skipped_updates=True, stop_at=None):
        self.accepts_skipped_updates = accepts_skipped_updates
        self.stop_at = stop_at
        self.steps = []

    def on_progress(self, run, status):
        self.steps.append(run.done)
        self.graph_count = run.trainer.graphed_update.graph_count
        if run.done == self.stop_at:
            raise KeyboardInterrupt


def assert_equal_weights(first, second):
    torch.testing.assert_close(first.agent.state_dict(), second.agent.state_dict(), rtol=0, atol=0)


def train_eagerly(monkeypatch, **settings):
    """Train with the rollout lengths and windows of graphs, but call every function directly."""
    with monkeypatch.context() as patch:
        patch.setattr(cuda_graphs.GraphedFunction, "__call__", lambda self, *args: self.function(*args))
        return train("grow", **settings)


class HostDataRecorder(TorchFunctionMode):
    """Records the calls that copy host data to the device, which the meta device allows and a capture does not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        operands = tree_leaves((args, kwargs))
        has_array = any(isinstance(x, np.ndarray) or (torch.is_tensor(x) and x.is_cpu and x.ndim) for x in operands)
        is_conversion = function.__name__ in ("tensor", "as_tensor", "new_tensor") and not torch.is_tensor(args[-1])
        if has_array or is_conversion:
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def make_meta_trainer(recipe, settings):
    return backpropagation.PoolTrainer(RECIPES[recipe].settings.changed(SMALL | settings | {"device": "meta"}))


def record_host_data(trainer):
    """Return the calls of an update that use host data. As with graphs, an earlier update may cache constants."""
    recorder = HostDataRecorder()

    def run_recorded(update, *args):
        update.generator = None  # As on CUDA.
        with recorder:
            return update(*args)

    trainer.launch_update(4)
    trainer.graphed_update.function = run_recorded
    trainer.launch_update(4)
    return recorder.names


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("regenerate", {"target_size": 6}),
        ("regenerate", {"target_size": 6, "rule": "brainca", "optimizer": "adam"}),
        ("morph", {"target_size": 6, "perception": "learned"}),
        ("regenerate3d", {"target_size": 6}),
        ("maze", {}),
        ("texture", {}),
        ("grow", {"task": FromNoise, "loss": compute_mean_loss, "loss_count": 2}),
    ],
)
def test_update_runs_on_meta_device(recipe, settings):
    """Meta tensors have no values, so reading one on the host raises. The fourth update has state noise."""
    trainer = make_meta_trainer(recipe, settings)
    result = trainer.launch_update(4).result
    assert result.summary.is_meta
    assert len(trainer.optimizer.state) == len(list(trainer.agent.parameters()))
    assert record_host_data(trainer) == []


def test_record_host_data_finds_constant_in_loss():
    def compute_loss_with_constant(states, targets):
        return compute_mean_loss(states, targets) * states.new_tensor([2.0])

    trainer = make_meta_trainer("grow", {"task": FromNoise, "loss": compute_loss_with_constant})
    assert record_host_data(trainer) == ["new_tensor"]


@pytest.mark.parametrize("settings", [{}, {"loss": compute_mean_loss, "optimizer": "adam", "switch_probability": 0.5}])
def test_train_with_graphs_matches_eager_updates(graph_device, monkeypatch, settings):
    settings = TRAINING | settings | {"device": graph_device}
    recorder = RecordProgress()
    graphed = train("grow", **settings, callbacks=[recorder])
    assert recorder.graph_count > 0
    assert_equal_weights(graphed, train_eagerly(monkeypatch, **settings))


def test_train_with_failed_capture_matches_eager_updates(graph_device, monkeypatch):
    def compute_loss_with_host_read(states, targets):
        return compute_mean_loss(states, targets) / (1 + states.abs().max().item())

    settings = TRAINING | {"device": graph_device, "loss": compute_loss_with_host_read}
    with pytest.warns(RuntimeWarning, match="The training update runs without a CUDA graph.*capture failed"):
        run = train("grow", **settings)
    assert_equal_weights(run, train_eagerly(monkeypatch, **settings))


def test_train_with_wrong_replay_matches_eager_updates(monkeypatch):
    def capture_without_replay(function):
        outputs = capture_operations(function)()
        return lambda: outputs

    simulate_graphs(monkeypatch, capture=capture_without_replay)
    with pytest.warns(RuntimeWarning, match="results differ") as warnings:
        run = train("grow", **TRAINING)
    assert any("The training update" in str(warning.message) for warning in warnings)
    assert_equal_weights(run, train_eagerly(monkeypatch, **TRAINING))


def test_train_with_graphs_follows_python_state_of_loss(graph_device, monkeypatch):
    class AnnealedLoss:
        call_count = 0

        def __call__(self, states, targets):
            self.call_count += 1
            return DefaultLoss()(states, targets) + (self.call_count > 15) * states.mean((1, 2, 3))

    settings = TRAINING | {"device": graph_device, "loss": AnnealedLoss}
    assert_equal_weights(train("grow", **settings), train_eagerly(monkeypatch, **settings))


def test_train_with_graphs_reads_results_once_per_window(graph_device, monkeypatch):
    read_sizes = []
    copy_to_host = backpropagation.copy_to_host

    def count_reads(summaries, use_masks):
        read_sizes.append(len(summaries))
        return copy_to_host(summaries, use_masks)

    monkeypatch.setattr(backpropagation, "copy_to_host", count_reads)
    settings = TRAINING | {"device": graph_device, "updates": 23}
    batched = train("grow", **settings)
    assert read_sizes == [5, 5, 5, 5, 3]
    recorder = RecordProgress(accepts_skipped_updates=False)
    unbatched = train("grow", **settings, callbacks=[recorder])
    assert recorder.steps == list(range(1, 24))
    assert batched.history == unbatched.history
    assert_equal_weights(batched, unbatched)


def test_resume_with_graphs_inside_window_is_exact(graph_device, tmp_path):
    settings = TRAINING | {"device": graph_device, "switch_probability": 0.5, "loss": compute_mean_loss}
    interrupt = RecordProgress(accepts_skipped_updates=False, stop_at=12)
    with pytest.raises(KeyboardInterrupt):
        train("grow", **settings, out=tmp_path, checkpoint_seconds=0, callbacks=[interrupt])
    assert_equal_weights(train("grow", **settings, resume=tmp_path), train("grow", **settings))


def test_resume_restores_buffers_of_loss(graph_device, tmp_path):
    class RunningMeanLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.ones(()))

        def forward(self, states, targets):
            self.mean.lerp_(states.detach().mean(), 0.1)
            return (states.mean((1, 2, 3)) - self.mean).square()

    settings = TRAINING | {"device": graph_device, "loss": RunningMeanLoss}
    with pytest.raises(KeyboardInterrupt):
        train("grow", **settings, out=tmp_path, checkpoint_seconds=0, callbacks=[RecordProgress(stop_at=10)])
    assert_equal_weights(train("grow", **settings, resume=tmp_path), train("grow", **settings))


def test_train_with_graphs_rolls_back_after_failed_updates(graph_device):
    def compute_undefined_loss(states, targets):
        return states.mean((1, 2, 3)) * torch.nan

    run = train("grow", **TRAINING | {"updates": 36, "pool_size": 8}, device=graph_device, loss=compute_undefined_loss)
    assert [row["rescues"] for row in run.history] == [0] * 29 + [1] * 7
    assert run.history[30]["learning_rate"] < 0.55 * run.history[29]["learning_rate"]


def test_soap_with_graph_matches_reference(graph_device, monkeypatch):
    def fit(device):
        generator = torch.Generator().manual_seed(0)
        shapes = [(4, 4), (3,), (4, 2, 2)]
        weights = [torch.randn(shape, generator=generator, dtype=torch.float64).to(device) for shape in shapes]
        optimizer = Soap(weights, refresh=4, settle=3, weight_decay=0.1)
        for step in range(14):
            if step == 9:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            for weight in weights:
                weight.grad = torch.randn(weight.shape, generator=generator, dtype=torch.float64).to(device)
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            optimizer.step()
        return [weight.cpu() for weight in weights], optimizer._graphed_update.graph_count

    actual, graph_count = fit(graph_device)
    assert graph_count == 1
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: False)
    torch.testing.assert_close(actual, fit("cpu")[0])
