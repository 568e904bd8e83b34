"""The cell of every BraiNCA model: attention, message MLP, GRU and refinement."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nca_envs.checks import check_int
from nca_envs.errors import ArgumentTypeError

from ..kernels import apply_mlp, attend, update
from ..kernels.attention import NO_EDGE, compute_attention_weights
from .learned_wiring import LearnedWiring

HIDDEN_SIZE = 64


def make_linear(input_size: int, output_size: int, gain: float, *, bias: bool = True) -> nn.Linear:
    """Return a linear layer with an orthogonal weight scaled by `gain` and a zero bias."""
    layer = nn.Linear(input_size, output_size, bias=bias)
    nn.init.orthogonal_(layer.weight, gain)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class Layer(NamedTuple):
    """A linear layer's tensors, laid out as `nn.Linear`'s."""

    weight: Tensor
    bias: Tensor


class TwoLayers(nn.Module):
    """Linear, GELU, linear. `gain` scales the second layer's initial weights."""

    def __init__(self, input_size: int, hidden_size: int, output_size: int, *, gain: float) -> None:
        super().__init__()
        self.first = make_linear(input_size, hidden_size, 2**0.5)
        self.second = make_linear(hidden_size, output_size, gain)

    def get_tensors(self) -> tuple[Tensor, ...]:
        """Return the weight and bias of the first layer, then those of the second."""
        first, second = self.first, self.second
        return first.weight, first.bias, second.weight, second.bias

    def forward(self, x: Tensor) -> Tensor:
        return apply_mlp(x, *self.get_tensors(), "gelu")


class Attention(nn.Module):
    """Graph attention scored by 2S → 64 → GELU → 1. A bias on the score would cancel in the softmax.

    The first layer has two halves: `own` reads the target cell and `other` the source cell.

    Args:
        channels, context: the sizes of the two parts of a cell's extended state, whose size is S.
        message_size: the number of channels that a source sends. Its other channels do not affect its score.
        directions: if nonzero, the number of neighbor positions, each with a learned score bias in `lean`.
    """

    def __init__(self, channels: int, context: int, message_size: int, directions: int = 0) -> None:
        super().__init__()
        self.audible = message_size
        self.private = channels - message_size
        self.own = make_linear(channels + context, HIDDEN_SIZE, 1)
        self.other = make_linear(message_size + context, HIDDEN_SIZE, 1, bias=False)
        self.score = nn.Parameter(torch.randn(HIDDEN_SIZE) / HIDDEN_SIZE**0.5)
        self.lean = nn.Parameter(torch.randn(directions)) if directions else None

    def forward(self, self_state: Tensor, sources: Tensor, table: Tensor) -> Tensor:
        """Aggregate messages from `sources` for the cells `self_state`, along `table`. See `kernels.attend`."""
        return attend(self_state, sources, table, *self._get_tensors(table), self.audible)

    def compute_weights(self, self_state: Tensor, sources: Tensor, table: Tensor) -> Tensor:
        """Return the attention weight of each entry of `table`, (B, N, K)."""
        return compute_attention_weights(self_state, sources, table, *self._get_tensors(table)) * (table != NO_EDGE)

    def _get_tensors(self, table: Tensor) -> tuple[Tensor, ...]:
        query = self.own
        key = self.other.weight
        if self.private:
            key = torch.cat([F.pad(key[:, : self.audible], (0, self.private)), key[:, self.audible :]], 1)
        direction_bias = key.new_zeros(table.shape[1]) if self.lean is None else self.lean
        return query.weight, key, query.bias, self.score, direction_bias


class MessageAggregator(nn.Module):
    """The part of a cell that aggregates messages from other cells.

    Args:
        channels: C, the size of the cell state c.
        context: the number of values after c in the extended state s.
        long_range: None, or how the long-range signal l joins the local n: "sum" is [s; n + l], "concat" [s; n; l].
        directions: the number of local neighbors, to distinguish them by position; or 0, as in the paper.
        message_size: the number of leading channels that other cells receive. By default all, as in the paper.

    Attributes:
        signals: the total size of the aggregated messages.
    """

    # Whether the output can differ between training and evaluation mode.
    has_modes = False

    def __init__(
        self, channels: int, context: int, long_range: str | None, directions: int = 0, message_size: int | None = None
    ) -> None:
        super().__init__()
        self.channels = channels
        self.message_size = channels if message_size is None else check_int("message_size", message_size, 1, channels)
        self.fusion = long_range
        self.signals = self.message_size * (2 if long_range == "concat" else 1)
        self.local = Attention(channels, context, self.message_size, directions)
        self.long_range = Attention(channels, context, self.message_size) if long_range else None

    def aggregate(
        self,
        self_state: Tensor,
        sources: Tensor,
        neighbors: Tensor,
        wiring: Tensor | None,
        learned: LearnedWiring | None = None,
    ) -> list[Tensor]:
        """Aggregate messages from `sources` (B, M, S) for the cells `self_state` (B, N, S), along both tables."""
        local = self.local(self_state, sources, neighbors)
        if self.long_range is None:
            return [local]
        distant = self.long_range(self_state, sources, wiring)
        if learned is not None:
            distant = learned.attach_gradient(distant, sources[..., : self.message_size])
        return [local + distant] if self.fusion == "sum" else [local, distant]

    def compute_attention(
        self, self_state: Tensor, sources: Tensor, neighbors: Tensor, wiring: Tensor | None
    ) -> Tensor:
        """Return the attention weights of the local edges followed by the long-range edges, (B, N, K)."""
        local = self.local.compute_weights(self_state, sources, neighbors)
        if self.long_range is None or wiring is None:
            return local
        return torch.cat([local, self.long_range.compute_weights(self_state, sources, wiring)], -1)


