"""BraiNCA under Stable-Baselines3's off-policy algorithms. Cells start from zero at every env step."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import BaseModel, BasePolicy, ContinuousCritic
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor

from ..soap import Soap
from .actions import make_action_head
from .base import TissuePolicy
from .controller import Controller
from .observations import ObservationReader, Percept
from .settings import TissueSettings
from .vote import compute_vote, find_empty_regions

# An SB3 zip stores only the `policy_kwargs` that were passed, so these defaults are part of its format.
_CRITIC_NET_ARCH = (128, 128)
_SOAP_KWARGS = {"refresh": 40, "fused": True}


class Actor(BasePolicy, ObservationReader):
    """A features extractor and a tissue. A subclass converts the regions' votes to its algorithm's output.

    Args:
        observation_space, action_space, features_extractor, normalize_images: as for SB3's actors.
        settings: the fields of `TissueSettings`.
    """

    logit_scale: ClassVar[float] = 1

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        features_extractor: BaseFeaturesExtractor,
        settings: Mapping[str, Any],
        normalize_images: bool = True,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self.settings = dict(settings)
        self.coding = make_action_head(action_space)
        self.controller = Controller(
            TissueSettings.among(settings),
            regions=self.coding.regions,
            observations=features_extractor.features_dim,
            scale=self.logit_scale,
        )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        kwargs = {"features_extractor": self.features_extractor, "settings": self.settings}
        return super()._get_constructor_parameters() | kwargs

    def set_training_mode(self, mode: bool) -> None:
        """Set the mode of only the custom modules, which alone can have one. SB3 calls this twice per env step."""
        self.training = mode
        self.features_extractor.train(mode)
        if self.controller.cell.has_modes:
            self.controller.train(mode)

    def percept(self, obs: PyTorchObs) -> Percept:
        """Return the tissue's inputs for a batch of observations."""
        return self.read(obs, self.features_extractor, self.controller.tissue)

    def compute_votes(self, obs: PyTorchObs) -> tuple[Tensor, Tensor | None]:
        """Return the regions' votes (B, R), and the mask of regions with no cells left."""
        tissue, percept = self.controller.tissue, self.percept(obs)
        logits = self.controller(percept)[0]
        return compute_vote(logits, tissue, percept.alive), find_empty_regions(tissue, percept.alive)


class GaussianActor(Actor):
    """SAC's actor. The difference of a pair of regions' votes is an action's mean, and their average its log σ."""

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the mean and the log σ before squashing, as SB3's actor does."""
        votes, is_empty = self.compute_votes(obs)
        log_std = votes.unflatten(1, (-1, 2)).mean(2).clamp(LOG_STD_MIN, LOG_STD_MAX)
        return self.coding.decode_votes(votes, is_empty), log_std, {}

    def action_log_prob(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        """Return sampled actions and their log-probabilities."""
        mean, log_std, _ = self.get_action_dist_params(obs)
        return SquashedDiagGaussianDistribution(mean.shape[1]).log_prob_from_params(mean, log_std)

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        mean, log_std, _ = self.get_action_dist_params(obs)
        return torch.tanh(mean if deterministic else mean + log_std.exp() * torch.randn_like(mean))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self(observation, deterministic)


class DeterministicActor(Actor):
    """The actor of TD3 and DDPG. An action is the squashed difference of a pair of regions' votes."""

    def forward(self, obs: PyTorchObs) -> Tensor:
        return torch.tanh(self.coding.decode_votes(*self.compute_votes(obs)))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self(observation)


class ValueActor(Actor):
    """For DQN. A region's vote is its action's value.

    A region with no cell left gets the lowest value of the others minus 1, so that neither the greedy action nor the
    maximum in DQN's target selects it. If no region has a cell left, every value is 0.
    """

    # Q-values reach about 100. Unscaled, the weights would spend most of training growing to that range.
    logit_scale = 10

    def forward(self, obs: PyTorchObs) -> Tensor:
        votes, is_empty = self.compute_votes(obs)
        if is_empty is None:
            return votes
        min_value = votes.detach().masked_fill(is_empty, torch.inf).amin(1, keepdim=True)
        return torch.where(is_empty & ~is_empty.all(-1, keepdim=True), min_value - 1, votes)

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self(observation).argmax(1)


class _Critic(ContinuousCritic, ObservationReader):
    """SB3's Q-networks, which read observations as the tissue does."""


class OffPolicyTissue(TissuePolicy):
    """The base of the off-policy policies. It must precede the SB3 policy among a class's bases.

    Args:
        observation_space, action_space, lr_schedule: from the algorithm.
        kwargs: those of `TissueSettings`, and those of the algorithm's `MlpPolicy`. `net_arch` and `activation_fn`
            shape the critics, which have two layers of 128 by default. The default optimizer is SOAP.

    Raises:
        ValueError: a space or a setting is unsupported.
    """

    _actor_class: ClassVar[type[Actor]]

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, lr_schedule: Schedule, **kwargs: Any
    ) -> None:
        self._check_action_space(action_space)
        kwargs = self._extract_settings(observation_space, action_space, kwargs)
        if kwargs.get("net_arch") is None:
            kwargs["net_arch"] = list(_CRITIC_NET_ARCH)
        if "optimizer_class" not in kwargs:
            kwargs["optimizer_class"] = Soap
            kwargs["optimizer_kwargs"] = _SOAP_KWARGS | (kwargs.get("optimizer_kwargs") or {})
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _check_action_space(self, action_space: spaces.Space) -> None:
        raise NotImplementedError

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """Build an untrained actor, with a new features extractor unless `features_extractor` is given."""
        actor = self._actor_class(
            self.observation_space,
            self.action_space,
            features_extractor=self.make_features_extractor() if features_extractor is None else features_extractor,
            settings=self.settings,
            normalize_images=self.normalize_images,
        )
        return actor.to(self.device)

    @property
    def acting_network(self) -> Actor:
        """The network that selects the actions."""
        raise NotImplementedError

    @property
    def controller(self) -> Controller:  # type: ignore[override]
        """The acting network's controller, as opposed to a target network's."""
        return self.acting_network.controller

    def percept(self, obs: PyTorchObs) -> Percept:
        """Return the tissue's inputs for a batch of observations."""
        return self.acting_network.percept(obs)


