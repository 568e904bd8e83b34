"""Trace one cell's update into a list of register instructions, which the live page interprets.

A rule is defined once, in torch. The tracer runs it on a tensor of register indices instead of values. Indexing and
reshaping only rearrange those indices. An arithmetic operation emits an instruction, and returns the indices of its
output registers.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .packing import JsonValue, encode_floats, encode_integers

# The elementwise operations of page/program.js, by their torch names.
_ELEMENTWISE_OPERATIONS = {
    *("add", "sub", "mul", "div", "maximum", "sqrt", "exp", "sin", "cos"),
    *("relu", "gelu", "silu", "elu", "leaky_relu", "sigmoid", "tanh"),
}
# Operations that emit no instruction. Register 0 holds zero, so zero padding is one of them.
_INDEXING_OPERATIONS = {
    *("__get__", "__getitem__", "__len__", "size", "dim", "is_floating_point", "new_zeros", "zeros_like"),
    *("index_select", "reshape", "view", "flatten", "unflatten", "permute", "transpose", "expand", "contiguous"),
    *("unbind", "chunk", "split", "tensor_split", "squeeze", "unsqueeze", "pad"),
}


class Program:
    """The instructions that compute a cell's update from the states of its neighborhood.

    Args:
        update: a function from the states (K, C) of the K cells in a neighborhood to the center cell's update.
        input_shape: (K, C).
        matrices: weight matrices shared between programs. This program appends those that are missing.
    """

    def __init__(
        self, update: Callable[[Tensor], Tensor], input_shape: tuple[int, int], matrices: list[Tensor]
    ) -> None:
        self._matrices = matrices
        self._instructions: list[JsonValue] = []
        self._constants = {0.0: 0}
        self._register_count = 1
        self._inputs = self._allocate_registers(input_shape)
        self._used_registers: set[int] = set()
        with torch.no_grad():
            self._outputs = self.get_register_indices(update(self.wrap_indices(self._inputs))).flatten()
        self._used_registers.update(self._outputs.tolist())

    def serialize(self) -> dict[str, JsonValue]:
        """Return the program in the format of page/program.js."""
        slots, channels = np.nonzero(np.isin(self._inputs.numpy(), list(self._used_registers)))
        return {
            "registerCount": self._register_count,
            "constants": {
                "registers": encode_integers(list(self._constants.values())),
                "values": list(self._constants),
            },
            "inputs": {
                "registers": encode_integers(self._inputs[slots, channels]),
                "slots": encode_integers(slots),
                "channels": encode_integers(channels),
            },
            "instructions": self._instructions,
            "outputs": encode_integers(self._outputs),
        }

    def wrap_indices(self, indices: Tensor) -> "RegisterTensor":
        """Return `indices` as a tensor whose operations this program traces."""
        registers = indices.as_subclass(RegisterTensor)
        registers.program = self
        return registers

    def get_register_indices(self, operand: Tensor | float) -> Tensor:
        """Return the register indices of `operand`, allocating a register for each new constant."""
        if isinstance(operand, RegisterTensor):
            return operand.as_subclass(Tensor)
        values = torch.as_tensor(operand, dtype=torch.float32)
        for value in values.flatten().tolist():
            if value not in self._constants:
                self._constants[value] = int(self._allocate_registers(()))
        indices = [self._constants[value] for value in values.flatten().tolist()]
        return torch.tensor(indices, dtype=torch.float32).view(values.shape)

    def emit_elementwise(self, operation: str, *operands: Tensor | float) -> "RegisterTensor":
        """Emit `operation` on one or two operands, which are broadcast."""
        indices = torch.broadcast_tensors(*map(self.get_register_indices, operands))
        return self._emit({"operation": operation}, indices, indices[0].shape)

    def emit_linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Emit `torch.nn.functional.linear`."""
        index = next((i for i, matrix in enumerate(self._matrices) if matrix.equal(weight)), len(self._matrices))
        if index == len(self._matrices):
            self._matrices.append(weight.detach())
        shape = (*inputs.shape[:-1], len(weight))
        product = self._emit({"operation": "linear", "matrix": index}, [self.get_register_indices(inputs)], shape)
        return product if bias is None else product + bias

    def _emit(
        self, instruction: dict[str, JsonValue], operands: Sequence[Tensor], shape: Sequence[int]
    ) -> "RegisterTensor":
        for operand in operands:
            self._used_registers.update(operand.flatten().tolist())
        encoded_operands = [encode_integers(operand) for operand in operands]
        self._instructions.append(instruction | {"operands": encoded_operands, "firstOutput": self._register_count})
        return self.wrap_indices(self._allocate_registers(shape))

    def _allocate_registers(self, shape: Sequence[int]) -> Tensor:
        first_index = self._register_count
        self._register_count += int(np.prod(shape))
        return torch.arange(first_index, self._register_count, dtype=torch.float32).view(tuple(shape))


