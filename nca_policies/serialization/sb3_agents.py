"""Conversion of an SB3 model or policy to an agent that acts in the recorded env without wrappers."""

import copy
import dataclasses
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from nca_envs.errors import ArgumentTypeError
from nca_envs.grid.env import GridEnv

from ..mid_flight import to_undamaged_policy
from ..record import Record
from ..rules.base import Rule
from ..rules.cell import CellRule
from ..rules.custom import unwrap_compiled
from ..sb3.grid_policy import GridPolicy
from ..sb3.normalisation import Statistics, add_normalization, get_statistics
from . import sb3_settings, vec_envs

_PROBE_COUNT = 8


def as_agent(agent: object, env_record: Record | None, vec_env: VecEnv | None) -> tuple[Any, Record]:
    """Return the agent for an SB3 model, an SB3 policy or a rule, and its record. `agent` is not modified.

    `env_record` describes the env that the caller passed, if any, and `vec_env` is that env if it is a vector env.
    A policy without a model, a `vec_env` or a `record` is returned without a `record`, since nothing shows whether its
    observations were normalized. Writing it to a file then gives a warning.
    """
    if isinstance(agent, Rule):
        _check_no_statistics(vec_envs.get_statistics(vec_env))
        return agent, agent.record.on_env(env_record)

    policy = unwrap_compiled(agent.policy if isinstance(agent, BaseAlgorithm) else agent)
    if not isinstance(policy, BasePolicy):
        raise ArgumentTypeError(f"`agent` must be a Rule, an SB3 policy or an SB3 model, got {type(policy).__name__}")
    record = getattr(policy, "record", Record())
    model = agent if isinstance(agent, BaseAlgorithm) else None
    if model is not None and record.env_id is None:
        record = vec_envs.get_record(model.get_env())
    if env_record is not None and "NormalizeObservation" in set(record.wrappers) - set(env_record.wrappers):
        raise ValueError("`agent` was trained under NormalizeObservation, which `env` lacks and no file can rebuild")
    record = record.on_env(env_record)

    statistics = _find_statistics(model, vec_env)
    policy = to_undamaged_policy(policy)
    rule = _as_rule(policy, record)
    if rule is not None:
        _check_no_statistics(statistics or get_statistics(policy))
        return rule, _merge_damage_history(record, rule) if isinstance(policy, GridPolicy) else record
    if model is None and vec_env is None:
        return policy, record
    policy = copy.copy(policy if statistics is None else _with_statistics(policy, statistics))
    policy.record = record  # type: ignore[assignment]
    if model is not None and model.env is not None:
        # An unregistered env has no record, and an ONNX export needs the layout of its images.
        policy.env_observation_space = vec_envs.get_untransposed_space(model.env)  # type: ignore[assignment]
    if model is not None and sb3_settings.has_custom_constructor(type(policy)):
        policy.constructor_kwargs = dict(model.policy_kwargs)  # type: ignore[assignment]
    return policy, record


def _find_statistics(model: BaseAlgorithm | None, vec_env: VecEnv | None) -> Statistics | None:
    """Return the statistics of `vec_env`, or else those of the model's env."""
    model_env = None if model is None else model.get_env()
    envs = [env for env in (vec_env, model_env) if vec_envs.has_vec_normalize(env)]
    candidates = [statistics for statistics in map(vec_envs.get_statistics, envs) if statistics is not None]
    for statistics in candidates:
        if statistics.mean.any():  # Otherwise it has never been updated.
            return statistics

    # Only VecNormalize sets `_last_original_obs`. A zip stores it, but neither the statistics nor `norm_obs`.
    used_vec_normalize = isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None
    if used_vec_normalize and (candidates or not envs):
        raise ValueError(
            "this model was trained under VecNormalize, whose statistics an SB3 zip does not store; pass "
            "env=VecNormalize.load(path, venv), or, if only rewards were scaled, env=VecNormalize(venv, norm_obs=False)"
        )
    return candidates[0] if candidates else None


def _check_no_statistics(statistics: Statistics | None) -> None:
    if statistics is not None:
        raise ValueError("a rule takes raw observations, so VecNormalize must have norm_obs=False, got True")


