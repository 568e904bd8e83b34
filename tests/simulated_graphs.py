"""CUDA graphs simulated on the CPU: a capture records torch's operations, and a replay runs them without any Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nca_policies import cuda_graphs

aten = torch.ops.aten
SYNCHRONIZING_OPERATIONS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in SYNCHRONIZING_OPERATIONS:
            raise RuntimeError(f"{operation} synchronizes with the device")
        outputs = operation(*args, **kwargs or {})
        # Aliases, so that the record holds the memory and not the tensor objects, as a graph does.
        self.calls.append((operation, *tree_map_only(torch.Tensor, aten.alias, (args, kwargs or {}, outputs))))
        return outputs


def capture_operations(function):
    with OperationRecorder() as recorder:
        outputs = function()

    @torch.no_grad()
    def replay():
        for operation, args, kwargs, recorded in recorder.calls:
            if operation.is_view or torch.Tag.inplace_view in operation.tags:
                continue
            for target, value in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(target, torch.Tensor) and target.data_ptr() != value.data_ptr():
                    target.copy_(value)
        return outputs

    return replay


def simulate_graphs(monkeypatch, capture=capture_operations):
    """Make every `GraphedFunction` capture on the CPU, with `capture`."""
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: torch._C._len_torch_dispatch_stack() == 0)
    monkeypatch.setattr(cuda_graphs, "make_capture", lambda device, generators: capture)