class RegisterTensor(Tensor):
    """A tensor of register indices. `__torch_function__` traces every torch function that is called on it."""

    program: Program

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        call_kwargs = {key: value for key, value in (kwargs or {}).items() if key != "inplace"}
        operands = args[0] if name in ("cat", "stack") else args
        program = next(operand.program for operand in operands if isinstance(operand, RegisterTensor))

        if name in _ELEMENTWISE_OPERATIONS:
            return program.emit_elementwise(name, *args, *_get_float_arguments(call_kwargs))
        if name == "linear":
            return program.emit_linear(*args, **call_kwargs)
        if name in _COMPOSITE_OPERATIONS:
            return _COMPOSITE_OPERATIONS[name](*args, **call_kwargs)
        if name in ("cat", "stack"):
            indices = [program.get_register_indices(operand) for operand in operands]
            return program.wrap_indices(func(indices, *args[1:], **call_kwargs))
        if name not in _INDEXING_OPERATIONS:
            raise ValueError(f"a live page does not support the torch operation {name!r}, which this rule calls")
        result = func(program.get_register_indices(args[0]), *args[1:], **call_kwargs)
        if type(result) is tuple:
            return tuple(map(program.wrap_indices, result))
        return program.wrap_indices(result) if isinstance(result, Tensor) else result


def serialize_matrix(matrix: Tensor) -> dict[str, JsonValue]:
    """Return a weight matrix in the format of page/program.js."""
    return {"rowCount": matrix.shape[0], "columnCount": matrix.shape[1], "values": encode_floats(matrix)}


def _get_float_arguments(call_kwargs: dict[str, object]) -> list[float]:
    """Return the `alpha` of `elu` or the `negative_slope` of `leaky_relu`, which becomes the second operand."""
    return [value for value in call_kwargs.values() if isinstance(value, float)]


def _sum(values: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    total = functools.reduce(torch.add, values.unbind(dim))
    return total.unsqueeze(dim) if keepdim else total


def _softmax(values: Tensor, dim: int) -> Tensor:
    max_value = functools.reduce(torch.maximum, values.unbind(dim))
    exponentials = (values - max_value.unsqueeze(dim)).exp()
    return exponentials / exponentials.sum(dim, keepdim=True)


def _matmul(values: RegisterTensor, weights: Tensor) -> Tensor:
    if weights.ndim == 1:
        return values.program.emit_linear(values, weights[None]).squeeze(-1)
    return values.program.emit_linear(values, weights.T)


def _masked_fill(values: RegisterTensor, mask: Tensor, fill_value: float) -> Tensor:
    get_indices = values.program.get_register_indices
    return values.program.wrap_indices(torch.where(mask, get_indices(fill_value), get_indices(values)))


_COMPOSITE_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "sum": _sum,
    "softmax": _softmax,
    "matmul": _matmul,
    "masked_fill": _masked_fill,
}
