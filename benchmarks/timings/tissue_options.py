"""Times each option of the tissue: python -m benchmarks.timings.tissue_options

Prints the CPU time of a forward and backward pass as a multiple of that with no option, and the speedup of the fused
kernels over the reference implementation.
"""

import contextlib
import time
from unittest import mock

import torch
from gymnasium import spaces

from nca_policies import BraiNCAPolicy
from nca_policies.brainca.wounds import DAMAGE_KEY, OBSERVATION_KEY
from nca_policies.kernels import dispatch
from nca_policies.kernels.backend import Backend
from nca_policies.mid_flight import to_damageable_policy

OPTIONS = {
    "none": {},
    "scattered senses": {"sensors": "scattered"},
    "a message of 4": {"message_size": 4},
    "update rate 0.5": {"update_rate": 0.5},
    "random wiring": {"long_range": "random"},
    "random wiring, summed": {"long_range": "random", "fusion": "sum"},
    "learned wiring": {"long_range": "learned"},
    "mid-flight damage": {},
}
BATCH = 64
ROUNDS = 9


def make_gradient_step(option, region_size):
    spaces_and_rate = spaces.Box(-1, 1, (8,)), spaces.Discrete(4), lambda _: 0
    policy = BraiNCAPolicy(*spaces_and_rate, region_size=region_size, **OPTIONS[option])
    observations = torch.randn(BATCH, 8)
    if option == "mid-flight damage":
        policy = to_damageable_policy(policy)
        observations = {OBSERVATION_KEY: observations, DAMAGE_KEY: torch.rand(BATCH, 3) * torch.tensor([1, 1, 0.25])}
    return lambda: policy.evaluate_actions(observations, torch.arange(BATCH) % 4)[1].sum().backward()


def measure_seconds(step, *, reference=False):
    with (
        mock.patch.object(dispatch, "select_backend", lambda *_: Backend.REFERENCE)
        if reference
        else contextlib.nullcontext()
    ):
        start = time.process_time()
        step()
        return time.process_time() - start


def main():
    columns = []
    for region_size in (2, 8):
        steps = [make_gradient_step(option, region_size) for option in OPTIONS]
        rounds = [[measure_seconds(step) for step in steps] for _ in range(ROUNDS)]
        fused = [min(times) for times in zip(*rounds, strict=True)]
        reference = [min(measure_seconds(step, reference=True) for _ in range(2)) for step in steps]
        columns.append(
            [
                f"{fused_seconds / fused[0]:.2f}× | {reference_seconds / fused_seconds:.1f}×"
                for fused_seconds, reference_seconds in zip(fused, reference, strict=True)
            ]
        )
    print("| option | time, 16 cells | speedup | time, 256 cells | speedup |\n" + "| --- " * 5 + "|")
    for cells in zip(OPTIONS, *columns, strict=True):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
