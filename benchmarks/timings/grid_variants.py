"""Times each grid variant's gradient against dense convolutions: python -m benchmarks.timings.grid_variants"""

import torch

from benchmarks.timings.speed import print_comparison
from nca_envs import GrowingPhysics
from nca_policies import load
from tests.oracles.worlds import run_dense_rollout

BATCH = 4
STEPS = 26


def time_rule(name, agent, *, torus=False, state_noise=0.0):
    """Time rollouts from grown organisms, as in training."""
    rule = load(agent)
    rule.torus = torus
    task = rule.record.make_env().unwrapped.task
    physics = GrowingPhysics(max_update=1, torus=torus, state_noise=state_noise)
    inputs = torch.from_numpy(task.goals[0].inputs).expand(BATCH, -1, -1, -1) if task.goals else None
    start = torch.from_numpy(task.start_grid(task.start)).expand(BATCH, *task.shape)
    with torch.no_grad():
        grid = rule.rollout(start, 48, physics=physics, inputs=inputs)

    def run_dense():
        fire = torch.rand(STEPS, *grid[:, :1].shape) < 0.5
        noise = state_noise * torch.randn(STEPS, *grid.shape) if state_noise else None
        final = run_dense_rollout(rule, grid, fire, inputs=inputs, noise=noise, max_update=1, torus=torus)
        final.square().mean().backward()

    def run_sparse():
        rule.rollout(grid, STEPS, physics=physics, inputs=inputs).square().mean().backward()

    print_comparison(f"{name}, {'×'.join(map(str, task.shape[1:]))}", run_dense, run_sparse)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| variant | dense convolutions | nca-gym | ratio |\n| --- | --- | --- | --- |")
    time_rule("three dimensions", "regenerate3d-bptt")
    time_rule("the default grid", "regenerate-bptt")
    time_rule("a torus", "regenerate-bptt", torus=True)
    time_rule("state noise", "regenerate-bptt", state_noise=0.01)
    time_rule("three goals", "morph-bptt")
    time_rule("isotropic perception", "isotropic-bptt")