class ActorCriticTissue(OffPolicyTissue):
    """A tissue for Box actions, and MLPs that estimate their values."""

    actor: Any
    critic_kwargs: dict[str, Any]
    _critic_class: ClassVar[type[BaseModel]] = _Critic
    # The policy's arguments that SB3 keeps only in `critic_kwargs`.
    critic_arguments: ClassVar[tuple[str, ...]] = ("n_critics",)

    def _check_action_space(self, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Box):
            raise ValueError(
                f"{type(self).__name__} requires a Box action space, got {action_space}; "
                "use BraiNCAPolicy with PPO or BraiNCADQNPolicy with DQN"
            )

    @property
    def acting_network(self) -> Actor:
        return self.actor

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        kwargs = self._update_features_extractor(self.critic_kwargs, features_extractor)
        return self._critic_class(**kwargs).to(self.device)

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {name: self.critic_kwargs[name] for name in self.critic_arguments}


class BraiNCASACPolicy(ActorCriticTissue, SACPolicy):
    """A tissue for SAC: `SAC(BraiNCASACPolicy, "Pendulum-v1", policy_kwargs={"region_size": 2})`.

    Each action dimension has two regions. The difference of their votes is its mean before
    squashing, and their average is its log σ. The arguments are those of `OffPolicyTissue`.
    """

    _actor_class = GaussianActor


class BraiNCATD3Policy(ActorCriticTissue, TD3Policy):
    """A tissue for TD3 and DDPG. Each action dimension is the squashed difference of two regions' votes.

    The arguments are those of `OffPolicyTissue`.
    """

    _actor_class = DeterministicActor


class BraiNCADQNPolicy(OffPolicyTissue, DQNPolicy):
    """A tissue for DQN, in which a region's vote is its action's value.

    The arguments are those of `OffPolicyTissue`. There is no MLP, so `net_arch` and `activation_fn` have no effect.
    """

    _actor_class = ValueActor

    def _extract_settings(
        self, observation_space: spaces.Space, action_space: spaces.Space, kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        sb3_kwargs = super()._extract_settings(observation_space, action_space, kwargs)
        sb3_kwargs.pop("n_critics", None)  # DDPG writes this into the user's `policy_kwargs`.
        return sb3_kwargs

    def _check_action_space(self, action_space: spaces.Space) -> None:
        if not isinstance(action_space, spaces.Discrete) or action_space.start != 0:
            raise ValueError(
                f"BraiNCADQNPolicy requires Discrete actions that start at 0, got {action_space}; "
                "use BraiNCAPolicy with PPO"
            )

    @property
    def acting_network(self) -> Actor:
        return self.q_net  # type: ignore[return-value]

    def make_q_net(self) -> Any:
        return self.make_actor()
