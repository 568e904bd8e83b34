"""The types of a substrate's settings, which `Substrate` documents."""

from typing import TypedDict

from .selection import CustomRule, MutationOperator


class RuleSettings(TypedDict, total=False):
    """The settings of a world's initial state and update rule."""

    founders: float
    inherit_prob: float
    mutate_prob: float
    budget: int | None
    threshold: float
    hidden_activation: str
    board_activation: str
    hidden: int
    channels: int
    mutation_size: float
    survival: CustomRule | None
    inheritance: CustomRule | None
    mutation: MutationOperator | None


class WorldSettings(RuleSettings, total=False):
    """All the kwargs of `Substrate`."""

    seed: int | None
    genealogy: bool
