"""Recovery from divergence during training."""

import copy
from typing import Any

from torch.optim import Optimizer

from nca_policies.rules.base import Rule

from .pool import Pool

# The state dicts of the rule and the optimizer.
Snapshot = tuple[dict[str, Any], dict[str, Any]]


class DivergenceRollback:
    """After 30 consecutive failed updates, restores the last stable snapshot and halves the learning rate.

    A dead grid has no gradient, so a rule that kills every cell cannot recover by gradient descent.
    The attribute names are checkpoint keys.
    """

    MAX_CONSECUTIVE_FAILURES = 30
    SNAPSHOT_INTERVAL = 50
    MAX_ROLLBACKS = 10

    def __init__(self, rule: Rule, optimizer: Optimizer, *pools: Pool) -> None:
        self.rule = rule
        self.optimizer = optimizer
        self.pools = pools
        self.count = 0
        self.rate_factor = 1.0
        self._failures = 0
        self._successes = 0
        self._safe = self._pending = self._take_snapshot()

    def _take_snapshot(self) -> Snapshot:
        return copy.deepcopy((self.rule.state_dict(), self.optimizer.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("rule", "optimizer", "pools")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({key: state[key] for key in self.state_dict()})

    def record_update(self, *, failed: bool, defer: bool = False) -> bool:
        """Record whether an update `failed`. Return whether that triggered a rollback.

        With `defer`, a snapshot or a rollback that is due waits for a later call.
        """
        self._failures = self._failures + 1 if failed else 0
        self._successes = 0 if failed else self._successes + 1
        if defer:
            return False
        if self._successes >= self.SNAPSHOT_INTERVAL:
            self._successes %= self.SNAPSHOT_INTERVAL
            # A snapshot is safe only after `SNAPSHOT_INTERVAL` further updates have succeeded.
            self._safe = self._pending
            self._pending = self._take_snapshot()
        if self._failures < self.MAX_CONSECUTIVE_FAILURES:
            return False
        if self.count == self.MAX_ROLLBACKS:
            raise FloatingPointError(f"the pool died or exploded {self.count + 1} times; lower `learning_rate`")
        self._pending = self._safe
        weights, optimizer_state = self._safe
        self.rule.load_state_dict(weights)
        self.optimizer.load_state_dict(copy.deepcopy(optimizer_state))
        for pool in self.pools:
            pool.refill()
        self.count += 1
        self.rate_factor /= 2
        self._failures = 0
        return True
