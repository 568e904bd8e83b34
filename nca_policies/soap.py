"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbasis of each weight matrix's gradient covariances.

A cell's network is small and is run millions of times per gradient, so the preconditioner's cost is negligible.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nca_envs.checks import check_float

from . import cuda_graphs
from .kernels import soap as kernel
from .kernels.backend import Backend, as_array, select_backend

# A longer axis keeps the standard basis, as in Adam.
_MAX_ROTATED_SIZE = 512
_NO_BASIS = np.empty((0, 0), np.float32)
# The minimum factor by which `settle` scales the learning rate.
_MIN_LR_FACTOR = 0.25

# The indices of a group, and of a parameter in it.
_Member = tuple[int, int]


class _StepFactors(NamedTuple):
    """The values that change with each step. A CUDA graph reads them from tensors."""

    lr: float | Tensor
    decay: float | Tensor
    mean_correction: float | Tensor
    square_correction: float | Tensor


class Soap(torch.optim.Optimizer):
    """The SOAP optimizer. Parameters with fewer than two axes use Adam, and those with more are flattened to matrices.

    On CUDA, a step is replayed from a graph, and only the updates of the bases synchronize with the device.

    Args:
        params: parameters, or groups of them, as for any torch optimizer. A group's `lr_factor` multiplies its `lr`,
            and persists when SB3 overwrites `lr`.
        lr: the learning rate.
        betas: the decay of the gradient's mean, and that of its square and covariances.
        eps: added to the root mean square before dividing by it.
        weight_decay: decoupled, as in AdamW. Each step first multiplies a parameter by 1 − `lr` · `weight_decay`.
        refresh: the number of steps between updates of the bases.
        settle: if given, the learning rate of step t is divided by √(1 + t ÷ `settle`), and at most by 4.
        fused: whether float32 on the CPU uses a kernel, which is faster for small matrices and rounds differently.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 3e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        refresh: int = 10,
        settle: float | None = None,
        fused: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "refresh": refresh, "settle": settle, "fused": fused}
        super().__init__(params, options | {"weight_decay": check_float("weight_decay", weight_decay, 0, np.inf)})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure`, if given, is called first and its loss returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        members = [
            (group_index, index)
            for group_index, group in enumerate(self.param_groups)
            for index, parameter in enumerate(group["params"])
            if parameter.grad is not None
        ]
        pairs = [self._get_member(member) for member in members]
        grads = [p.grad.flatten(1) if p.ndim > 2 else p.grad for _, p in pairs if p.grad is not None]
        factors = [_count_step(grad, self.state[p], group) for (group, p), grad in zip(pairs, grads, strict=True)]
        if len({grad.device for grad in grads}) == 1 and cuda_graphs.can_capture(device := grads[0].device):
            constants = tuple((*group["betas"], group["eps"], bool(group.get("weight_decay"))) for group, _ in pairs)
            on_host = torch.tensor(factors, dtype=torch.float64, pin_memory=device.type == "cuda")
            self._graphed_update(tuple(members), constants, on_host.to(device, non_blocking=True), *grads)
        else:
            self._update_parameters(members, None, factors, *grads)
        _refresh_bases([self.state[p] for group, p in pairs if self.state[p]["step"] % group["refresh"] == 0])
        return loss

    def _get_member(self, member: _Member) -> tuple[dict[str, Any], Tensor]:
        group = self.param_groups[member[0]]
        return group, group["params"][member[1]]

    @functools.cached_property
    def _graphed_update(self) -> cuda_graphs.GraphedFunction:
        """Lazy, because copies and pickles of an optimizer keep only its groups and its state."""
        return cuda_graphs.GraphedFunction(self._update_parameters, self._iter_tensors, name="SOAP's step")

    def _iter_tensors(self) -> Iterator[Tensor]:
        for parameter, state in self.state.items():
            if state:
                yield from (parameter, state["mean"], state["square"])
                yield from (*state["covariance"].values(), *state["basis"].values())

    def _update_parameters(self, members: Sequence[_Member], constants: object, factors: Any, *grads: Tensor) -> None:
        """Update in place. `factors` has a row of `_StepFactors` per member. `constants` only identifies a graph."""
        for member, row, grad in zip(members, factors, grads, strict=True):
            group, parameter = self._get_member(member)
            step_factors = _StepFactors(*row)
            direction = _compute_direction(grad, self.state[parameter], group, step_factors)
            if group.get("weight_decay"):
                parameter.mul_(step_factors.decay)
            if isinstance(step_factors.lr, Tensor):
                parameter.addcmul_(direction.view_as(parameter), step_factors.lr, value=-1)
            else:
                parameter.sub_(direction.view_as(parameter), alpha=step_factors.lr)


def _count_step(grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> _StepFactors:
    """Initialize `state` if it is empty, increment its step count, and return the factors of that step."""
    if not state:
        axes = [axis for axis in (0, 1) if grad.ndim == 2 and grad.shape[axis] <= _MAX_ROTATED_SIZE]
        state.update(step=0, mean=torch.zeros_like(grad), square=torch.zeros_like(grad))
        state["covariance"] = {axis: grad.new_zeros(grad.shape[axis], grad.shape[axis]) for axis in axes}
        state["basis"] = {axis: torch.eye(grad.shape[axis], dtype=grad.dtype, device=grad.device) for axis in axes}
    step = state["step"] = state["step"] + 1
    # Stored groups may lack `settle`, `fused` and `weight_decay`.
    settle = group.get("settle")
    lr = float(group["lr"]) * group.get("lr_factor", 1)
    lr *= max(_MIN_LR_FACTOR, (1 + step / settle) ** -0.5) if settle else 1
    beta1, beta2 = group["betas"]
    return _StepFactors(lr, 1 - lr * group.get("weight_decay", 0), 1 - beta1**step, 1 - beta2**step)


def _compute_direction(grad: Tensor, state: dict[str, Any], group: dict[str, Any], factors: _StepFactors) -> Tensor:
    """Update `state` with `grad`, and return the step for a learning rate of 1."""
    if group.get("fused") and select_backend(grad) is Backend.NUMBA and state["mean"].is_contiguous():
        return _advance_fused(grad, state, group)
    beta1, beta2 = group["betas"]
    bases = state["basis"]
    rotated = _rotate(grad, bases)
    state["mean"].lerp_(grad, 1 - beta1)
    state["square"].mul_(beta2).addcmul_(rotated, rotated, value=1 - beta2)
    for axis, covariance in state["covariance"].items():
        vectors = grad.T if axis else grad
        covariance.addmm_(vectors, vectors.T, beta=beta2, alpha=1 - beta2)
    denominator = (state["square"] / factors.square_correction).sqrt_().add_(group["eps"]).mul_(factors.mean_correction)
    return _rotate(_rotate(state["mean"], bases) / denominator, {axis: basis.T for axis, basis in bases.items()})


def _advance_fused(grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    moments = [np.atleast_2d(array) for array in (as_array(grad), state["mean"].numpy(), state["square"].numpy())]
    matrices = [
        state[name][axis].numpy() if axis in state[name] else _NO_BASIS
        for name in ("basis", "covariance")
        for axis in (0, 1)
    ]
    direction = np.empty(grad.shape, np.float32)
    kernel.advance(*moments, *matrices, state["step"], *group["betas"], group["eps"], np.atleast_2d(direction))
    return torch.from_numpy(direction)


def _refresh_bases(states: list[dict[str, Any]]) -> None:
    """Run one subspace iteration in place, and reorder the second moments to match the sorted eigenvectors."""
    pending = []
    for state in states:
        for axis, covariance in state["covariance"].items():
            basis = state["basis"][axis]
            projections = covariance @ basis
            order = (basis * projections).sum(0).argsort(descending=True)
            state["square"].copy_(state["square"].index_select(axis, order))
            pending.append((basis, projections[:, order]))
    for basis, ordered in pending:
        # A GPU factors small matrices more slowly than the host, and Apple's has no float64.
        basis.copy_(torch.linalg.qr(ordered.cpu().double()).Q.to(basis.dtype))


def _rotate(matrix: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrix = matrix @ basis if axis else basis.T @ matrix
    return matrix
