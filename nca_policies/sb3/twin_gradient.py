"""The twin policy gradient estimator as an SB3 algorithm."""

import math
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor, nn

from nca_envs.checks import check_float
from nca_envs.errors import ArgumentTypeError
from nca_envs.vector.twins import TwinVecEnv

from ..kernels import apply_mlp
from ..optimization import compute_lr_factors, compute_normalized_gradients, step_optimizer
from ..rules.cell import CellRule
from ..soap import Soap

_SPARE_NOISE_CELLS = 2**15
_WARMUP_ROUNDS = 50
_DECAY_START = 0.2  # The fraction of a run before the learning rate starts to decay.
_UNUSED_KWARGS: dict[str, Any] = {
    **dict.fromkeys(["gamma", "gae_lambda", "ent_coef", "vf_coef", "max_grad_norm"], 0),
    "use_sde": False,
    "sde_sample_freq": -1,
}


class _RoundStep(NamedTuple):
    """One step of a round."""

    patches: Tensor  # (cells, features): the observations of the control's cells.
    noise: Tensor  # (twins, cells, channels): what each twin added to its mean action.


class _CallbackEnv:
    """A proxy for a `TwinVecEnv` whose `num_envs` counts twin grids instead of slots.

    SB3's callbacks read `training_env.num_envs` as the timesteps per step. This is not a `VecEnvWrapper`, which `save`
    would record as a part of the env.
    """

    def __init__(self, view: TwinVecEnv) -> None:
        self._view = view
        self.num_envs = view.twins * view.n_grids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name)


