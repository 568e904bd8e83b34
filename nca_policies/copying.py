"""Deep copies of rules and SB3 policies."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution


def copy_module[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return a deep copy of a rule or a policy, including one that has just been trained.

    An SB3 `action_dist` keeps non-leaf tensors, which `deepcopy` rejects. gSDE's noise matrices are copied detached.
    Torch distributions are dropped, since SB3 recreates each before it uses it.
    """
    replacements: dict[int, Any] = {}
    for submodule in module.modules():
        action_distribution = getattr(submodule, "action_dist", None)
        for value in getattr(action_distribution, "__dict__", {}).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                replacements[id(value)] = value.detach().clone()
            elif isinstance(value, Distribution):
                replacements[id(value)] = None
            elif isinstance(value, list):  # MultiDiscrete actions have a distribution for each entry.
                replacements |= {id(item): None for item in value if isinstance(item, Distribution)}
    return copy.deepcopy(module, replacements)
