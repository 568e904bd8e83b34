"""BraiNCA with recurrent state, the paper's full model, for sb3-contrib's RecurrentPPO."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor

from nca_envs.morphogenesis.dynamics import MAX_STATE

from ..kernels.backend import Backend, select_backend
from .actions import ContinuousActionHead
from .base import State
from .cell import Layer
from .observations import Percept
from .policy import BraiNCAPolicy

LstmState = tuple[Tensor, ...]

# If the GRU keeps its state, the projection multiplies it at every step, which can overflow within an episode.
# The projection is therefore initialized as a contraction, and the state is clamped as on the grid envs.
_PROJECTION_GAIN = 0.85


class RecurrentState(NamedTuple):
    """The state that persists between env steps. RecurrentPPO stores it, flattened, as an LSTM's h."""

    cells: Tensor  # (B, N, C)
    fired: Tensor  # (B, N, 1)
    action: Tensor  # (B, A)

    def pack(self) -> LstmState:
        """Return the state as an LSTM's (h, c), with c unused."""
        flat = torch.cat([part.flatten(1) for part in self], 1)[None]
        return flat, torch.zeros_like(flat)

    def reset(self, episode_starts: Tensor) -> "RecurrentState":
        """Return the state with zeros where `episode_starts` is set."""
        # Only the eager CPU path may branch on values: a traced graph must not depend on them.
        if select_backend(episode_starts) is Backend.NUMBA and not episode_starts.any():
            return self
        keep = 1 - episode_starts.float()[:, None]
        return RecurrentState(self.cells * keep[..., None], self.fired * keep[..., None], self.action * keep)


