"""The local rules that can be selected by name."""

from .base import LocalRule
from .brainca import BraiNCARule
from .growing import GrowingRule

LOCAL_RULES: dict[str, type[LocalRule]] = {"growing": GrowingRule, "brainca": BraiNCARule}
