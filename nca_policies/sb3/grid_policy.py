"""A local rule as a Stable-Baselines3 policy for whole-grid actions."""

import copy
import math
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from nca_envs.checks import check_choice, check_float
from nca_envs.grid.env import can_update_empty_cells, get_torus

from ..kernels.tables import CellTable, find_occupied_cells, gather_cells
from ..rules.base import LocalRule
from ..rules.growing import GrowingRule
from ..rules.registry import LOCAL_RULES
from .cell_noise import CellNoise
from .trust_region import TrustRegion

_MAX_GRADIENT = 1e3
# At this KL the log of PPO's ratio has a standard deviation of 0.2, which is its default clip range.
_WARM_START_KL = 0.02
# A grid's KL is a sum over its cells, so without a bound one Adam step of 0.001 gives a KL of 10 to 2,000. A new rule
# must move much further than a trained one, so its bound is higher, but still keeps PPO's ratio of order 1.
_COLD_START_KL = 1.0


class GridPolicy(ActorCriticPolicy):
    """Every cell applies one shared rule to its 3×3 patch. No weight depends on the size of the grid.

    Patches wrap around the edges if the env is a torus.

    Args:
        rule: "growing", "brainca", or a `LocalRule` to start from, which is copied.
        log_std_init: the starting log σ of each channel's noise.
        max_kl: how far one update may move the policy, as the KL of a grid's action. `math.inf` sets no bound. By
            default it is 0.02 if `rule` is a `LocalRule`, and 1 if it is a name.
        kwargs: as for `ActorCriticPolicy`. `net_arch` and `activation_fn` are accepted and have no effect.

    Raises:
        ValueError: if the spaces are not grids, or with gSDE. With a features extractor, when it first acts.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        rule: str | LocalRule = "growing",
        log_std_init: float = -4.0,
        max_kl: float | None = None,
        **kwargs: Any,
    ) -> None:
        obs_shape = observation_space.shape or ()
        action_shape = action_space.shape or ()
        _check_arguments(obs_shape, action_shape, rule, kwargs)
        super().__init__(observation_space, action_space, lr_schedule, log_std_init=log_std_init, **kwargs)

        dimensions = len(action_shape) - 1
        self.rule: LocalRule
        if isinstance(rule, str):
            self.rule = LOCAL_RULES[rule](obs_shape[0], **({} if dimensions == 2 else {"dimensions": dimensions}))
            self.rule.record.trained_on = []
        else:
            self.rule = copy.deepcopy(rule)
            self.rule.record.training = {}  # Its recipe and cost will not describe the trained weights.
        self.rule.max_update = float(self.action_space.high.max())  # type: ignore[attr-defined]
        self.rule.input_channels = obs_shape[0] - action_shape[0]
        torus = get_torus(observation_space, action_space)
        if torus is not None:
            self.rule.torus = torus
        self._updates_empty_cells = any(map(can_update_empty_cells, (observation_space, action_space)))
        self.critic = GrowingRule(obs_shape[0], hidden=64, dimensions=dimensions)
        self.log_std = nn.Parameter(torch.full(action_shape[:1], float(log_std_init)))

        if max_kl is None:
            max_kl = _COLD_START_KL if isinstance(rule, str) else _WARM_START_KL
        self.max_kl = check_float("max_kl", max_kl, 0, math.inf, above=True)
        self._trust_region: TrustRegion | None = None
        self._rejects_extractor = self.features_extractor_class is not FlattenExtractor
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.optimizer.register_step_post_hook(self._apply_trust_region)

    def _build(self, lr_schedule: Schedule) -> None:
        """Do nothing: `__init__` builds the networks, since `rule` can be attached only after the parent's."""

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"rule": self.rule, "max_kl": self.max_kl}

    def _load_from_state_dict(self, *args: Any) -> None:
        """Allow a features extractor, which release 0.1 ignored and its zips may name. `__init__` cannot reject it."""
        self._rejects_extractor = False
        super()._load_from_state_dict(*args)

    def _gather_active_cells(self, obs: Tensor) -> tuple[Tensor, CellTable]:
        """Return the cells whose updates the env may apply. Noise on any other cell would only add variance."""
        if self._rejects_extractor:
            raise ValueError(
                f"GridPolicy takes no features extractor, got {self.features_extractor_class.__name__}; to change "
                "what a cell reads from its patch, pass policy_kwargs={'rule': GrowingRule(perception=...)}"
            )
        if self._updates_empty_cells:
            where = torch.ones_like(obs[:, :1], dtype=torch.bool)
        else:
            where = find_occupied_cells(obs[:, : len(self.log_std)], torus=self.rule.torus)
        return where, gather_cells(obs, where, torus=self.rule.torus)

    def _make_noise(self, where: Tensor, table: CellTable) -> CellNoise:
        means = self.rule.update(table.states, table.patches)[:, : len(self.log_std)]
        return CellNoise(means, self.log_std, table.cells, where)

    def _estimate_values(self, obs: Tensor, table: CellTable) -> Tensor:
        """Return the mean over the grid of the value that each cell estimates from its patch."""
        size = obs[0, 0].numel()
        values = self.critic.update(table.states, table.patches)[:, :1]
        return values.new_zeros(len(obs), 1).index_add(0, table.cells // size, values) / size

    def get_distribution(self, obs: Any) -> CellNoise:
        return self._make_noise(*self._gather_active_cells(obs))

    def predict_values(self, obs: Any) -> Tensor:
        _, table = self._gather_active_cells(obs)
        return self._estimate_values(obs, table)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        where, table = self._gather_active_cells(obs)
        noise = self._make_noise(where, table)
        actions = noise.get_actions(deterministic=deterministic)
        return actions, self._estimate_values(obs, table), noise.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        where, table = self._gather_active_cells(obs)
        noise = self._make_noise(where, table)
        log_prob = noise.log_prob(actions)
        if log_prob.requires_grad:
            # One ratio covers thousands of action values and can overflow, which must not make the weights NaN.
            log_prob.register_hook(lambda grad: grad.nan_to_num(0).clamp(-_MAX_GRADIENT, _MAX_GRADIENT))
            if self._trust_region is None and self.max_kl < math.inf:
                self._trust_region = self._make_trust_region(noise.detach(), table)
        return self._estimate_values(obs, table), log_prob, noise.entropy()

    def set_training_mode(self, mode: bool) -> None:
        """Set the mode and discard the trust region. SB3 calls this before each rollout and each update."""
        super().set_training_mode(mode)
        self._trust_region = None

    def _make_trust_region(self, old_noise: CellNoise, table: CellTable) -> TrustRegion:
        """Return a trust region that measures KL on an update's first minibatch, a random sample of its rollout."""

        def compute_kl() -> float:
            return old_noise.compute_mean_kl(self._make_noise(old_noise.where, table))

        return TrustRegion([*self.rule.parameters(), self.log_std], compute_kl, self.max_kl)

    def _apply_trust_region(self, *_: object) -> None:
        if self._trust_region is not None:
            self._trust_region.project()


def _check_arguments(
    obs_shape: tuple[int, ...], action_shape: tuple[int, ...], rule: object, kwargs: dict[str, Any]
) -> None:
    if len(action_shape) not in (3, 4) or obs_shape[1:] != action_shape[1:] or obs_shape[0] < action_shape[0]:
        raise ValueError(
            f"GridPolicy requires observation and action shapes (C, *spatial), got {obs_shape} and {action_shape}; "
            "for the substrate envs use BraiNCAPolicy or MlpPolicy"
        )
    if kwargs.get("use_sde"):
        raise ValueError("`use_sde` must be False, got True: GridPolicy samples separate noise for each cell")
    if not isinstance(rule, LocalRule):
        check_choice("rule, unless it is a LocalRule,", rule, LOCAL_RULES)
        if rule == "brainca" and len(action_shape) != 3:
            raise ValueError(f"rule='brainca' requires a grid of two dimensions, got actions of shape {action_shape}")
    elif rule.dimensions != len(action_shape) - 1:
        raise ValueError(f"`rule` must match the env's grids of shape {action_shape}, got {rule.dimensions} dimensions")
    elif rule.channels != obs_shape[0]:
        raise ValueError(f"`rule` must have the observation's {obs_shape[0]} channels, got {rule.channels} channels")
