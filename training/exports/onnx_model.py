"""Agents as ONNX models that compute `predict(..., deterministic=True)`."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from onnxscript import ir, optimizer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from torch import Tensor, nn

from nca_envs.errors import ArgumentTypeError
from nca_policies.copying import copy_module
from nca_policies.env_config import EnvConfig
from nca_policies.rules.base import LocalRule, Rule
from nca_policies.sb3.normalisation import warn_if_normalization_unknown

from ..evaluation.agents import ResolvedAgent

# torch.export treats an example dimension of size 0 or 1 as static.
_EXAMPLE_BATCH_SIZE = 3
_EXAMPLE_GRID_SIZE = 5


class _Traceable(nn.Module):
    """An agent as a function of tensors.

    Attributes:
        examples: an example of each input, by name.
        outputs: the outputs' names.
        dynamic_axes: the names of the inputs' axes that may have any size.
    """

    examples: dict[str, Tensor]
    outputs: tuple[str, ...] = ("action",)

    def __init__(self) -> None:
        super().__init__()
        self.dynamic_axes = {0: "batch"}


class _RuleUpdates(_Traceable):
    def __init__(self, rule: Rule, env_config: EnvConfig) -> None:
        super().__init__()
        self.rule = rule
        if isinstance(rule, LocalRule):
            spatial_shape = tuple(_EXAMPLE_GRID_SIZE + axis for axis in range(rule.dimensions))
            self.dynamic_axes |= dict(enumerate(("depth", "height", "width")[-rule.dimensions :], 2))
        else:
            spatial_shape = (env_config.reference_env.observation_space.shape or ())[1:]
        self.examples = {"observation": torch.zeros(_EXAMPLE_BATCH_SIZE, rule.channels, *spatial_shape)}

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.rule(inputs[0])[:, : self.rule.state_channels].clip(-self.rule.max_update, self.rule.max_update)


class _PolicyActions(_Traceable):
    """A feed-forward policy. The inputs named in `channels_last` are images that the policy reads channels first."""

    bounds: Tensor

    def __init__(self, policy: Any, channels_last: set[str]) -> None:
        super().__init__()
        self.policy = policy
        self.channels_last = channels_last
        input_spaces = _split_space(policy.observation_space)
        self.observation_names = list(input_spaces)
        self.examples = {
            name: _make_example(space).movedim(1, -1).contiguous() if name in channels_last else _make_example(space)
            for name, space in input_spaces.items()
        }
        if isinstance(policy.action_space, spaces.Box):
            bounds = np.stack([policy.action_space.low, policy.action_space.high])
            self.register_buffer("bounds", torch.tensor(bounds, dtype=torch.float32))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (self._postprocess_actions(self.policy._predict(self._build_observation(inputs), deterministic=True)),)

    def _build_observation(self, inputs: tuple[Tensor, ...]) -> Tensor | dict[str, Tensor]:
        tensors = {
            name: tensor.permute(0, 3, 1, 2) if name in self.channels_last else tensor
            for name, tensor in zip(self.observation_names, inputs, strict=False)
        }
        return tensors if isinstance(self.policy.observation_space, spaces.Dict) else tensors["observation"]

    def _postprocess_actions(self, actions: Tensor) -> Tensor:
        """Reshape and rescale or clip `actions`, as SB3's `predict` does in NumPy."""
        space = self.policy.action_space
        actions = actions.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return actions
        low, high = self.bounds
        return low + (actions + 1) / 2 * (high - low) if self.policy.squash_output else actions.clip(low, high)


class _RecurrentActions(_PolicyActions):
    """A recurrent policy, whose state is one (batch, size) tensor.

    For an LSTM that is every layer's h, then every layer's c. A tissue keeps its whole state in h.
    """

    outputs = ("action", "next_state")

    def __init__(self, policy: Any, channels_last: set[str]) -> None:
        super().__init__(policy, channels_last)
        is_lstm = isinstance(policy.lstm_actor, nn.LSTM)
        if is_lstm:
            policy._process_sequence = _step_lstm
        layer_count, _, hidden_size = policy.lstm_hidden_state_shape
        self.state_shape = (2 if is_lstm else 1, layer_count, hidden_size)
        self.examples["state"] = torch.zeros(_EXAMPLE_BATCH_SIZE, math.prod(self.state_shape))
        self.examples["episode_start"] = torch.zeros(_EXAMPLE_BATCH_SIZE, dtype=torch.bool)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state, episode_starts = inputs[-2:]
        states = state.unflatten(1, self.state_shape).movedim(0, 2)
        actions, next_states = self.policy._predict(
            self._build_observation(inputs), (states[0], states[-1]), episode_starts.float(), deterministic=True
        )
        return self._postprocess_actions(actions), torch.stack(next_states[: len(states)]).movedim(2, 0).flatten(1)


