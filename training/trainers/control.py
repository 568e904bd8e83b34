"""SB3's PPO or RecurrentPPO on a control task: the lander recipes and the outside agents."""

import itertools
import math
from typing import Any, NamedTuple

import gymnasium as gym
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from torch import nn

from nca_envs.checks import check_choice, check_float, check_int
from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.env import get_task
from nca_envs.grid.task import Task
from nca_envs.registration import ENV_IDS
from nca_envs.vector.sb3 import BatchVecEnv
from nca_policies.brainca.controller import check_batch
from nca_policies.brainca.policy import BraiNCAPolicy
from nca_policies.brainca.recurrent import RecurrentBraiNCAPolicy
from nca_policies.brainca.senses import is_tagged
from nca_policies.brainca.wounds import MidFlightDamage
from nca_policies.mid_flight import DamageableMlpPolicy
from nca_policies.record import Record
from nca_policies.sb3.zone_policy import StewardPolicy, SurgeonPolicy

from .. import user_code
from ..recipes.base import as_keywords
from ..recipes.control import Control
from ..runs.run import Checkpointable, Run
from .optimizers import get_policy_kwargs
from .ppo import compute_env_seed, train_model

_POLICIES: dict[str, type[ActorCriticPolicy]] = {
    "brainca": BraiNCAPolicy,
    "recurrent": RecurrentBraiNCAPolicy,
    "mlp": ActorCriticPolicy,
    "steward": StewardPolicy,
    "surgeon": SurgeonPolicy,
}
_MAX_ROLLOUT_SIZE = 2**22


class _Stage(NamedTuple):
    region_size: int
    rollout_count: int


