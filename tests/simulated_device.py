"""A device that is not the CPU, for machines without a GPU.

Its tensors have real values. Like GPU tensors, they cannot be mixed with CPU tensors or converted to NumPy.
"""

import contextlib
from unittest import mock

import torch
import torch._lazy.ts_backend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Only the backend's name is used. Its kernels never run.
NAME = "lazy"
torch._lazy.ts_backend.init()
aten = torch.ops.aten
# A GPU takes the CPU's tensors as indices.
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default)


class SimulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {
            "strides": cpu_tensor.stride(),
            "storage_offset": cpu_tensor.storage_offset(),
            "dtype": cpu_tensor.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, cpu_tensor.shape, device=f"{NAME}:0", **layout)
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_operation(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu_tensor.tolist()

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        copied._is_param = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(id(self), copied)


def _run_operation(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    on_device = any(isinstance(tensor, SimulatedTensor) for tensor in tensors)
    on_cpu = any(not isinstance(tensor, SimulatedTensor) and tensor.ndim for tensor in tensors)
    may_mix = operation is aten.copy_.default or (operation in _INDEXING and isinstance(args[0], SimulatedTensor))
    if on_device and on_cpu and not may_mix:
        raise RuntimeError(f"{operation} was given tensors on two devices")
    if kwargs.get("device") is not None:
        on_device = kwargs["device"].type == NAME
        kwargs = kwargs | {"device": torch.device("cpu")}
    cpu_args, cpu_kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs))
    result = operation(*cpu_args, **cpu_kwargs)
    if operation._schema.is_mutable:
        return args[0]
    return tree_map_only(torch.Tensor, SimulatedTensor, result) if on_device else result


class _SimulatedDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run_operation(operation, args, kwargs or {})


@contextlib.contextmanager
def simulated_device():
    torch.__future__.set_swap_module_params_on_conversion(True)  # So that optimizers keep their parameters.
    try:
        with _SimulatedDeviceMode(), mock.patch.object(torch, NAME, create=True):
            yield NAME
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