def _step_lstm(
    features: Tensor, states: tuple[Tensor, Tensor], episode_starts: Tensor, lstm: nn.LSTM
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Replace sb3-contrib's `_process_sequence`, which branches on `episode_starts`, for a sequence of one step."""
    keep = 1 - episode_starts[:, None]
    hidden_states, cell_states = [], []
    # Use `lstm_cell`, because torch's export of nn.LSTM fixes the batch size.
    for layer, hidden, cell in zip(range(lstm.num_layers), *states, strict=True):
        weights = [getattr(lstm, f"{name}_l{layer}", None) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        features, cell = torch.lstm_cell(features, (keep * hidden, keep * cell), *weights)  # type: ignore[arg-type]
        hidden_states.append(features)
        cell_states.append(cell)
    return features, (torch.stack(hidden_states), torch.stack(cell_states))


def to_onnx(agent: ResolvedAgent) -> bytes:
    """Return the ONNX file of a rule or a policy."""
    policy = agent.policy
    traceable: _Traceable
    if isinstance(policy, Rule):
        traceable = _RuleUpdates(copy_module(policy).cpu().float(), agent.env_config)
    elif isinstance(policy, BasePolicy):
        warn_if_normalization_unknown(policy)
        actions_class = _RecurrentActions if hasattr(policy, "lstm_hidden_state_shape") else _PolicyActions
        traceable = actions_class(copy_module(policy).cpu().float(), _find_channels_last(policy, agent.env_config))
    else:
        raise ArgumentTypeError(f"`agent` must be a rule or an SB3 policy for ONNX export, got {agent.name}")

    examples = tuple(traceable.examples.values())
    with _configure_exporter():
        try:
            program = torch.onnx.export(
                traceable.eval(),
                examples,
                input_names=list(traceable.examples),
                output_names=traceable.outputs,
                dynamic_shapes=((traceable.dynamic_axes,) * len(examples),),
                # The full optimizer treats a constant of 1e-8 as zero and drops it, so only fold constants below.
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ValueError(f"torch cannot export this agent to ONNX: {cause}") from error
    assert program is not None
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    _cast_indices_to_int64(program.model.graph)
    _strip_metadata(program.model.graph)
    return program.model_proto.SerializeToString()


def _split_space(space: spaces.Space) -> dict[str, spaces.Space]:
    """Return the space of each observation input, by the input's name."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}


def _find_channels_last(policy: BasePolicy, env_config: EnvConfig) -> set[str]:
    """Return the names of the images that the env gives channels last, and that SB3 transposes for the policy.

    If the env is unknown, its images are taken to be channels last, which is Gymnasium's convention.
    """
    images = {
        name: space
        for name, space in _split_space(policy.observation_space).items()
        if isinstance(space, spaces.Box) and is_image_space(space) and is_image_space_channels_first(space)
    }
    if not images:
        return set()
    env_space: spaces.Space | None
    if env_config.is_constructible:
        env_space = env_config.reference_env.observation_space
    elif (env_space := getattr(policy, "env_observation_space", None)) is None:
        return set(images)
    return {name for name, space in images.items() if _split_space(env_space)[name].shape != space.shape}


def _cast_indices_to_int64(graph: ir.Graph) -> None:
    """Cast the indices of GatherND nodes: the cell tables are int32, but the operator requires int64."""
    for node in list(graph):
        if node.op_type == "GatherND":
            cast_node = ir.node("Cast", [node.inputs[1]], {"to": ir.DataType.INT64})
            graph.insert_before(node, cast_node)
            node.replace_input_with(1, cast_node.outputs[0])


def _strip_metadata(graph: ir.Graph) -> None:
    """Remove torch's stack traces from `graph`, because they contain the user's file paths."""
    graph.metadata_props.clear()
    for node in graph.all_nodes():
        node.metadata_props.clear()


def _make_example(space: spaces.Space) -> Tensor:
    """Return a batch of observations. Floating-point observations are float32, regardless of `space.dtype`."""
    example = torch.from_numpy(np.zeros((_EXAMPLE_BATCH_SIZE, *(space.shape or ())), space.dtype))
    return example.float() if example.is_floating_point() else example


@contextlib.contextmanager
def _configure_exporter() -> Iterator[None]:
    """Disable distribution argument validation, which is data-dependent, and the exporter's internal warnings."""
    validate_args = torch.distributions.Distribution._validate_args
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    torch.distributions.Distribution.set_default_validate_args(False)
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", category=FutureWarning)
            warnings.filterwarnings("ignore", "# The axis name")
            yield
    finally:
        torch.distributions.Distribution.set_default_validate_args(validate_args)
        logger.setLevel(level)