class ControlTrainer:
    """Trains one model per region size, and transfers the weights and optimizer state from each to the next."""

    task: Task | None = None

    def __init__(self, settings: Control) -> None:
        self.settings = settings
        rollout_size = _check_settings(settings)
        rollout_count = math.ceil(check_int("steps", settings.steps, 1, 10**10) / rollout_size)
        self.total = rollout_count * rollout_size
        # Outside this suite's ids, updates take most of the time, and most episodes end before the time limit.
        self.cost_in_env_steps = self.total * (1 if settings.env in ENV_IDS else 4)
        record = Record(settings.env, hidden=list(settings.hide))
        self.env = VecNormalize(_make_envs(settings, record), norm_obs=False, gamma=settings.gamma)

        policy = _resolve_policy_class(settings)
        is_tissue = issubclass(policy, BraiNCAPolicy)
        stages = _plan_stages(settings, rollout_count) if is_tissue else [_Stage(settings.region_size, rollout_count)]
        self.models: list[Any] = [_make_model(settings, policy, self.env, stage.region_size) for stage in stages]
        for model in self.models:
            model.policy.record = record
            model.policy.constructor_kwargs = dict(model.policy_kwargs)
        if is_tissue:
            check_batch(max(settings.batch_size, settings.envs), self.models[-1].policy.tissue)
        self.stage_ends = list(itertools.accumulate(stage.rollout_count * rollout_size for stage in stages))
        self.stage = 0
        self.parts: dict[str, Checkpointable] = {"progress": self}

    @property
    def agent(self) -> Any:
        return self.models[self.stage].policy

    def train(self, run: Run) -> None:
        resumed_at = run.done
        for stage in range(self.stage, len(self.models)):
            self._set_stage(stage)
            self.env.seed(compute_env_seed(self.settings.seed, stage, resumed_at))
            train_model(self.models[stage], run, self.stage_ends[stage], self._anneal)
        run.results["env_steps"] = self.total
        self.env.close()

    def _set_stage(self, stage: int) -> None:
        old = self.models[self.stage]
        new = self.models[stage]
        if new is not old:
            new.policy.take_weights(old.policy)
            new.policy.optimizer.load_state_dict(old.policy.optimizer.state_dict())
            new.ep_info_buffer = old.ep_info_buffer
            new.ep_success_buffer = old.ep_success_buffer
        self.stage = stage

    def _anneal(self, model: OnPolicyAlgorithm, progress_remaining: float) -> None:
        settings = self.settings
        model.lr_schedule = lambda _: settings.learning_rate * progress_remaining
        model.ent_coef = settings.entropy * progress_remaining
        model.gamma = settings.final_gamma + (settings.gamma - settings.final_gamma) * progress_remaining
        model.rollout_buffer.gamma = model.gamma

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint state. Episodes in progress are not stored, and restart on resume."""
        return {
            "stage": self.stage,
            "returns": vars(self.env.ret_rms),
            "weights": self.agent.state_dict(),
            "moments": self.agent.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stage = state["stage"]
        vars(self.env.ret_rms).update(state["returns"])
        self.agent.load_state_dict(state["weights"])
        self.agent.optimizer.load_state_dict(state["moments"])


def _check_settings(settings: Control) -> int:
    """Validate `settings`, and return the number of env steps in one rollout."""
    rollout_size = check_int("envs", settings.envs, 1, 1000) * check_int("n_steps", settings.n_steps, 2, 100_000)
    check_int("envs × n_steps", rollout_size, 2, _MAX_ROLLOUT_SIZE)
    check_int("batch_size", settings.batch_size, 2, rollout_size)
    check_int("epochs", settings.epochs, 1, 1000)
    check_float("log_std", settings.log_std, -10, 5)
    for name in ("small_share", "wound_share", "gamma", "final_gamma", "gae_lambda", "entropy", "learning_rate"):
        check_float(name, getattr(settings, name), 0, 1)
    return rollout_size


def _make_envs(settings: Control, record: Record) -> VecEnv:
    if not isinstance(settings.env, str):
        raise ArgumentTypeError(f"`env` must be an id, got {settings.env!r}; register it with gymnasium.register")
    if get_task(record.make_env()) is not None:
        raise ValueError(f"`env` {settings.env!r} is trained cell by cell; use a recipe such as regenerate-ppo")
    env_kwargs: dict[str, Any] = {}
    if settings.episode_steps is not None:
        env_kwargs["max_episode_steps"] = check_int("episode_steps", settings.episode_steps, 1, 10**9)
    if settings.env in ENV_IDS and not settings.hide and not settings.wound_share:
        return BatchVecEnv(settings.env, settings.envs, **env_kwargs)

    def make_env() -> gym.Env:
        env = record.make_env(**env_kwargs)
        return MidFlightDamage(env, settings.wound_share) if settings.wound_share else env

    return make_vec_env(make_env, settings.envs)


def _resolve_policy_class(settings: Control) -> type[ActorCriticPolicy]:
    policy = user_code.resolve(settings.policy)
    if not isinstance(policy, type) or not issubclass(policy, ActorCriticPolicy):
        policy = _POLICIES[check_choice("`policy`, unless it subclasses ActorCriticPolicy,", policy, _POLICIES)]
    if not settings.wound_share or issubclass(policy, BraiNCAPolicy | DamageableMlpPolicy):
        return policy
    if policy is not ActorCriticPolicy:
        raise ValueError(f"`wound_share` requires a BraiNCAPolicy or DamageableMlpPolicy, got {policy.__name__}")
    return DamageableMlpPolicy


def _plan_stages(settings: Control, rollout_count: int) -> list[_Stage]:
    """Return stages that double the region size, because each change of size degrades the policy."""
    min_size = check_int("small_size", settings.small_size, 1, 256)
    sizes = [min_size * 2**doublings for doublings in range(8) if min_size * 2**doublings < settings.region_size]
    tissue = _get_tissue_kwargs(settings) | as_keywords(settings.policy_settings)
    # Resizing would reassign scattered sensors and discard learned wiring.
    is_learned = isinstance(tissue["long_range"], str) and tissue["long_range"] == "learned"
    if not sizes or is_learned or is_tagged(tissue["sensors"]):
        return [_Stage(settings.region_size, rollout_count)]
    small_rollouts = min(round(rollout_count * settings.small_share), rollout_count - 1)
    middle_stages = [_Stage(size, small_rollouts // 4 // len(sizes[1:])) for size in sizes[1:]]
    first = _Stage(min_size, small_rollouts - sum(stage.rollout_count for stage in middle_stages))
    stages = [first, *middle_stages, _Stage(settings.region_size, rollout_count - small_rollouts)]
    return [stage for stage in stages if stage.rollout_count]


def _get_tissue_kwargs(settings: Control) -> dict[str, Any]:
    optional = {name: getattr(settings, name) for name in ("edges", "channels", "inner_steps")}
    return {
        "layout": settings.layout,
        "neighbourhood": settings.neighbourhood,
        "long_range": False if settings.long_range == "none" else settings.long_range,
        "sensors": None if settings.sensors == 1 else settings.sensors,
        # `VecNormalize` normalizes the rewards, so the critic needs no output scale.
        "defaults": "sb3",
    } | {name: value for name, value in optional.items() if value is not None}


def _make_model(settings: Control, policy: type[ActorCriticPolicy], env: VecEnv, region_size: int) -> OnPolicyAlgorithm:
    policy_kwargs: dict[str, Any] = {
        "net_arch": {"pi": [64, 64], "vf": [128, 128]},
        # The lander's reward has kinks at zero speed and tilt, which a ReLU critic fits and a tanh one blurs.
        "activation_fn": nn.ReLU,
        "log_std_init": settings.log_std,
        **get_policy_kwargs(settings, refresh=20),
    }
    if issubclass(policy, BraiNCAPolicy):
        policy_kwargs |= _get_tissue_kwargs(settings) | {"region_size": region_size}
    algorithm = RecurrentPPO if issubclass(policy, RecurrentActorCriticPolicy) else PPO
    return algorithm(
        policy,  # type: ignore[arg-type]
        env,
        n_steps=settings.n_steps,
        batch_size=settings.batch_size,
        n_epochs=settings.epochs,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        policy_kwargs=policy_kwargs | as_keywords(settings.policy_settings),
        seed=settings.seed,
        device=settings.device,
    )
