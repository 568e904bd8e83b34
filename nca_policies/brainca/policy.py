"""BraiNCA as a Stable-Baselines3 policy, for PPO, A2C, MaskablePPO, TRPO and ARS."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from nca_envs.checks import check_choice

from .actions import ContinuousActionHead, make_action_head
from .base import Observation, State, TissuePolicy
from .controller import Controller
from .defaults import DEFAULTS
from .graphs import replay_policy
from .observations import ObservationReader, Percept
from .settings import TissueSettings
from .stored_settings import STATE_DICT_VERSION, VERSIONED_SETTINGS, pop_stored_settings, write_settings
from .vote import compute_vote, find_empty_regions

# MaskablePPO's format: for each sample, whether each option is allowed.
ActionMasks = np.ndarray | Tensor | None


class BraiNCAPolicy(TissuePolicy, ActorCriticPolicy):  # type: ignore[misc]
    """A tissue that starts from zero at every env step, and a separate MLP critic.

    It keeps no state between env steps, because PPO shuffles single transitions. See `RecurrentBraiNCAPolicy`.

    Args:
        observation_space, action_space, lr_schedule: from the algorithm. ARS passes no `lr_schedule`.
        defaults: the critic, the optimizer and `input_scaling`, unless `kwargs` override them. "tissue-v2" is tuned
            for raw rewards under the default settings of PPO and A2C. "tissue" is that of files from release 0.2.
            "sb3" is `MlpPolicy`'s, and that of files from release 0.1.
        kwargs: those of `TissueSettings`, such as `region_size` and `sensors`, and those of `ActorCriticPolicy`.
            `net_arch` and `activation_fn` shape the critic.

    Attributes:
        settings: the fields of `TissueSettings`, and `defaults`.

    Raises:
        ValueError: a space or a setting is unsupported.
    """

    _version = STATE_DICT_VERSION
    # True if the `policy_kwargs` of a model that holds this policy may describe another tissue. See `stored_settings`.
    _is_rebuilt = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule = ActorCriticPolicy._dummy_schedule,
        *,
        defaults: str = "tissue-v2",
        **kwargs: Any,
    ) -> None:
        check_choice("defaults", defaults, DEFAULTS)
        kwargs = {"input_scaling": DEFAULTS[defaults].input_scaling} | kwargs
        kwargs = self._extract_settings(observation_space, action_space, kwargs)
        if kwargs.get("n_critics") == 1:  # DDPG writes this into the user's `policy_kwargs`.
            del kwargs["n_critics"]
        self.settings["defaults"] = defaults
        self._given = kwargs
        # Not super(): the recurrent subclass must skip its other parent, which builds LSTMs.
        ActorCriticPolicy.__init__(
            self, observation_space, action_space, lr_schedule, **kwargs | DEFAULTS[defaults].fill(kwargs)
        )

    def _build(self, lr_schedule: Schedule) -> None:
        settings = TissueSettings.among(self.settings)
        defaults = DEFAULTS[self.settings["defaults"]]
        self.coding = make_action_head(self.action_space)
        feedback, recurrent_size = self._get_recurrent_sizes(settings.channels)
        self.controller = Controller(
            settings, regions=self.coding.regions, observations=self.features_dim, feedback=feedback
        )
        widths = self.net_arch.get("vf", []) if isinstance(self.net_arch, dict) else self.net_arch
        self.critic = defaults.make_critic(self.features_dim + recurrent_size, widths, self.activation_fn)
        if self.ortho_init:
            self.critic.initialize(*defaults.critic_gains)
        if isinstance(self.coding, ContinuousActionHead):
            self.log_std = nn.Parameter(torch.full((self.coding.feedback,), float(self.log_std_init)))
        self._initial_lr = lr_schedule(1)
        vars(self).pop("optimizer", None)
        if self._initial_lr:
            self.optimizer = self._make_optimizer()

    @functools.cached_property
    def optimizer(self) -> torch.optim.Optimizer:  # type: ignore[override]
        """The optimizer. With a learning rate of 0, as in a loaded agent, it is lazy: its imports take a second."""
        return self._make_optimizer()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        return self.optimizer_class(self._get_parameter_groups(), lr=self._initial_lr, **self.optimizer_kwargs)  # type: ignore[call-arg]

    def _get_parameter_groups(self) -> list[Any]:
        """Return the parameter groups. The critic is exempt from `settle`, because it must track the returns."""
        if "settle" not in self.optimizer_kwargs:
            return list(self.parameters())
        actor_weights = [weight for name, weight in self.named_parameters() if not name.startswith("critic.")]
        critic_options = {"settle": None, "lr_factor": DEFAULTS[self.settings["defaults"]].critic_lr_factor}
        return [{"params": actor_weights}, {"params": list(self.critic.parameters()), **critic_options}]

    def _get_recurrent_sizes(self, channels: int) -> tuple[int, int]:
        """Return the sizes of the cells' last-action input and of the critic's recurrent input."""
        return 0, 0

    def set_training_mode(self, mode: bool) -> None:
        """Set the mode, skipping the traversal of modules if it is unchanged: `predict` calls this every time."""
        # A shallow copy, as from `to_damageable_policy`, shares the controller but not `training`.
        if mode != self.training or mode != self.controller.training:
            self.train(mode)

    def percept(self, obs: PyTorchObs) -> Percept:
        """Return the tissue's inputs for a batch of observations."""
        return self.read(obs, self.pi_features_extractor, self.tissue)

    def _extract_critic_features(self, obs: PyTorchObs, percept: Percept | None = None) -> Tensor:
        if percept is not None and self.share_features_extractor:
            return percept.features
        return ObservationReader.extract_features(self, obs, self.vf_features_extractor)

    def _make_distribution(
        self, logits: Tensor, alive: Tensor | None, action_masks: ActionMasks = None
    ) -> Distribution:
        return self._wrap_parameters(self._decode_logits(logits, alive, action_masks))

    def _decode_logits(self, logits: Tensor, alive: Tensor | None, action_masks: ActionMasks) -> Tensor:
        """Return the parameters of the action distribution for the cells' `logits`."""
        tissue = self.tissue
        parameters = self.coding.decode_votes(compute_vote(logits, tissue, alive), find_empty_regions(tissue, alive))
        if action_masks is not None:
            parameters = self.coding.apply_mask(parameters, torch.as_tensor(action_masks, device=parameters.device))
        return parameters

    def _wrap_parameters(self, parameters: Tensor) -> Distribution:
        if isinstance(self.coding, ContinuousActionHead):
            return self.action_dist.proba_distribution(parameters, self.log_std)
        return self.action_dist.proba_distribution(parameters)

    def get_distribution(self, obs: PyTorchObs, action_masks: ActionMasks = None) -> Distribution:
        """Return the action distribution from the regions' votes."""
        percept = self.percept(obs)
        return self._make_distribution(self.controller(percept)[0], percept.alive, action_masks)

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        """Return the critic's value estimates, (B, 1)."""
        return self.critic(self._extract_critic_features(obs))

    def _run_networks(self, obs: PyTorchObs, action_masks: ActionMasks) -> tuple[Tensor, Tensor]:
        """Return the parameters of the action distribution, and the values."""
        percept = self.percept(obs)
        parameters = self._decode_logits(self.controller(percept)[0], percept.alive, action_masks)
        return parameters, self.critic(self._extract_critic_features(obs, percept))

    def _act(self, parameters: Tensor, values: Tensor, deterministic: bool) -> tuple[Tensor, Tensor, Tensor]:
        distribution = self._wrap_parameters(parameters)
        sample = distribution.get_actions(deterministic=deterministic)
        return self.coding.to_env(sample), values, distribution.log_prob(sample)

    def _evaluate(self, parameters: Tensor, values: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        distribution = self._wrap_parameters(parameters)
        return values, distribution.log_prob(self.coding.from_env(actions)), distribution.entropy()

    def forward(
        self, obs: Tensor, deterministic: bool = False, action_masks: ActionMasks = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return actions, values and the actions' log-probabilities."""
        replayed = replay_policy(self, obs, deterministic, action_masks)
        return replayed or self._act(*self._run_networks(obs, action_masks), deterministic)

    def evaluate_actions(
        self, obs: PyTorchObs, actions: Tensor, action_masks: ActionMasks = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return values, the log-probabilities of `actions`, and entropies."""
        replayed = replay_policy(self, obs, actions, action_masks)
        return replayed or self._evaluate(*self._run_networks(obs, action_masks), actions)

    def _predict(
        self, observation: PyTorchObs, deterministic: bool = False, action_masks: ActionMasks = None
    ) -> Tensor:
        if replayed := replay_policy(self, observation, deterministic, action_masks):
            return replayed[0]
        return self.coding.to_env(self.get_distribution(observation, action_masks).get_actions(deterministic))

    def predict(
        self,
        observation: Observation,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """Predict as SB3 does, but never select an option that `action_masks` marks as False."""
        if action_masks is None:
            return super().predict(observation, state, episode_start, deterministic)
        return MaskableActorCriticPolicy.predict(self, observation, state, episode_start, deterministic, action_masks)  # type: ignore[arg-type]

    def rebuilt(self, **changes: Any) -> Self:
        """Return a copy as `TissuePolicy.rebuilt` does. If assigned to `model.policy`, the model's zip reloads it."""
        copy = super().rebuilt(**changes)
        copy._is_rebuilt = True
        return copy

    def _merge_constructor_kwargs(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        kwargs = self._get_constructor_parameters()
        if changes.get("defaults", self.settings["defaults"]) != self.settings["defaults"]:
            kwargs = {name: value for name, value in kwargs.items() if name not in DEFAULTS["sb3"].fill({})}
        return kwargs | dict(changes)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            settings = self.settings if self._is_rebuilt else {"defaults": self.settings["defaults"]}
            write_settings(destination._metadata[prefix[:-1]], settings)

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        """Copy the weights in place. Rebuild first only if they come from a file that requires other settings."""
        stored = pop_stored_settings(state_dict, prefix, metadata)
        if not all(np.array_equal(value, self.settings[name]) for name, value in stored.items()):
            self._rebuild_in_place(stored)
        if metadata.get("version") == 1:
            for name in self.pi_features_extractor.state_dict():
                state_dict[f"{prefix}vf_features_extractor.{name}"] = state_dict[f"{prefix}features_extractor.{name}"]
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def _rebuild_in_place(self, settings: dict[str, Any]) -> None:
        """Build everything but the features extractors again, with new settings and untrained weights."""
        self.settings = self.settings | settings
        self._is_rebuilt |= not settings.keys() <= set(VERSIONED_SETTINGS)
        for name, value in DEFAULTS[self.settings["defaults"]].fill(self._given).items():
            setattr(self, name, value)
        reference = next(self.parameters())
        with torch.random.fork_rng(devices=[]):
            self._build(lambda _: self._initial_lr)
        self.to(reference).train(self.training)


# MaskablePPO checks for this class, but needs only the `action_masks` arguments above.
MaskableActorCriticPolicy.register(BraiNCAPolicy)