def _with_statistics(policy: BasePolicy, statistics: Statistics) -> BasePolicy:
    if sb3_settings.is_built_in(type(policy)):
        return add_normalization(policy, statistics)
    if not isinstance(policy, ActorCriticPolicy):
        raise ValueError(f"VecNormalize's statistics cannot be stored in a {type(policy).__name__}")
    agent = add_normalization(policy, statistics)
    if agent is not policy:
        _check_extractor_comes_first(agent)
    return agent


def _check_extractor_comes_first(policy: ActorCriticPolicy) -> None:
    observations = _sample_observations(policy.observation_space.shape or ())
    received: list[np.ndarray] = []
    with policy.features_extractor.register_forward_pre_hook(lambda _, args: received.append(args[0].cpu().numpy())):
        _predict_actions(policy, observations)
    if not received or not all(np.array_equal(inputs, observations) for inputs in received):
        raise ValueError(
            f"{type(policy).__name__} reads observations before its features extractor can apply VecNormalize"
        )


def _as_rule(policy: BasePolicy, record: Record) -> Rule | None:
    """Return the equivalent rule of a `GridPolicy` or of a cell view's policy, and None for any other."""
    if isinstance(policy, GridPolicy):
        rule = unwrap_compiled(policy.rule)
        if type(policy) is not GridPolicy:
            grids = _sample_observations(policy.observation_space.shape or ())
            _check_same_actions(policy, _predict_actions(policy, grids), _predict_actions(rule, grids))
        return rule

    observation_shape = policy.observation_space.shape or ()
    action_shape = policy.action_space.shape or ()
    is_patch = observation_shape[:-1] in ((3, 3), (3, 3, 3))
    if len(action_shape) != 1 or not is_patch or observation_shape[-1] < action_shape[0]:
        return None
    env = dataclasses.replace(record, wrappers=[]).make_env().unwrapped if record.env_id else None
    if env is not None and not isinstance(env, GridEnv):
        return None
    if env is None or not isinstance(policy, ActorCriticPolicy) or not hasattr(policy, "mlp_extractor"):
        raise ValueError("saving a cell view's policy requires an MlpPolicy, and its model's env or env='NCA/...'")
    return _make_cell_rule(policy, env, inputs=observation_shape[-1] - action_shape[0])


def _make_cell_rule(policy: ActorCriticPolicy, env: GridEnv, inputs: int) -> CellRule:
    sb3_settings.check_serializable(policy)
    if hasattr(policy, "lstm_actor"):
        raise ValueError("a recurrent policy cannot be converted to a rule, whose only memory is the cell state")
    if env.task.input_channels != inputs:
        raise ValueError(f"`env` must have the policy's {inputs} input channels, got {env.task.input_channels}")
    rule = CellRule.from_policy(policy, env.task.shape[0])
    rule.torus = env.task.physics.torus
    if type(policy) is not ActorCriticPolicy:
        grids = _sample_observations((rule.channels, *[3] * rule.dimensions))
        patches = np.moveaxis(np.concatenate([grids[:, : rule.active], grids[:, rule.state_channels :]], 1), 1, -1)
        updates = _predict_actions(rule, grids).reshape(len(grids), -1, 3**rule.dimensions)
        _check_same_actions(policy, _predict_actions(policy, patches), updates[:, : rule.active, updates.shape[2] // 2])
    return rule


def _merge_damage_history(record: Record, rule: Rule) -> Record:
    """Add the damage types of the rule's earlier training to `record`. The result is None if either part is."""
    earlier = rule.record.trained_on
    later = record.trained_on
    damage_types = None if earlier is None or later is None else list(dict.fromkeys(earlier + later))
    return dataclasses.replace(record, trained_on=damage_types)


def _sample_observations(shape: tuple[int, ...]) -> np.ndarray:
    """Return fixed random observations for comparing a custom subclass with its parent."""
    return np.random.default_rng(0).standard_normal((_PROBE_COUNT, *shape), np.float32)


def _predict_actions(agent: Any, observations: np.ndarray) -> np.ndarray:
    """Return deterministic actions, and restore the training mode, which `predict` turns off."""
    was_training = agent.training
    actions = agent.predict(observations, deterministic=True)[0]
    agent.train(was_training)
    return actions


def _check_same_actions(policy: BasePolicy, policy_actions: np.ndarray, rule_actions: np.ndarray) -> None:
    if not np.allclose(policy_actions, rule_actions, rtol=1e-3, atol=1e-5):
        raise ValueError(f"{type(policy).__name__} acts differently from its rule; use SB3's model.save")
