"""A differentiable function of a torch module, whose forward pass and gradient are replayed from CUDA graphs."""

import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import cuda_graphs
from .kernels.backend import needs_reference_backward

Outputs = tuple[Tensor | None, ...]

# Whether the caller is inside the function of a `GraphedModule`. Graphs do not nest.
is_nested_call = contextvars.ContextVar("is_nested_call", default=False)


class _BoundFunction(nn.Module):
    """`function` with `module` as its first argument, in the form that `torch.func.functional_call` requires."""

    def __init__(self, function: Callable[..., Outputs], module: Any) -> None:
        super().__init__()
        self.function = function
        self.module = module

    def forward(self, *args: Any) -> Outputs:
        token = is_nested_call.set(True)
        try:
            return self.function(self.module, *args)
        finally:
            is_nested_call.reset(token)


class GraphedModule:
    """`function(module, *args)`, which is differentiable with respect to the module's parameters and to `args`.

    The gradient's graph recomputes the forward pass. No activation is therefore kept between replays, and forward and
    backward passes can be interleaved in any order. The function must have no side effects, and may sample only
    without a gradient.

    Args:
        function: takes the module, then tensors and hashable values.
        module: it is referenced weakly.
        options: those of `GraphedFunction`.
    """

    def __init__(self, function: Callable[..., Outputs], module: nn.Module, **options: Any) -> None:
        self.function = function
        self.get_module = weakref.ref(module)
        self.trainable: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._settings: tuple[Hashable, ...] = ()
        self.forward, self.backward = (
            cuda_graphs.GraphedFunction(method, lambda: self._tensors, **options)
            for method in (self._run_forward, self._run_backward)
        )

    def read_modules(self, modules: list[nn.Module], *settings: Hashable) -> None:
        """Read the tensors of the module and its descendants, `modules`. Discard the graphs if `settings` changed."""
        tensors = [value for module in modules for value in (*module._parameters.values(), *module._buffers.values())]
        self._tensors = [tensor for tensor in tensors if tensor is not None]
        trainable = {id(tensor): tensor for tensor in self._tensors if tensor.requires_grad}
        settings = *settings, *map(type, modules), *trainable
        if settings != self._settings:
            self._settings = settings
            self.trainable = list(trainable.values())
            self.forward.clear()
            self.backward.clear()

    def __call__(self, *args: Any) -> Outputs:
        return _GraphedCall.apply(self, *self.trainable, *args) if torch.is_grad_enabled() else self.forward(*args)

    def _run_forward(self, *args: Any) -> Outputs:
        return _BoundFunction(self.function, self.get_module()).forward(*args)

    def _run_backward(
        self, needs_gradient: tuple[bool, ...], output_count: int, *values: Any
    ) -> tuple[Tensor, frozenset[int]]:
        """Return the concatenated gradients of the operands that have one, and their indices.

        `values` are the gradients of the `output_count` outputs, followed by the function's `args`.
        """
        # A parameter's own autograd node belongs to the stream of its first use, which a capture must not wait for.
        operands = [
            operand.detach().requires_grad_() if is_needed else operand
            for operand, is_needed in zip((*self.trainable, *values[output_count:]), needs_gradient, strict=True)
        ]
        gradients = self.compute_gradients(self.trainable, operands, values[:output_count])
        flattened = [gradient.flatten() for gradient in gradients.values()]
        return torch.cat([self._tensors[0].new_empty(0), *flattened]), frozenset(gradients)

    def compute_gradients(
        self, parameters: Sequence[Tensor], operands: Sequence[Any], output_gradients: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """Recompute the function eagerly, and return the gradients of `operands` by index.

        `operands` are the substitutes for `parameters`, followed by the function's `args`.
        """
        module = _BoundFunction(self.function, self.get_module())
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        substitutes = {names[id(parameter)]: operand for parameter, operand in zip(parameters, operands, strict=False)}
        with torch.enable_grad():
            outputs = torch.func.functional_call(module, substitutes, tuple(operands[len(parameters) :]))
        pairs = zip(outputs, output_gradients, strict=True)
        used = [(output, gradient) for output, gradient in pairs if gradient is not None and output.requires_grad]
        if not used:
            return {}
        inputs = {index: value for index, value in enumerate(operands) if getattr(value, "requires_grad", False)}
        outputs, seeds = zip(*used, strict=True)
        options = {"allow_unused": True, "create_graph": torch.is_grad_enabled()}
        gradients = torch.autograd.grad(outputs, list(inputs.values()), seeds, **options)
        return {index: gradient for index, gradient in zip(inputs, gradients, strict=True) if gradient is not None}


class _GraphedCall(torch.autograd.Function):
    """A call of a `GraphedModule`. Its operands are the trainable parameters, followed by the function's `args`."""

    @staticmethod
    def forward(ctx: Any, graphs: GraphedModule, *operands: Any) -> Outputs:
        # The module must outlive the backward pass.
        ctx.graphs, ctx.module, ctx.parameters = graphs, graphs.get_module(), graphs.trainable
        ctx.constants = [None if isinstance(operand, Tensor) else operand for operand in operands]
        ctx.save_for_backward(*[operand if isinstance(operand, Tensor) else None for operand in operands])
        ctx.set_materialize_grads(False)
        return graphs.forward(*operands[len(ctx.parameters) :])

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> Outputs:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        operands = [constant if tensor is None else tensor for tensor, constant in pairs]
        needs_gradient = ctx.needs_input_grad[1:]
        is_eager = any(needs_reference_backward(gradient) for gradient in output_gradients if gradient is not None)
        if is_eager or ctx.graphs.trainable is not ctx.parameters:
            with torch.enable_grad():  # A gradient with respect to a view excludes the paths through other operands.
                views = [operand.view_as(operand) if isinstance(operand, Tensor) else operand for operand in operands]
            gradients = ctx.graphs.compute_gradients(ctx.parameters, views, output_gradients)
        else:
            args = operands[len(ctx.parameters) :]
            flat, index_set = ctx.graphs.backward(needs_gradient, len(output_gradients), *output_gradients, *args)
            indices = sorted(index_set)
            pieces = flat.split([operands[index].numel() for index in indices])
            gradients = {index: piece.view_as(operands[index]) for index, piece in zip(indices, pieces, strict=True)}
        return None, *map(gradients.get, range(len(operands)))
