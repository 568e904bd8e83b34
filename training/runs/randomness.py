"""Isolation of a run's use of the global random generators."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch

# The global generators are shared by all threads, so only one run may use them at a time.
_global_rng_lock = threading.RLock()


@contextlib.contextmanager
def seed_global_rngs(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and restore their states on exit.

    Torch's weight initialization and SB3's action sampling use them, and neither accepts a generator.
    """
    devices = [] if device.type == "cpu" else [device]
    with _global_rng_lock, torch.random.fork_rng(devices, device_type=device.type):
        python_state = random.getstate()
        numpy_state = np.random.get_state()  # noqa: NPY002
        try:
            random.seed(seed)
            np.random.seed(seed)  # noqa: NPY002
            # `torch.manual_seed` would also seed every GPU, and `fork_rng` restores only `device`.
            (torch.manual_seed if devices else torch.default_generator.manual_seed)(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
