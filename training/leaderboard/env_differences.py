"""Comparison of the env that an agent was trained on with a board's env."""

from typing import Any

import gymnasium as gym
import numpy as np

from nca_envs.grid.env import GridEnv
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.env_config import EnvConfig

from ..evaluation.env_families import get_default_kwargs

# Training may use any damage and time limits. Agents that observe coordinates are ranked separately.
_IGNORED_KWARGS = {"damage", "wound_step", "switch_step", "max_episode_steps", "horizon", "morphogen", "render_mode"}
_PIXEL_TOLERANCE = 1e-6


def find_differences(trained_env: EnvConfig, env_id: str) -> list[str]:
    """Return how `trained_env` differs from the registered `env_id`. An unrecorded env has no differences."""
    if trained_env.env_id is None:
        return []
    board_env = EnvConfig(env_id).make_env()
    trained_spec = gym.registry.get(trained_env.env_id)
    if trained_spec is None or trained_spec.entry_point != gym.spec(env_id).entry_point:
        return [f"its env is {trained_env.env_id}"]

    accepted_values = _get_accepted_values(board_env)
    trained_kwargs = get_default_kwargs(board_env) | trained_spec.kwargs | dict(trained_env.env_kwargs)
    # Ids with the same target differ in their default `start`, and a rule may be entered on any of them.
    if _is_equivalent(trained_kwargs.get("start"), trained_spec.kwargs.get("start")):
        trained_kwargs.pop("start", None)

    differences = [f"it had a custom {name}" for name in trained_env.missing_kwargs if name not in _IGNORED_KWARGS]
    for name, value in trained_kwargs.items():
        if name in _IGNORED_KWARGS or any(
            _is_equivalent(value, accepted) for accepted in accepted_values.get(name, ())
        ):
            continue
        if name == "target":
            differences.append("its target is another image")
        elif name == "seed_cell" and any("target" in difference for difference in differences):
            continue  # The default `seed_cell` depends on the target.
        elif isinstance(value, np.ndarray) or name not in accepted_values:
            differences.append(f"it had a custom {name}")
        else:
            differences.append(f"its {name} is {value!r}, not {accepted_values[name][0]!r}")
    if trained_env.hidden_entries:
        differences.append(f"the entries {list(trained_env.hidden_entries)} of its observation were hidden")
    for wrapper in trained_env.wrapper_names:
        if "Reward" not in wrapper and wrapper != "TimeLimit":
            differences.append(
                f"it was wrapped in {wrapper} (if that only shapes the reward, save it with env={env_id!r})"
            )
    return differences


def _get_accepted_values(env: gym.Env) -> dict[str, list[Any]]:
    """Return the equivalent values of each keyword argument of `env`, such as a target's name and its pixels."""
    assert env.spec is not None
    values = {name: [value] for name, value in (get_default_kwargs(env) | env.spec.kwargs).items()}
    unwrapped = env.unwrapped
    if isinstance(unwrapped, GridEnv):
        for name, value in unwrapped.portable_kwargs.items():
            values.setdefault(name, []).append(value)
        if isinstance(unwrapped.task, PictureTask):
            values["seed_cell"].insert(0, list(unwrapped.task.seed_cell))
            values["target_size"].append(unwrapped.task.target_size)
            values["grid_size"].append(list(unwrapped.task.shape[1:]))
    return values


def _is_equivalent(first: Any, second: Any) -> bool:
    if isinstance(first, dict) or isinstance(second, dict):  # Several goal images, whose names are ignored.
        both_dicts = isinstance(first, dict) and isinstance(second, dict)
        return both_dicts and _is_equivalent(list(first.values()), list(second.values()))
    if not isinstance(first, np.ndarray | list | tuple) and not isinstance(second, np.ndarray | list | tuple):
        return first == second
    if {np.asarray(first).dtype.kind, np.asarray(second).dtype.kind} & set("OU"):  # Names, or budgets with a None.
        return np.array_equal(first, second)
    return np.shape(first) == np.shape(second) and np.allclose(first, second, rtol=0, atol=_PIXEL_TOLERANCE)
