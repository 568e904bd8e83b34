"""The base class of all BraiNCA policies: settings, inspection and copying."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from torch import Tensor, nn

from ..kernels.attention import NO_EDGE
from .actions import make_action_head
from .controller import Controller, StepHook
from .observations import ObservationReader, Percept, get_default_extractor
from .pairing import check_pairing
from .settings import SETTING_NAMES, TissueSettings
from .tissue import Tissue, find_tissues
from .wounds import remove_damage_entry

# The types of `predict`'s `observation` and `state`.
Observation = np.ndarray | dict[str, np.ndarray]
State = tuple[np.ndarray, ...] | None

# The kwargs of SB3's policies that determine the meaning of the weights.
_ARCHITECTURE_KWARGS = (
    "net_arch",
    "activation_fn",
    "features_extractor_class",
    "features_extractor_kwargs",
    "share_features_extractor",
    "normalize_images",
)
# These settings do not affect cell positions, so `rebuilt` keeps the wiring, severed edges and sensors.
_LAYOUT_PRESERVING_SETTINGS = {"lesion", "inner_steps", "update_rate", "defaults"}
# The suffixes of `state_dict` keys that exist only under some settings, and change the meaning of the other weights.
_OPTIONAL_INPUT_KEYS = (".tag.weight", ".role.weight", ".sqrt_offset")


@contextlib.contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore each module's own mode on exit: a target network's differs."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Listening(NamedTuple):
    """The attention weights of one env step.

    Attributes:
        speakers: (N, K), the source cell of each incoming edge, or −1 for no edge.
        weights: (B, inner steps, N, K), the attention weight of each edge. A cell's local weights sum to 1, and so
            do its long-range weights if it has any. A missing neighbor sends a zero message and still has a weight.
        local: the number of local edges among the K. The rest are long-range.
    """

    speakers: Tensor
    weights: Tensor
    local: int

    def matrix(self) -> Tensor:
        """Return the weights as (B, inner steps, target cell, source cell)."""
        present = self.weights * (self.speakers != NO_EDGE)
        columns = self.speakers.clamp(min=0).long().expand_as(present)
        return present.new_zeros(*present.shape[:-1], len(self.speakers)).scatter_add(-1, columns, present)


class TissuePolicy(BasePolicy, ObservationReader):
    """The base of every policy that acts through a `Controller`.

    Attributes:
        settings: the fields of `TissueSettings`, as a dict.
    """

    settings: dict[str, Any]
    controller: Controller

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Not in `__init__`, whose signature some algorithms' calls do not match.
        check_pairing(cls, caller=sys._getframe(1))
        return super().__new__(cls)

    def _extract_settings(
        self, observation_space: spaces.Space, action_space: spaces.Space, kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Validate the spaces, store the tissue's `kwargs` as `settings`, and return the remaining kwargs for SB3."""
        if kwargs.get("use_sde"):
            raise ValueError("`use_sde` must be False, got True: BraiNCA has no latent layer for gSDE to perturb")
        if not isinstance(remove_damage_entry(observation_space), spaces.Box | spaces.Discrete | spaces.Dict):
            raise ValueError(f"`observation_space` must be Box, Discrete or Dict for BraiNCA, got {observation_space}")
        make_action_head(action_space)  # Raises for an unsupported space before SB3 fails with a less clear error.
        self.settings = dict(vars(TissueSettings.among(kwargs)))
        sb3_kwargs = {name: value for name, value in kwargs.items() if name not in SETTING_NAMES}
        # SAC writes `use_sde` into the user's `policy_kwargs`, which another algorithm may be given next.
        sb3_kwargs.pop("use_sde", None)
        return {"features_extractor_class": get_default_extractor(observation_space)} | sb3_kwargs

    @property
    def tissue(self) -> Tissue:
        """The cell positions and the edges between cells."""
        return self.controller.tissue

    def percept(self, obs: PyTorchObs) -> Percept:
        """Return the tissue's inputs for a batch of observations."""
        raise NotImplementedError

    def _unpack_predict_state(self, state: State) -> tuple[Tensor, ...]:
        """Return the cell states, fire decisions and last action that are packed in `predict`'s `state`."""
        return ()

    @torch.no_grad()
    def _run_controller(self, observation: Observation, state: State, step_hook: StepHook | None) -> Tensor:
        with _use_eval_mode(self):
            percept = self.percept(self.obs_to_tensor(observation)[0])
            return self.controller(percept, *self._unpack_predict_state(state), step_hook=step_hook)[0]

    def cell_logits(self, observation: Observation, state: State = None) -> Tensor:
        """Return each cell's (noop, fire) logits, (B, N, 2). The arguments are those of `predict`."""
        return self._run_controller(observation, state, None)

    def attention(self, observation: Observation, state: State = None) -> Listening:
        """Return each cell's attention weights at every inner step. The arguments are those of `predict`."""
        neighbors, wiring, _ = self.tissue.edges()
        steps = []

        def record_weights(self_state: Tensor, sources: Tensor) -> None:
            steps.append(self.controller.cell.compute_attention(self_state, sources, neighbors, wiring))

        self._run_controller(observation, state, record_weights)
        return Listening(self.tissue.speakers(), torch.stack(steps, 1), neighbors.shape[1])

    def rebuilt(self, **changes: Any) -> Self:
        """Return a copy with the same weights and changed settings, such as `region_size=16` or `lesion=[0, 1]`.

        Unless the cell positions are unchanged, random wiring and sensors are resampled and severed edges are restored.
        Learned wiring is kept if the cell count is unchanged. Changing `defaults` creates a new critic.

        Raises:
            ValueError: the changed settings need different weights, as a change of `channels` does.
        """
        with torch.random.fork_rng(devices=[]):
            copy = type(self)(**self._merge_constructor_kwargs(changes)).to(self.device)
        copy.take_weights(self)
        if changes.keys() <= _LAYOUT_PRESERVING_SETTINGS:
            for tissue, tissue_copy in zip(find_tissues(self), find_tissues(copy), strict=True):
                state = tissue.state_dict()
                if tissue_copy.clock is None:
                    state = {name: value for name, value in state.items() if not name.startswith("clock.")}
                tissue_copy.load_state_dict(tissue_copy.state_dict() | state)
        if hasattr(self, "record"):
            copy.record = self.record
        return copy

    def _merge_constructor_kwargs(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return self._get_constructor_parameters() | dict(changes)

    def take_weights(self, source: "TissuePolicy") -> None:
        """Copy the weights of `source`, which may have any size. This policy keeps its fixed wiring and sensors.

        The critic's weights are copied only if both policies have the same `defaults`, which determine its output.

        Raises:
            ValueError: the weights' names or shapes do not match.
        """
        state = self.state_dict()
        # Buffers, such as BatchNorm's statistics, are copied too, except the tissue's, which describe its structure.
        weights = {name: value for name, value in source.state_dict().items() if ".tissue." not in name}
        weights |= dict(source.named_parameters(remove_duplicate=False))
        if source.settings.get("defaults") != self.settings.get("defaults"):
            weights = {name: weight for name, weight in weights.items() if not name.startswith("critic.")}
        if source.tissue.cells != self.tissue.cells or self.tissue.learned is None:
            weights = {name: weight for name, weight in weights.items() if ".tissue.learned." not in name}
        mismatches = [name for name in weights if name not in state or state[name].shape != weights[name].shape]
        mismatches += [name for name in state if name.endswith(_OPTIONAL_INPUT_KEYS) and name not in weights]
        if mismatches:
            raise ValueError(f"the settings must fit the source's weights, but require other weights: {mismatches[0]}")
        self.load_state_dict(state | weights)

    def to_model[Algorithm: BaseAlgorithm](
        self, algorithm: type[Algorithm], env: GymEnv | str, **kwargs: Any
    ) -> Algorithm:
        """Return an SB3 model that continues training a copy of this policy, and whose zip reloads unchanged.

        Args:
            algorithm: an algorithm that supports this policy class.
            env: as for `algorithm`. It may be wrapped in `MidFlightDamage`.
            kwargs: passed to `algorithm`. `policy_kwargs` may select the optimizer, which starts with no state.

        Returns:
            A model whose policy has this policy's settings, weights, wiring and sensors.

        Raises:
            ValueError: the spaces of `env` do not match this policy's, or `policy_kwargs` overrides its settings.
        """
        extra_kwargs = kwargs.pop("policy_kwargs", None) or {}
        policy_kwargs = self.architecture() | self.settings
        conflicts = sorted(policy_kwargs.keys() & extra_kwargs.keys())
        if conflicts:
            raise ValueError(f"`policy_kwargs` cannot set {', '.join(conflicts)}: change it with `rebuilt` first")
        model = algorithm(type(self), env, policy_kwargs=policy_kwargs | extra_kwargs, **kwargs)
        shapes = [get_obs_shape(remove_damage_entry(owner.observation_space)) for owner in (model, self)]
        if shapes[0] != shapes[1] or model.action_space != self.action_space:
            raise ValueError(
                f"`env` must have the policy's spaces {self.observation_space} and {self.action_space}, "
                f"got {model.observation_space} and {model.action_space}"
            )
        model.policy.load_state_dict(self.state_dict())
        return model

    def architecture(self) -> dict[str, Any]:
        """Return the SB3 kwargs that determine the meaning of this policy's weights."""
        return {name: vars(self)[name] for name in _ARCHITECTURE_KWARGS if name in vars(self)}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.architecture() | self.settings
