"""Checks each shipped agent as ONNX, and times live pages: python -m benchmarks.timings.exports [onnx] [page]"""

import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from playwright.sync_api import sync_playwright

from nca_policies import Record, load
from nca_policies.serialization.agent_file import list_pretrained
from nca_training import evaluate, export, live
from tests.training.test_live_page import CHROMIUM
from tests.training.test_onnx import OnnxAgent, assert_actions_match

_MEASURE_STEP_RATE = """async () => {
    const w = await world;
    w.data.loopSteps = null;
    const speed = document.getElementById("speed");
    speed.value = speed.max;
    const sleep = (seconds) => new Promise((wake) => setTimeout(wake, 1000 * seconds));
    await sleep(1.5);
    const [steps, start] = [w.steps, performance.now()];
    await sleep(2);
    return [(1000 * (w.steps - steps)) / (performance.now() - start), w.alive().slice(1).reduce((a, b) => a + b, 0)];
}"""


def compare_onnx(directory):
    for name in list_pretrained():
        agent = load(name)
        exported = OnnxAgent(export(name, directory / "agent.onnx"))
        assert_actions_match(agent, exported, [agent.record.make_env() for _ in range(4)], steps=12)
        line = f"{name}: acts as `predict` does"
        if name == "brainca-lander":
            reports = [evaluate(player, env="LunarLander-v3", progress=False) for player in (agent, exported)]
            line += "; mean return {:.2f}, and {:.2f} as ONNX".format(*(r.result["mean_return"] for r in reports))
        print(line, flush=True)


def time_pages(directory):
    full = load("regrow-bptt")
    full.out.weight.data.zero_(), full.out.bias.data.zero_()  # The cost is the same, and the grid stays full.
    full.record = Record.of(gym.make("NCA/Regrow-v0", start=np.ones((16, 72, 72), np.float32)))
    agents = {name: name for name in ("regrow-bptt", "regrow-ppo", "brainca-pattern")} | {"a full grid": full}
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        for name, agent in agents.items():
            path = live(agent).save(directory / "page.html")
            tab.goto(path.as_uri())
            rate, alive = tab.evaluate(_MEASURE_STEP_RATE)
            print(f"| {name} | {alive:,} | {rate:.0f} | {path.stat().st_size / 1000:.0f} kB |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for job in sys.argv[1:] or ("onnx", "page"):
            {"onnx": compare_onnx, "page": time_pages}[job](Path(temporary_directory))