class TwinGradient(OnPolicyAlgorithm):
    """REINFORCE for a `TwinVecEnv`: one gradient step after each round, from the view's credits.

    The control takes the policy's mean action. A quarter of the twins add noise to the visible channels only, and the
    rest to the hidden channels only, whose small effects visible noise would mask. The twins of a cell observe nearly
    the same patch, so their scores are summed and backpropagated once, at the control's patch.
    There is no critic, since the control is the baseline.

    A rollout is one round, and a timestep is one step of one twin grid. Callbacks see each twin grid as one env, and
    one True in `dones` for each finished episode.
    `nca_policies.save(model, path)` writes the result as a `CellRule`.

    Args:
        policy: "MlpPolicy". By default it has one hidden layer of 128 ReLUs, and its optimizer is `Soap`.
        env: a `TwinVecEnv` with at least three twins, and no wrapper.
        learning_rate: a number is the peak of a rate that warms up, holds for a fifth of `learn`, and then falls to
            zero. A function of the progress remaining is used as it is, after the warm-up.
        visible_noise: the magnitude of the random-sign noise on each visible channel of a twin's action.
        hidden_noise: the same for hidden channels.
        overflow_penalty: the cost of an action for each unit by which it would take a hidden channel beyond ±1. No
            round is long enough to show the harm of a slow drift.
        clip_ratio: the bound on the norm of each action's estimated gradient, as a multiple of the round's root mean
            square. Visible and hidden channels are clipped separately. None disables it.
        weight_decay: the fraction of each weight that a step removes, in units of the learning rate.
        policy_kwargs: the policy's kwargs, which override those defaults.
        kwargs: `seed`, `device`, `verbose`, `tensorboard_log` and `stats_window_size`, as for any SB3 algorithm.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": ActorCriticPolicy}

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: TwinVecEnv | None,
        learning_rate: float | Schedule = 1.5e-3,
        *,
        visible_noise: float = 0.015,
        hidden_noise: float = 0.03,
        overflow_penalty: float = 3e-4,
        clip_ratio: float | None = None,
        weight_decay: float = 0.02,
        policy_kwargs: dict[str, Any] | None = None,
        device: torch.device | str = "cpu",
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        if env is not None:
            _check_view(env)
        if not callable(learning_rate):
            check_float("learning_rate", learning_rate, 0, 1, above=True)
        defaults = {
            "net_arch": {"pi": [128], "vf": []},
            "activation_fn": nn.ReLU,
            "ortho_init": False,
            "optimizer_class": Soap,
        }
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            n_steps=1,  # `_set_rollout_size` sets it from the env.
            policy_kwargs=defaults | (policy_kwargs or {}),
            device=device,
            _init_setup_model=False,
            **_UNUSED_KWARGS,
            **kwargs,
        )
        self._round_steps: list[_RoundStep] = []
        self._noise_pool: Tensor | None = None
        self._callback_env: VecEnv | None = None
        self.visible_noise = check_float("visible_noise", visible_noise, 0, 1, above=True)
        self.hidden_noise = check_float("hidden_noise", hidden_noise, 0, 1, above=True)
        self.overflow_penalty = check_float("overflow_penalty", overflow_penalty, 0, 1)
        self.clip_ratio = None if clip_ratio is None else check_float("clip_ratio", clip_ratio, 0, 1000, above=True)
        self.weight_decay = check_float("weight_decay", weight_decay, 0, 1)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.rollout_buffer = None  # type: ignore[assignment]  # A round is kept in `_round_steps`.
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs)
        if type(policy) is not ActorCriticPolicy:
            raise ValueError(f"`policy` must be an MlpPolicy for TwinGradient, got a {type(policy).__name__}")
        self.policy = policy.to(self.device)
        for layer in self._get_actor_layers():
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        # The initial rule does not change the visible channels. Its hidden channels are random features, so that
        # neighboring cells have a signal to read.
        last = self._get_actor_layers()[-1]
        with torch.no_grad():
            last.weight *= 0.5
            if isinstance(self.env, TwinVecEnv):  # A loaded model may have no env.
                last.weight[: self.env.visible_channels] = 0
                self._set_rollout_size(self.env)
        # `predict` samples by default. This keeps its noise as small as in training.
        nn.init.constant_(policy.log_std, np.log(self.visible_noise))

    def load_rule(self, rule: CellRule) -> None:
        """Copy the weights of `rule`, which must have the policy's architecture, to continue training it."""
        if not isinstance(rule, CellRule):
            raise ArgumentTypeError(f"`rule` must be a CellRule, got a {type(rule).__name__}")
        layers = self._get_actor_layers()
        rule_layers = cast(list[nn.Linear], list(rule.layers))
        expected = self.policy.activation_fn.__name__, [tuple(layer.weight.shape) for layer in layers]
        actual = rule.activation, [tuple(layer.weight.shape) for layer in rule_layers]
        if actual != expected:
            raise ValueError(f"`rule` must have the policy's activation and weight shapes, {expected}, got {actual}")
        nn.ModuleList(layers).load_state_dict(rule.layers.state_dict())

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Train on another `TwinVecEnv` with the same spaces, which may have any number of slots."""
        view = _check_view(env)
        check_for_correct_spaces(view, self.observation_space, self.action_space)
        self.n_envs = view.num_envs
        super().set_env(view, force_reset)
        self._set_rollout_size(view)

    def _set_rollout_size(self, view: TwinVecEnv) -> None:
        """Count twin grids as envs, so that a rollout has `n_steps * n_envs` timesteps, as callbacks expect."""
        self.n_steps = view.horizon
        self.n_envs = view.twins * view.n_grids

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "TwinGradient",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for `total_timesteps`, rounded up to whole rounds. The arguments are those of any SB3 algorithm."""
        self._callback_env = cast(VecEnv, _CallbackEnv(_check_view(self.env)))
        try:
            return super().learn(
                total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            )
        finally:
            self._callback_env = None

    def get_env(self) -> VecEnv | None:
        """Return the `TwinVecEnv`. During `learn`, return a proxy for it whose `num_envs` equals `n_envs`."""
        return self.env if self._callback_env is None else self._callback_env

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        """Run one round, and return False if `callback` stopped it."""
        view = _check_view(env)
        if view.mid_round:  # A callback stopped the last one.
            self._last_obs = view.reset()
        callback.on_rollout_start()
        self.policy.set_training_mode(False)
        self._round_steps = []
        for step in range(view.horizon):
            patches = torch.as_tensor(np.asarray(self._last_obs)[: view.filled], device=self.device).flatten(1)
            cells = view.filled // view.twins
            noise = self._draw_noise(view, cells)
            with torch.no_grad():
                if step == 0:  # The twins are still equal.
                    noisy = self._compute_mean_actions(patches[:cells]) + noise
                else:
                    noisy = self._compute_mean_actions(patches).view_as(noise) + noise
            actions = noisy.flatten(0, 1).cpu().numpy()
            self._round_steps.append(_RoundStep(patches[:cells].clone(), noise))

            self._last_obs, rewards, infos = view.step_filled(actions)
            infos += [{}] * (self.n_envs - len(infos))
            dones = np.array(["episode" in info for info in infos])
            self.num_timesteps += self.n_envs
            self._update_info_buffer(infos, dones)
            callback.update_locals(locals())
            if not callback.on_step():
                return False
        callback.on_rollout_end()
        return True

    def _draw_noise(self, view: TwinVecEnv, cells: int) -> Tensor:
        """Return noise (twins, cells, channels) as a random slice of a pool, which is much faster than sampling."""
        scales = self._make_noise_scales(view)
        pool_size = view.capacity + _SPARE_NOISE_CELLS
        pool = self._noise_pool
        if pool is None or pool.shape[1] != pool_size or not torch.equal(pool[:, :1].abs(), scales):
            # Random signs give a gradient estimate with lower variance than Gaussian noise.
            signs = 2.0 * torch.randint(2, (view.twins, pool_size, view.cells.active_channels)).to(self.device) - 1
            pool = self._noise_pool = signs * scales
        start = int(torch.randint(pool_size - cells, ()))
        return pool[:, start : start + cells]

    def _make_noise_scales(self, view: TwinVecEnv) -> Tensor:
        """Return the noise magnitude of each twin and channel, as (twins, 1, channels)."""
        visible = view.visible_channels
        scales = torch.zeros(view.twins, 1, view.cells.active_channels, device=self.device)
        first_hidden_twin = 1 + max(1, view.twins // 4) if view.cells.active_channels > visible else view.twins
        scales[1:first_hidden_twin, :, :visible] = self.visible_noise
        scales[first_hidden_twin:, :, visible:] = self.hidden_noise
        return scales

    def train(self) -> None:
        """Take one gradient step that moves the last round's mean actions toward the credit-weighted noise."""
        view = _check_view(self.env)
        credits = torch.as_tensor(view.credits(), device=self.device)
        gradients = []
        for credit, (patches, noise) in zip(credits, self._round_steps, strict=True):
            by_twin = credit[: view.twins * len(patches)].view(view.twins, len(patches), 1)
            gradients.append((by_twin * noise).sum(0))
        gradient = torch.cat(gradients) / self._make_noise_scales(view).square().sum(0)
        if self.clip_ratio is not None:
            # Noise that changes the alive mask has a large effect, which gives the estimates a heavy tail.
            for channel_group in gradient.tensor_split([view.visible_channels], 1):
                _clip_rows(channel_group, self.clip_ratio)
        patches = torch.cat([step.patches for step in self._round_steps])
        self.policy.set_training_mode(True)
        means = self._compute_mean_actions(patches)

        # The gradient of the overflow penalty.
        patch_cell_count = math.prod(view.cells.observation_space.shape[:-1])
        center_states = patches.unflatten(1, (patch_cell_count, -1))[
            :, patch_cell_count // 2, : view.cells.active_channels
        ]
        hidden = (center_states + means.detach())[:, view.visible_channels :]
        gradient[:, view.visible_channels :] -= self.overflow_penalty * hidden.sign() * (hidden.abs() > 1)
        loss = -(gradient * means).sum()
        compute_normalized_gradients(self.policy, loss)
        self._step_optimizer()
        self._n_updates += 1
        self.logger.record("train/loss", loss.item())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _step_optimizer(self) -> None:
        rate = self._compute_lr()
        self.logger.record("train/learning_rate", rate)
        with torch.no_grad():
            for parameter in self.policy.parameters():
                # The unused critic, `log_std` and frozen layers have no gradient.
                if parameter.grad is not None and parameter.ndim > 1:
                    parameter.mul_(1 - rate * self.weight_decay)
        step_optimizer(self.policy.optimizer, rate)

    def _compute_lr(self) -> float:
        """Return the learning rate for the round that has just finished, from the progress before it."""
        round_timesteps = self.n_steps * self.n_envs
        remaining = 1 - (self.num_timesteps - round_timesteps) / self._total_timesteps
        warmup_factor, decay_factor = compute_lr_factors(
            self.num_timesteps / round_timesteps, remaining, warmup_updates=_WARMUP_ROUNDS, hold_fraction=_DECAY_START
        )
        rate = self.lr_schedule(remaining) * warmup_factor
        return rate if callable(self.learning_rate) else rate * decay_factor

    def _get_actor_layers(self) -> list[nn.Linear]:
        actor = (*self.policy.mlp_extractor.policy_net, self.policy.action_net)
        return [layer for layer in actor if isinstance(layer, nn.Linear)]

    def _compute_mean_actions(self, patches: Tensor) -> Tensor:
        """Return the policy's mean actions (cells, channels) for flattened `patches` (cells, features)."""
        features = patches
        extractor = self.policy.pi_features_extractor
        if type(extractor) is not FlattenExtractor:
            features = extractor(patches.unflatten(1, self.observation_space.shape))
        layers = self._get_actor_layers()
        if len(layers) == 2 and self.policy.activation_fn is nn.ReLU:
            first, last = layers
            return apply_mlp(features, first.weight, first.bias, last.weight, last.bias, "relu")
        return self.policy.action_net(self.policy.mlp_extractor.forward_actor(features))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_obs", "_round_steps", "_noise_pool", "_callback_env"]


def _clip_rows(gradient: Tensor, ratio: float) -> None:
    """Scale the rows of `gradient` in place, to at most `ratio` times the root mean square of their norms."""
    norms = gradient.norm(dim=1, keepdim=True)
    bound = ratio * norms.square().mean().sqrt()
    gradient *= torch.where(norms > bound, bound / norms, 1)


def _check_view(env: object) -> TwinVecEnv:
    if not isinstance(env, TwinVecEnv):
        raise ArgumentTypeError(f"`env` must be a TwinVecEnv with no wrapper, got {env!r}")
    if env.twins < 3:
        raise ValueError(f"`env` must have 3 twins or more (a control, a visible and a hidden twin), got {env.twins}")
    return env