class Cell(MessageAggregator):
    """Maps extended states s = [c; context] to refined states. The state c is also the GRU's hidden state.

    Args:
        message: the widths of the message MLP's two or three layers.
        channels, context, kwargs: as for `MessageAggregator`.
    """

    def __init__(self, channels: int, *, context: int, message: Sequence[int], **kwargs: Any) -> None:
        super().__init__(channels, context, **kwargs)
        widths = (channels + context + self.signals, *message)
        self.message = nn.ModuleList(make_linear(*pair, 2**0.5) for pair in itertools.pairwise(widths))
        self.gru = nn.GRUCell(message[-1], channels)
        nn.init.orthogonal_(self.gru.weight_ih)
        self.refine = TwoLayers(channels, channels, channels, gain=0.1)

    def fold_layers(self) -> list[Layer]:
        """Return the message MLP with the GRU's input layer folded into its last layer. Call it once per rollout."""
        *leading, last = (Layer(layer.weight, layer.bias) for layer in self.message)  # type: ignore[arg-type]
        gru = self.gru
        return [*leading, Layer(gru.weight_ih @ last.weight, F.linear(last.bias, gru.weight_ih, gru.bias_ih))]

    def forward(
        self,
        self_state: Tensor,
        inputs: Sequence[Tensor],
        layers: Sequence[Layer],
        *,
        projection: Layer | None = None,
        is_zero: bool = False,
    ) -> Tensor:
        """Update every cell once.

        Args:
            self_state: the extended states s, (B, N, S).
            inputs: the parts of the interaction vector z, each (B, N, ...). The first is `self_state`.
            layers: the folded message MLP. The first layer may have extra input columns, or a bias per sample.
            projection: a layer that maps the refined state to the next c.
            is_zero: whether every c is zero and is omitted from `self_state` and from the first layer's columns.

        Returns:
            The refined states (B, N, C) or, given a `projection`, the next extended states.
        """
        other_inputs = inputs[1:] or [self_state[..., :0]]
        messages = other_inputs[0] if len(other_inputs) == 1 else torch.cat(list(other_inputs), -1)
        *leading, hidden, gru_input = layers
        if leading:
            # The kernel has two message layers. A third runs before it, and is then the only reader of `self_state`.
            (first,) = leading
            messages = F.gelu(F.linear(torch.cat([self_state, messages], -1), first.weight) + first.bias)
            hidden = Layer(F.pad(hidden.weight, (self_state.shape[-1], 0)), hidden.bias)
        gru_hidden = Layer(self.gru.weight_hh, self.gru.bias_hh)
        weights = (*hidden, *gru_input, *gru_hidden, *self.refine.get_tensors(), *(projection or (None, None)))
        return update(self_state, messages, *weights, is_zero)


class CustomCell(MessageAggregator):
    """A cell with the built-in attention and a user's module as its update function.

    Like `nn.GRUCell`, the module is built as `module_class(input_size, channels)`, is called as `module(inputs, state)`
    with one row per cell and sample, and returns the new state. A row of `inputs` holds, in this order: the cell's last
    fire decision, row and column; its messages; its observation features; their tags; its role; and the last action.

    Args:
        module_class: the class of the update module.
        sensory_size: the number of inputs after the messages.
        channels, context, kwargs: as for `MessageAggregator`.
    """

    has_modes = True

    def __init__(
        self, module_class: Callable[..., nn.Module], channels: int, *, context: int, sensory_size: int, **kwargs: Any
    ) -> None:
        super().__init__(channels, context, **kwargs)
        self.sensory_size = sensory_size
        self.update = module_class(context + self.signals + sensory_size, channels)
        if not isinstance(self.update, nn.Module):
            raise ArgumentTypeError(f"`cell` must construct a torch module, got a {type(self.update).__name__}")

    def fold_layers(self) -> list[Layer]:
        """Return no layers: a custom module has none to fold."""
        return []

    def forward(self, self_state: Tensor, inputs: Sequence[Tensor], layers: Sequence[Layer]) -> Tensor:
        """Return the new states (B, N, C). The arguments are those of `Cell.forward`."""
        state = self_state[..., : self.channels].flatten(0, 1)
        other_inputs = torch.cat([self_state[..., self.channels :], *inputs[1:]], -1).flatten(0, 1)
        updated = self.update(other_inputs, state)
        if not isinstance(updated, Tensor) or updated.shape != state.shape:
            actual = tuple(updated.shape) if isinstance(updated, Tensor) else type(updated).__name__
            raise ValueError(f"`cell` must return a state of shape {tuple(state.shape)}, got {actual}")
        return updated.unflatten(0, (-1, self_state.shape[1]))
