"""BraiNCA under TQC and CrossQ, sb3-contrib's variants of SAC. Only their critics differ from SAC's."""

from sb3_contrib.common.torch_layers import BatchRenorm1d
from sb3_contrib.crossq.policies import CrossQCritic, CrossQPolicy
from sb3_contrib.tqc.policies import Critic as QuantileCritic
from sb3_contrib.tqc.policies import TQCPolicy

from .observations import ObservationReader
from .off_policy import ActorCriticTissue, GaussianActor


class _QuantileCritic(QuantileCritic, ObservationReader):
    """TQC's quantile networks, which read observations as the tissue does."""


class _CrossQCritic(CrossQCritic, ObservationReader):
    """CrossQ's batch-renormalized Q-networks, which read observations as the tissue does."""


class CrossQActor(GaussianActor):
    """SAC's actor with the method that CrossQ calls around each update."""

    def set_bn_training_mode(self, mode: bool) -> None:
        """Set the mode of any `BatchRenorm1d` in a custom features extractor or cell. The built-in cell has none."""
        for module in self.modules():
            if isinstance(module, BatchRenorm1d):
                module.train(mode)


class BraiNCATQCPolicy(ActorCriticTissue, TQCPolicy):
    """A tissue for TQC. The actor is that of `BraiNCASACPolicy`, and `n_quantiles` sizes each critic's output."""

    _actor_class = GaussianActor
    _critic_class = _QuantileCritic
    critic_arguments = ("n_critics", "n_quantiles")


class BraiNCACrossQPolicy(ActorCriticTissue, CrossQPolicy):
    """A tissue for CrossQ. The actor is that of `BraiNCASACPolicy`, and only the critics are batch-renormalized."""

    _actor_class = CrossQActor
    _critic_class = _CrossQCritic
    critic_arguments = ("n_critics", "batch_norm", "batch_norm_momentum", "batch_norm_eps", "renorm_warmup_steps")
