"""Which BraiNCA policy class each Stable-Baselines3 algorithm can train."""

from collections.abc import Container
from types import FrameType

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

POLICY_BY_ALGORITHM = {
    **dict.fromkeys(["PPO", "A2C", "MaskablePPO", "TRPO", "ARS"], "BraiNCAPolicy"),
    "RecurrentPPO": "RecurrentBraiNCAPolicy",
    "SAC": "BraiNCASACPolicy",
    "TQC": "BraiNCATQCPolicy",
    "CrossQ": "BraiNCACrossQPolicy",
    "TD3": "BraiNCATD3Policy",
    "DDPG": "BraiNCATD3Policy",
    "DQN": "BraiNCADQNPolicy",
    "QRDQN": None,
}


def check_pairing(policy_class: type, caller: FrameType) -> None:
    """Raise a ValueError if `caller` is the `_setup_model` of an algorithm that cannot train `policy_class`.

    PPO, SAC, TQC and CrossQ pass identical arguments to a policy, so only the calling frame identifies the algorithm.
    It is used for this error alone. An algorithm that derives from none in `POLICY_BY_ALGORITHM` is not checked.
    """
    algorithm = caller.f_locals.get("self") if caller.f_code.co_name == "_setup_model" else None
    if not isinstance(algorithm, BaseAlgorithm):
        return
    algorithm_name = _find_base_name(type(algorithm), POLICY_BY_ALGORITHM)
    policy_name = _find_base_name(policy_class, POLICY_BY_ALGORITHM.values())
    if algorithm_name is None or policy_name is None:
        return

    expected_name = POLICY_BY_ALGORITHM[algorithm_name]
    if expected_name is None:
        raise ValueError(
            f"{algorithm_name} cannot train {policy_name}: it requires many quantiles per action, and a region "
            "votes one value; use BraiNCADQNPolicy with DQN"
        )
    if expected_name != policy_name:
        supported = ", ".join(name for name, paired in POLICY_BY_ALGORITHM.items() if paired == policy_name)
        raise ValueError(f"{policy_name} works with {supported}; for {algorithm_name} use {expected_name}")
    if algorithm_name == "ARS" and vars(algorithm)["zero_policy"]:
        raise ValueError(
            f"ARS requires zero_policy=False with {policy_name}, got True: zero weights make all regions vote alike"
        )
    if algorithm_name == "CrossQ" and isinstance(algorithm.observation_space, spaces.Dict):
        raise ValueError(
            "CrossQ does not support Dict observations, which include those of MidFlightDamage; "
            "use BraiNCASACPolicy with SAC or BraiNCATQCPolicy with TQC"
        )


def _find_base_name(cls: type, names: Container[str | None]) -> str | None:
    """Return the name of the first class in `cls.__mro__` that is in `names`."""
    return next((base.__name__ for base in cls.__mro__ if base.__name__ in names), None)
