"""Scores lander agents with a quarter of their cells or units lesioned.

python -m benchmarks.experiments.tissue_damage AGENT...

All agents get the same episodes and the same damage. Prints one row of mean returns per agent.
"""

import argparse

import gymnasium as gym

from nca_policies import MidFlightDamage
from nca_training import evaluate

DAMAGE_FRACTION = 0.25
CONDITIONS = {
    "intact": {"share": 0},
    "intermittent damage": {"share": DAMAGE_FRACTION},
    "permanent damage": {"share": DAMAGE_FRACTION, "healthy": (1, 1), "wounded": (1000, 1000)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="+")
    print(f"| agent | {' | '.join(CONDITIONS)} |\n" + "| --- " * (1 + len(CONDITIONS)) + "|")
    for agent in parser.parse_args().agents:
        envs = [MidFlightDamage(gym.make("LunarLander-v3"), **kwargs) for kwargs in CONDITIONS.values()]
        results = [evaluate(agent, env=env, probes=False, progress=False).result for env in envs]
        cells = [
            f"{result['mean_return']:.0f} ± {result['std_return'] / result['episodes'] ** 0.5:.0f}"
            for result in results
        ]
        print(f"| {agent} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