class RecurrentBraiNCAPolicy(BraiNCAPolicy, RecurrentActorCriticPolicy):  # type: ignore[misc]
    """Cell states, each cell's last fire decision and the last action persist. Arguments are `BraiNCAPolicy`'s.

    The critic reads the observation, the last action and each region's mean state.
    """

    # RecurrentActorCriticPolicy's `predict`, which takes no action masks.
    predict = RecurrentActorCriticPolicy.predict  # type: ignore[assignment]

    def _get_recurrent_sizes(self, channels: int) -> tuple[int, int]:
        return self.coding.feedback, self.coding.feedback + self.coding.regions * channels

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        with torch.no_grad():
            self.controller.project.weight *= _PROJECTION_GAIN
        cells = self.tissue.cells
        self._widths = [cells * self.controller.cell.channels, cells, self.coding.feedback]
        self.lstm_hidden_state_shape = (1, 1, sum(self._widths))
        # RecurrentPPO reads only these two numbers, to size its buffer.
        self.lstm_actor = SimpleNamespace(num_layers=1, hidden_size=sum(self._widths))  # type: ignore[assignment]

    def _unpack(self, states: LstmState) -> RecurrentState:
        cells, fired, action = states[0][0].split(self._widths, 1)
        return RecurrentState(cells.unflatten(1, (self.tissue.cells, -1)), fired[..., None], action)

    def _step_cells(
        self, percept: Percept, state: RecurrentState, layers: list[Layer] | None = None
    ) -> tuple[Tensor, RecurrentState]:
        """Return the cells' logits and the next state, whose `action` the caller must replace."""
        logits, cells = self.controller(percept, *state, layers)
        fired = logits[..., 1:] > logits[..., :1]
        if percept.alive is not None:
            fired = fired & percept.alive[..., None]
        return logits, RecurrentState(cells.clip(-MAX_STATE, MAX_STATE), fired.to(logits.dtype), state.action)

    def _estimate_value(self, features: Tensor, cells: Tensor, action: Tensor) -> Tensor:
        """Return the critic's value estimate. No gradient flows into `cells`."""
        weights = self.tissue.voting / self.tissue.voting.sum(1, keepdim=True).clamp(min=1)
        means = (cells.detach()[:, self.tissue.voters] * weights[..., None]).sum(2)
        return self.critic(torch.cat([features, means.flatten(1), action], 1))

    def _select_action(
        self, obs: Tensor, states: LstmState, starts: Tensor, deterministic: bool
    ) -> tuple[Distribution, Tensor, LstmState]:
        percept = self.percept(obs)
        logits, state = self._step_cells(percept, self._unpack(states).reset(starts))
        distribution = self._make_distribution(logits, percept.alive)
        sample = distribution.get_actions(deterministic=deterministic)
        return distribution, sample, state._replace(action=self.coding.encode(sample)).pack()

    def _unpack_predict_state(self, state: State) -> tuple[Tensor, ...]:
        return () if state is None else self._unpack((torch.as_tensor(state[0], device=self.device),))

    def get_distribution(  # type: ignore[override]
        self, obs: Tensor, lstm_states: LstmState, episode_starts: Tensor
    ) -> tuple[Distribution, LstmState]:
        """Return the action distribution, and the recurrent state that follows its most likely action."""
        distribution, _, states = self._select_action(obs, lstm_states, episode_starts, True)
        return distribution, states

    def predict_values(self, obs: Tensor, lstm_states: LstmState, episode_starts: Tensor) -> Tensor:  # type: ignore[override]
        """Return the critic's value estimates, (B, 1)."""
        state = self._unpack(lstm_states).reset(episode_starts)
        return self._estimate_value(self._extract_critic_features(obs), state.cells, state.action)

    def forward(  # type: ignore[override]
        self, obs: Tensor, lstm_states: RNNStates, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        """Return actions, values, the actions' log-probabilities, and the next recurrent state."""
        distribution, sample, states = self._select_action(obs, lstm_states.pi, episode_starts, deterministic)
        values = self.predict_values(obs, lstm_states.pi, episode_starts)
        # `predict_values` receives only the critic's LSTM state, so both states hold the tissue's.
        return self.coding.to_env(sample), values, distribution.log_prob(sample), RNNStates(states, states)

    def _predict(  # type: ignore[override]
        self, observation: Tensor, lstm_states: LstmState, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, LstmState]:
        _, sample, states = self._select_action(observation, lstm_states, episode_starts, deterministic)
        return self.coding.to_env(sample), states

    def evaluate_actions(  # type: ignore[override]
        self, obs: Tensor, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Evaluate concatenated sequences of equal length, each starting from its entry in `lstm_states`."""
        percept = self.percept(obs)
        samples = self.coding.from_env(actions)
        state = self._unpack(lstm_states.pi)
        layers = self.controller.cell.fold_layers()
        sequences = len(state.cells)
        length = len(samples) // sequences
        inputs = (episode_starts, self.coding.encode(samples), *percept)
        by_step = [[None] * length if rows is None else rows.unflatten(0, (-1, length)).unbind(1) for rows in inputs]
        steps = []
        for starts, action, *percept_fields in zip(*by_step, strict=True):
            previous = state.reset(starts)
            logits, state = self._step_cells(Percept(*percept_fields), previous, layers)
            state = state._replace(action=action)
            steps.append((logits, previous.cells.detach(), previous.action))
        logits, cells, last_actions = (torch.stack(column, 1).flatten(0, 1) for column in zip(*steps, strict=True))

        distribution = self._make_distribution(logits, percept.alive)
        log_prob = distribution.log_prob(samples)
        if isinstance(self.coding, ContinuousActionHead):
            # Padding has action 0 and old log-probability 0; a narrow Gaussian would overflow its ratio into NaN.
            log_prob = log_prob * samples.any(1)
        if len(samples) == 1:
            # RecurrentPPO normalizes a single advantage into NaN, which must not reach the weights.
            log_prob = log_prob.detach()
        values = self._estimate_value(self._extract_critic_features(obs, percept), cells, last_actions)
        return values, log_prob, distribution.entropy()
