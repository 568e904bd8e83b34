"""The network of every BraiNCA policy, which maps an observation to each cell's (noop, fire) logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cell import HIDDEN_SIZE, Cell, CustomCell, Layer, MessageAggregator, TwoLayers, make_linear
from .clock import hash_observation
from .graphs import replay_controller
from .layout import make_layout
from .observations import Percept
from .settings import TissueSettings
from .tissue import Tissue

# The backward pass stores under 3 kB per cell and sample.
MAX_BATCH_CELLS = 2**22
_MAX_BATCH_INPUTS = 2**29

# Regions differ only by position, so the first layer must mix position and observation nonlinearly from the start.
_POSITION_GAIN = 8.0
_OBSERVATION_GAIN = 6.0
_ROLE_GAIN = 8.0
# With tagged sensors a cell receives one feature, and each hop averages it with seven other messages.
_SINGLE_FEATURE_GAIN = 12.0
_TAG_GAIN = 3.0
_MESSAGE_GAIN = 10.0
# `input_scaling="sqrt"` is linear for |x| below this offset. It amplifies such features, so their gain is reduced.
_SQRT_OFFSET = 0.1
_SQRT_GAIN_FACTOR = 0.5

# A cell's context is its last fire decision, its row and its column.
_CONTEXT_SIZE = 3

# Called before each inner step with the cells' extended states, and the same states with dead cells zeroed.
StepHook = Callable[[Tensor, Tensor], None]


def check_batch(batch: int, tissue: Tissue) -> None:
    """Raise a ValueError if `batch` copies of `tissue` would not fit in memory."""
    if batch * tissue.cells > MAX_BATCH_CELLS:
        raise ValueError(f"batch × cells must be at most {MAX_BATCH_CELLS:,}, got {batch:,} × {tissue.cells:,}")
    if tissue.tagged and tissue.sensors is not None and batch * tissue.sensors.numel() > _MAX_BATCH_INPUTS:
        raise ValueError(
            f"batch × `sensors` size must be at most {_MAX_BATCH_INPUTS:,}, got {batch:,} × {tissue.sensors.numel():,}"
        )


class Controller(nn.Module):
    """A tissue with its cell, input layers and output layer. Only learned wiring depends on the number of cells.

    Args:
        settings: the structure of the tissue and its cell.
        regions: the number of regions that the action space needs.
        observations: the number of observation features.
        feedback: the length of the encoded last action, or 0 if the cells do not receive it.
        scale: a factor on the cells' logits, for votes that must be large.
    """

    # The cells' contexts where none has fired.
    unfired: Tensor
    # None for linear input scaling. It is saved, so that a `state_dict` identifies the scaling that its weights expect.
    sqrt_offset: Tensor | None

    def __init__(
        self, settings: TissueSettings, *, regions: int, observations: int, feedback: int = 0, scale: float = 1
    ) -> None:
        super().__init__()
        self.tissue = tissue = Tissue(
            make_layout(settings.layout, regions, settings.region_size),
            feature_count=observations,
            roles=bool(settings.roles),
            neighbourhood=settings.neighbourhood,
            long_range=settings.long_range,
            edges=settings.edges,
            sensors=settings.sensors,
            lesion=settings.lesion,
            update_rate=settings.update_rate,
        )
        self.inner_steps = settings.inner_steps
        self.scale = scale
        self.register_buffer("unfired", F.pad(tissue.positions, (1, 0)), persistent=False)
        is_sqrt = settings.input_scaling == "sqrt"
        self.register_buffer("sqrt_offset", torch.tensor(_SQRT_OFFSET) if is_sqrt else None)
        channels = settings.channels
        fusion = settings.fusion if tissue.wired else None
        cell_kwargs: dict[str, Any] = {"long_range": fusion, "message_size": settings.message_size}
        self.cell: Cell | CustomCell
        if settings.cell is None:
            self.cell = Cell(channels, message=(HIDDEN_SIZE, HIDDEN_SIZE), context=_CONTEXT_SIZE, **cell_kwargs)
            # The first message layer's columns for the features, their tags, the role and the last action.
            gain = _SINGLE_FEATURE_GAIN if tissue.tagged else _OBSERVATION_GAIN
            gain *= _SQRT_GAIN_FACTOR if is_sqrt else 1
            self.observe = make_linear(observations, HIDDEN_SIZE, gain, bias=False)
            self.tag = make_linear(observations, HIDDEN_SIZE, _TAG_GAIN, bias=False) if tissue.tagged else None
            self.role = make_linear(regions, HIDDEN_SIZE, _ROLE_GAIN, bias=False) if settings.roles else None
            self.recall = make_linear(feedback, HIDDEN_SIZE, 1, bias=False) if feedback else None
        else:
            size = observations * (2 if tissue.tagged else 1) + (regions if settings.roles else 0) + feedback
            self.cell = CustomCell(settings.cell, channels, sensory_size=size, context=_CONTEXT_SIZE, **cell_kwargs)
        self.project = make_linear(channels, channels, 1)
        self.act = TwoLayers(channels, HIDDEN_SIZE, 2, gain=0.1)
        if isinstance(self.cell, Cell):
            self._scale_initial_weights(self.cell)

    @torch.no_grad()
    def _scale_initial_weights(self, cell: Cell) -> None:
        """Initialize the first message layer with larger weights on the position and, for local sensors, messages."""
        weight = cell.fold_layers()[0].weight
        message_start = cell.channels + _CONTEXT_SIZE
        weight[:, cell.channels + 1 : message_start] = nn.init.orthogonal_(torch.empty(HIDDEN_SIZE, 2), _POSITION_GAIN)
        if self.tissue.senses_locally:
            weight[:, message_start:] *= _MESSAGE_GAIN

    def forward(
        self,
        percept: Percept | Tensor,
        state: Tensor | None = None,
        fired: Tensor | None = None,
        last_action: Tensor | None = None,
        layers: list[Layer] | None = None,
        *,
        step_hook: StepHook | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the inner steps of one env step.

        Args:
            percept: the step's inputs, or only its features (B, O).
            state, fired, last_action: (B, N, C), (B, N, 1) and (B, A), from the previous step. None means zero.
            layers: the cell's folded message MLP, which a caller can compute once for many steps.
            step_hook: called before every inner step.

        Returns:
            The (noop, fire) logits (B, N, 2) and, if `state` is not None, the next state.
        """
        if isinstance(percept, Tensor):
            percept = Percept(percept)
        if step_hook is None and (replayed := replay_controller(self, percept, state, fired, last_action)):
            return replayed
        tissue, cell, features = self.tissue, self.cell, percept.features
        check_batch(features.shape[0], tissue)
        if self.sqrt_offset is not None:
            features = features / (features.abs() + self.sqrt_offset).sqrt()
        context = self.unfired.expand(features.shape[0], -1, -1)
        if fired is not None:
            context = torch.cat([fired, context[..., 1:]], -1)
        alive = None if percept.alive is None else percept.alive[..., None]
        if isinstance(cell, Cell):
            layers, inputs = self._add_sensory_inputs(layers or cell.fold_layers(), features, last_action)
        else:
            layers, inputs = [], self._make_custom_inputs(features, last_action)

        if isinstance(cell, Cell) and tissue.clock is None and step_hook is None:
            refined = self._update_synchronously(cell, state, context, inputs, layers, alive)
            next_state = None if state is None else self.project(refined)
        else:
            masks = self._compute_update_masks(percept)
            refined, next_state = self._update_with_masks(masks, state, context, inputs, layers, alive, step_hook)
        logits = self.act(refined) if self.scale == 1 else self.scale * self.act(refined)
        if state is None or next_state is None:
            return logits, None
        return logits, next_state if alive is None else next_state * alive

    def _update_synchronously(
        self,
        cell: Cell,
        state: Tensor | None,
        context: Tensor,
        inputs: list[Tensor],
        layers: list[Layer],
        alive: Tensor | None,
    ) -> Tensor:
        """Return the last refined states when every cell updates at every step, which lets the kernel project them."""
        edges = self.tissue.edges()
        project = Layer(self.project.weight, self.project.bias)
        self_state = context if state is None else torch.cat([state, context], -1)
        for step in range(self.inner_steps):
            projection = project if step + 1 < self.inner_steps else None
            if step == 0 and state is None:
                # All states are zero, so all messages are zero regardless of attention.
                zero_layers = [_drop_zero_columns(cell, layers[0]), *layers[1:]]
                self_state = cell(self_state, [self_state, *inputs], zero_layers, projection=projection, is_zero=True)
            else:
                messages = cell.aggregate(self_state, _mask_dead(self_state, alive), *edges)
                self_state = cell(self_state, [self_state, *messages, *inputs], layers, projection=projection)
        return self_state

    def _update_with_masks(
        self,
        masks: list[Tensor] | None,
        state: Tensor | None,
        context: Tensor,
        inputs: list[Tensor],
        layers: list[Layer],
        alive: Tensor | None,
        step_hook: StepHook | None,
    ) -> tuple[Tensor, Tensor]:
        """Return each cell's last refined state (zero if it did not update in this env step) and its next state."""
        cell = self.cell
        edges = self.tissue.edges()
        refined = context.new_zeros(*context.shape[:2], cell.channels)
        state = refined if state is None else state
        for step in range(self.inner_steps):
            self_state = torch.cat([state, context], -1)
            sources = _mask_dead(self_state, alive)
            if step_hook is not None:
                step_hook(self_state, sources)
            updated = cell(self_state, [self_state, *cell.aggregate(self_state, sources, *edges), *inputs], layers)
            projected = self.project(updated)
            refined = updated if masks is None else torch.where(masks[step], updated, refined)
            state = projected if masks is None else torch.where(masks[step], projected, state)
        return refined, state

    def _compute_update_masks(self, percept: Percept) -> list[Tensor] | None:
        clock = self.tissue.clock
        if clock is None:
            return None
        return clock(hash_observation(percept.features) if percept.seed is None else percept.seed, self.inner_steps)

    def _add_sensory_inputs(
        self, layers: list[Layer], features: Tensor, last_action: Tensor | None
    ) -> tuple[list[Layer], list[Tensor]]:
        """Return `layers` with the sensory weights added to the first, and the inputs for its new columns.

        An input that is equal for all cells goes into the bias, so that it is projected once instead of once per cell.
        """
        (weight, bias), *later = layers
        if last_action is not None and self.recall is not None:
            bias = bias + self.recall(last_action)[:, None]
        columns = [weight]
        inputs = []
        if self.tissue.sensors is None:
            bias = bias + self.observe(features)[:, None]
        else:
            columns += [self.observe.weight] if self.tag is None else [self.observe.weight, self.tag.weight]
            inputs.append(self._mask_features(features))
        if self.role is not None:
            columns.append(self.role.weight)
            inputs += self._expand_roles(features)
        return [Layer(torch.cat(columns, 1) if inputs else weight, bias), *later], inputs

    def _expand_roles(self, features: Tensor) -> list[Tensor]:
        roles = self.tissue.roles
        return [] if roles is None else [roles.expand(features.shape[0], -1, -1)]

    def _mask_features(self, features: Tensor) -> Tensor:
        """Return the features per cell, with zero for those that it does not receive, followed by any tags."""
        tissue = self.tissue
        if tissue.sensors is None:
            return features[:, None].expand(-1, tissue.cells, -1)
        received = features[:, None] * tissue.sensors
        return torch.cat([received, tissue.sensors.expand_as(received)], -1) if tissue.tagged else received

    def _make_custom_inputs(self, features: Tensor, last_action: Tensor | None) -> list[Tensor]:
        """Return the per-cell features, the roles and the last action, unprojected, for a `CustomCell`."""
        assert isinstance(self.cell, CustomCell)
        sensory = torch.cat([self._mask_features(features), *self._expand_roles(features)], -1)
        if last_action is None:
            return [F.pad(sensory, (0, self.cell.sensory_size - sensory.shape[-1]))]
        return [sensory, last_action[:, None].expand(-1, self.tissue.cells, -1)]


def _mask_dead(self_state: Tensor, alive: Tensor | None) -> Tensor:
    """Zero the states of dead cells, which send zero messages."""
    return self_state if alive is None else self_state * alive


def _drop_zero_columns(cell: MessageAggregator, first: Layer) -> Layer:
    """Return the first message layer without its columns for the state and the messages."""
    _, context, _, sensory = first.weight.tensor_split(
        [cell.channels, cell.channels + _CONTEXT_SIZE, cell.channels + _CONTEXT_SIZE + cell.signals], 1
    )
    return Layer(torch.cat([context, sensory], 1), first.bias)
