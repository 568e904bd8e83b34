"""An agent's cost includes its parents', in its record and on a leaderboard."""

import functools
import json
from pathlib import Path

import pytest
import torch

from nca_policies import GrowingRule, load, save
from nca_training import Callback, train
from nca_training.leaderboard import add, protocol, verify
from nca_training.recipes import RECIPES
from nca_training.runs.cost import find_parents, get_total_cost
from tests.training.own_parts import Patch

SETTINGS = {"updates": 1, "rollout": (2, 4), "progress": False}
RUN_ENV_STEPS = 12  # 1 update × 4 grids × 3 steps.
PRETRAINED_ENV_STEPS = 448_000
PRETRAINED_SECONDS = 80.3
SHIPPED_RULE = load("grow-bptt")


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, grid):
        return self.inner(grid)


class LoadsInConstructor(GrowingRule):
    def __init__(self, channels):
        super().__init__(channels)
        self.load_state_dict(load("grow-bptt").state_dict())


class Interrupt(Callback):
    def on_progress(self, run, status):
        raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(protocol, "EPISODES_PER_FAMILY", 1)


def train_agent(**settings):
    return train("grow", **SETTINGS | settings).agent


def copy_without_history(rule):
    copy = GrowingRule()
    copy.load_state_dict(rule.state_dict())
    return copy


def get_problems(path):
    return " ".join(verify(path).verdicts[0].problems)


def edit_run(path, **changes):
    entry = json.loads(path.read_text())
    entry["runs"][0] |= changes
    path.write_text(json.dumps(entry))


def test_cost_from_scratch_equals_run_cost():
    training = train_agent(rule=Patch).record.training
    assert (training["env_steps"], training["parents"]) == (RUN_ENV_STEPS, [])
    assert training["seconds"] == training["run_seconds"]


def test_cost_accumulates_through_a_chain_of_files():
    save(train_agent(rule=SHIPPED_RULE), "child.safetensors")
    child = load("child.safetensors")
    training = train_agent(rule=child).record.training
    assert training["env_steps"] == PRETRAINED_ENV_STEPS + 2 * RUN_ENV_STEPS
    run_seconds = child.record.training["run_seconds"] + training["run_seconds"]
    assert training["seconds"] == pytest.approx(PRETRAINED_SECONDS + run_seconds, abs=0.11)
    assert SHIPPED_RULE.record.training["env_steps"] == PRETRAINED_ENV_STEPS


def test_cost_counts_the_parent_once_across_a_resume():
    with pytest.raises(KeyboardInterrupt):
        train_agent(rule=SHIPPED_RULE, updates=2, out="run", callbacks=[Interrupt()])
    assert load("run").record.training["env_steps"] is None
    training = train("grow", resume="run", rule=load("grow-bptt"), progress=False).agent.record.training
    assert training["env_steps"] == PRETRAINED_ENV_STEPS + 2 * RUN_ENV_STEPS
    assert training["seconds"] == pytest.approx(PRETRAINED_SECONDS + training["run_seconds"], abs=0.11)


def test_unknown_cost_stays_unknown_down_a_chain():
    training = train_agent(rule=train_agent(rule=copy_without_history(SHIPPED_RULE))).record.training
    assert (training["env_steps"], training["seconds"]) == (None, None)
    assert training["run_env_steps"] == RUN_ENV_STEPS


def test_cost_is_unknown_after_a_callback_loads_weights():
    class LoadWeights(Callback):
        def on_start(self, run):
            run.trainer.agent.load_state_dict(SHIPPED_RULE.state_dict())

    assert train_agent(callbacks=[LoadWeights()]).record.training["env_steps"] is None


@pytest.mark.parametrize(
    ("recipe", "settings", "expected_env_steps"),
    [
        ("grow", {}, []),
        ("grow", {"rule": functools.partial(GrowingRule, hidden=8)}, []),
        ("grow", {"rule": f"{__name__}:SHIPPED_RULE"}, [PRETRAINED_ENV_STEPS]),
        ("grow", {"rule": functools.partial(Wrapper, SHIPPED_RULE)}, [PRETRAINED_ENV_STEPS]),
        ("grow", {"rule": Wrapper, "rule_settings": {"inner": SHIPPED_RULE}}, [PRETRAINED_ENV_STEPS]),
        ("grow", {"rule": Wrapper, "rule_settings": [f"inner={__name__}:SHIPPED_RULE"]}, [PRETRAINED_ENV_STEPS]),
        ("grow", {"rule": Wrapper(SHIPPED_RULE)}, [None]),
        ("grow", {"rule": LoadsInConstructor}, [None]),
        ("grow", {"rule": Wrapper, "rule_settings": {"inner": torch.ones(3)}}, [None]),
        ("grow", {"perception": torch.nn.Conv2d(16, 48, 3)}, [None]),
        ("lander", {"policy_settings": {"features_extractor_kwargs": {"encoder": torch.nn.Linear(8, 8)}}}, [None]),
    ],
)
def test_find_parents_covers_each_source_of_weights(recipe, settings, expected_env_steps):
    parents = find_parents(RECIPES[recipe].settings.changed(settings))
    assert [parent["env_steps"] for parent in parents] == expected_env_steps


@pytest.mark.parametrize(("rule", "expected"), [("growing", 112), ("nca_policies.rules.growing:GrowingRule", None)])
def test_total_cost_of_a_file_without_parents_is_unknown_if_it_may_be_a_warm_start(rule, expected):
    assert get_total_cost({"recipe": {"rule": rule}, "env_steps": 112}, "env_steps") == expected


def test_entry_of_a_warm_start_has_the_total_cost_and_no_command():
    added = add(train_agent(rule=SHIPPED_RULE), name="warm")
    run = added.entry["runs"][0]
    assert (run["env_steps"], run["command"]) == (PRETRAINED_ENV_STEPS + RUN_ENV_STEPS, None)
    assert get_problems(added.path) == ""
    edit_run(added.path, env_steps=RUN_ENV_STEPS)
    assert "the env_steps of" in get_problems(added.path)


@pytest.mark.parametrize("command", ["nca train grow", "nca train grow --rule nca_policies.rules.growing:GrowingRule"])
def test_add_refuses_a_from_scratch_command_for_a_warm_start(command):
    with pytest.raises(ValueError, match="is a warm start"):
        add(train_agent(rule=SHIPPED_RULE), command=command)


def test_add_takes_a_declared_cost_only_above_the_known_part():
    agent = train_agent(rule=copy_without_history(SHIPPED_RULE))
    with pytest.raises(ValueError, match=f"at least {RUN_ENV_STEPS}"):
        add(agent, env_steps=1)
    run = add(agent, env_steps=500_000, command="nca train grow --rule mine:parent").entry["runs"][0]
    assert (run["env_steps"], run["seconds"]) == (500_000, None)


def test_verify_fails_weights_that_changed_too_little_to_change_the_score():
    added = add(train_agent(rule=SHIPPED_RULE), name="warm")
    weights_path = Path(added.path.with_name(added.entry["runs"][0]["agent"]))
    rule = load(weights_path)
    save(rule, weights_path)
    assert get_problems(added.path) == ""
    next(rule.parameters()).data += 1e-6
    save(rule, weights_path)
    assert "have SHA-256" in get_problems(added.path)
