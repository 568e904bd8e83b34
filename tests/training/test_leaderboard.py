import contextlib
import hashlib
import json
import re
import shutil
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import safetensors
import torch

from nca_envs.errors import DirectoryLockedError
from nca_envs.grid.physics import Physics
from nca_envs.storage import read_document, write_document
from nca_policies import GrowingRule, PatternRule, load, save
from nca_policies.env_config import EnvConfig
from nca_policies.record import Record
from nca_policies.serialization import agent_file
from nca_training import shipped, train
from nca_training.leaderboard import add, build, building, env_differences, paths, protocol, read_entry, verify
from nca_training.leaderboard.paths import require_records
from nca_training.leaderboard.protocol import BOARDS
from nca_training.leaderboard.ranking import compute_interval, compute_iqm
from nca_training.leaderboard.weights import hash_stored_weights

SHIPPED = Path(__file__).parents[2] / "leaderboards"
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "leaderboards-v1"
WRITER = "tests.training.own_parts:writer"
GROW = "NCA/Grow-v0"
BOARD = Path("leaderboards/grow-v0")
ENV_REWARD = "Learned from the env's reward"


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working directory, and a protocol of two episodes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(protocol, "EPISODES_PER_FAMILY", 2)
    monkeypatch.setattr(protocol, "EPISODES", 2)
    return tmp_path


def save_untrained_rule(path, env=GROW, **settings):
    """Save an untrained rule with random weights."""
    save(GrowingRule(**settings), path, env=env)
    return path


def train_one_update(recipe="grow", **settings):
    return train(recipe, updates=1, rollout=(2, 3), progress=False, **settings)


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


def parse_sections(page):
    """Return the entry names in each table of `page`, in order."""
    parts = Path(page).read_text("utf-8").split("\n## ")[1:]
    return {part.split("\n")[0]: re.findall(r"^\| \d* \| \[?([\w-]+)", part, re.M)[1:] for part in parts}


def get_problems(*args, **kwargs):
    return " ".join(problem for verdict in verify(*args, **kwargs).verdicts for problem in verdict.problems)


def edit_record(path, change):
    entry = json.loads(Path(path).read_text())
    change(entry)
    Path(path).write_text(json.dumps(entry))


def test_shipped_tables_match_records_and_include_baselines(nca):
    nca(f"leaderboard build {SHIPPED} --check")
    names = {(entry["env"], entry["name"]) for entry in map(read_entry, require_records(SHIPPED))}
    assert {(board, name) for board in BOARDS for name in ("do-nothing", "random")} <= names


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.update(score=run["score"] + 0.005),
        lambda run: run.update(episodes=[value - 0.01 for value in run["episodes"]]),
        lambda run: run.update(recovery=1),
        lambda run: run.update(agent="random"),
    ],
)
def test_verify_rejects_altered_shipped_entry(nca, change):
    shutil.copy(SHIPPED / "grow-v0" / "do-nothing.json", "entry.json")
    assert nca("leaderboard verify entry.json").startswith("ok")
    edit_record("entry.json", lambda entry: change(entry["runs"][0]))
    with pytest.raises(SystemExit, match="1 of 1 records failed"):
        nca("leaderboard verify entry.json")


@pytest.mark.slow
def test_add_stores_weights_and_provenance_and_escapes_text(nca):
    for seed in (0, 1):
        nca(f"train grow --updates 2 --rollout 4 6 --seed {seed} --out run{seed}")
    add = "leaderboard add run0 run1 --name 'a|b <i>' --notes '[x](javascript:y)\n*z*'"
    nca(add)
    with pytest.raises(SystemExit, match="already holds an entry"):
        nca(add)
    expected = nca("evaluate run1 --no-probes --families disc --json")["env_score"]
    shutil.rmtree("run0"), shutil.rmtree("run1")
    assert nca("leaderboard verify").startswith("ok")
    run = read_entry(path := Path("leaderboards/grow-v0/a-b-i.json"))["runs"][1]
    assert run["command"] == "nca train grow --seed 1 --updates 2 --rollout 4 6"
    assert run["env_steps"] == 40
    assert run["score"] == pytest.approx(expected, abs=1e-5)
    assert run["hardware"]
    assert "torch" in run["versions"]
    table = Path("leaderboards/grow-v0/README.md").read_text()
    assert r"[a\|b &lt;i&gt;]" in table
    assert r"\[x\](javascript\:y) \*z\*" in table
    edit_record(path, lambda entry: entry.update(notes="changed"))
    with pytest.raises(SystemExit, match="does not match the records"):
        nca("leaderboard verify")


def test_nonlocal_agent_is_unranked_and_imported_only_when_named(nca):
    assert "not ranked" in nca(f"leaderboard add {WRITER} --env NCA/Grow-v0 --name writer")
    tables = parse_sections(BOARD / "README.md")
    assert tables["Not ranked"] == ["writer"]
    assert "writer" not in tables["Ranked"]
    assert "not ranked" in nca(f"leaderboard verify --code {WRITER}")
    with pytest.raises(SystemExit, match="failed"):
        nca("leaderboard verify")
    edit_record("leaderboards/grow-v0/writer.json", lambda entry: entry["locality"].update(fault=None))
    with pytest.raises(SystemExit, match="failed"):
        nca(f"leaderboard verify --code {WRITER}")


def test_add_never_overwrites_user_readme(nca):
    save(GrowingRule(), "idle.safetensors", env="NCA/Grow-v0")
    Path("README.md").write_text("mine")
    with pytest.raises(SystemExit, match="move it first"):
        nca("leaderboard add idle.safetensors --folder .")
    assert Path("README.md").read_text() == "mine"
    assert sorted(path.name for path in Path().iterdir()) == ["README.md", "idle.safetensors"]


def test_add_records_long_range_pairs_per_run(nca, monkeypatch):
    monkeypatch.setattr("nca_training.leaderboard.protocol.EPISODES", 2)
    for seed in (0, 1):
        torch.manual_seed(seed)
        save(PatternRule(long_range=True), f"{seed}.safetensors", env="NCA/Pattern-v0")
    assert "not ranked" not in nca("leaderboard add 0.safetensors 1.safetensors --name wired")
    first, second = read_entry(path := Path("leaderboards/pattern-v0/wired.json"))["runs"]
    assert first["long_range"] != second["long_range"]
    assert nca("leaderboard verify").startswith("ok")
    edit_record(path, lambda entry: entry["runs"][1].update(long_range=first["long_range"]))
    with pytest.raises(SystemExit, match="failed"):
        nca(f"leaderboard verify {path}")


def test_iqm_and_interval_match_reference_values():
    assert compute_iqm([100, 1, 2, 4, 9, 0, -50, 10]) == 4
    episodes = np.random.default_rng(0).normal(5, 2, 400)
    half = 1.96 * episodes.std() / 20
    assert compute_interval([episodes]) == pytest.approx((episodes.mean() - half, episodes.mean() + half), abs=0.02)
    assert compute_interval([[0, 0], [1, 1]]) == (0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry.update(version=3), "upgrade"),
        (lambda entry: entry.update(protocol=2), "protocol"),
        (lambda entry: entry.update(learned_from="luck"), r"'luck' - at `\$.learned_from`"),
        (lambda entry: entry.pop("learned_from"), "missing required field `learned_from`"),
        (lambda entry: entry.update(trained_on=[1]), r"Expected `str`, got `int` - at `\$.trained_on\[0\]`"),
        (lambda entry: entry.update(runs=[]), r"length >= 1 - at `\$.runs`"),
        (lambda entry: entry.pop("name"), "missing required field `name`"),
        (lambda entry: entry["runs"][0].update(score="0,5"), r"Expected `float`, got `str` - at `\$.runs\[0\].score`"),
        (lambda entry: entry["runs"][0].update(score=float("nan")), r"at `\$.runs\[0\].score`"),
        (lambda entry: entry["runs"][0].update(episodes=[float("inf")]), r"at `\$.runs\[0\].episodes\[0\]`"),
        (lambda entry: entry["runs"][0].update(seed=True), "got `bool`"),
    ],
)
def test_read_entry_rejects_invalid_record(tmp_path, change, message):
    path = Path(shutil.copy(SHIPPED / "grow-v0" / "do-nothing.json", tmp_path))
    edit_record(path, change)
    with pytest.raises(ValueError, match=message):
        read_entry(path)


def test_add_rejects_agent_trained_on_another_target(working_directory):
    with pytest.raises(ValueError, match=r"another env than the NCA/Grow-v0 board's: its target is another image"):
        add(train_one_update(target="starfish"))
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        (GROW, {"grid_size": 40}, "its grid_size is 40, not 32"),
        (GROW, {"target_size": 20}, "its target_size is 20, not 24"),
        (GROW, {"channels": 12}, "its channels is 12, not 16"),
        (GROW, {"fire_rate": 1}, "its fire_rate is 1, not 0.5"),
        (GROW, {"start": "target"}, "its start is 'target', not 'seed'"),
        (GROW, {"seed_cell": (15, 15)}, "its seed_cell is"),
        (GROW, {"physics": Physics}, "its physics is 'always-alive', not 'growing'"),
        (GROW, {"physics": type("CustomPhysics", (Physics,), {})}, "a custom physics"),
        ("NCA/Pattern-v0", {"target": np.eye(16, dtype=int)}, "another image"),
        ("NCA/Substrate-v0", {"budget": 3}, "its budget is 3"),
        ("NCA/SubstrateAttack-v0", {"size": 32}, "its size is 32, not 64"),
        ("LunarLander-v3", {"enable_wind": True}, "its enable_wind is True, not False"),
        (GROW, {"damage": "edge", "wound_step": 3, "max_episode_steps": 9, "morphogen": True}, None),
        (GROW, {"fire_rate": 0.5, "target": "gecko", "seed_cell": (16, 16)}, None),
        ("NCA/Substrate-v0", {"founders": 0.02, "horizon": 9, "max_episode_steps": 9}, None),
        ("LunarLander-v3", {"gravity": -10, "max_episode_steps": 9}, None),
    ],
)
def test_find_differences_for_env_kwargs(env_id, kwargs, message):
    record = Record(**Record.of(gym.make(env_id, **kwargs)).as_document())
    differences = env_differences.find_differences(record.env_config, env_id)
    assert message in "; ".join(differences) if message else differences == []


def test_find_differences_for_ids_and_wrappers():
    regenerate = load("regenerate-bptt").record.env_config
    assert env_differences.find_differences(regenerate, GROW) == []
    assert "its grid_size is 32, not 72" in env_differences.find_differences(regenerate, "NCA/Regrow-v0")
    assert env_differences.find_differences(regenerate, "NCA/Pattern-v0") == ["its env is NCA/Regenerate-v0"]
    assert env_differences.find_differences(EnvConfig(GROW, wrapper_names=("TransformReward",)), GROW) == []
    assert (
        "wrapped in ClipAction"
        in env_differences.find_differences(EnvConfig(GROW, wrapper_names=("ClipAction",)), GROW)[0]
    )
    assert (
        "hidden"
        in env_differences.find_differences(EnvConfig("LunarLander-v3", hidden_entries=(2,)), "LunarLander-v3")[0]
    )


def test_verify_rejects_weights_from_another_env(working_directory):
    path = add(save_untrained_rule("a.safetensors")).path
    save_untrained_rule(BOARD / "a.0.safetensors", gym.make(GROW, target="starfish"))
    assert "another image" in get_problems(path)


@pytest.mark.slow
def test_add_accepts_runs_and_prints_nothing(working_directory, capsys):
    runs = [train_one_update("regenerate", seed=seed, damage=["edge"]) for seed in (3, 4)]
    added = add(runs)
    assert added.path == Path("leaderboards/regenerate-v0/regenerate.json")
    assert added.fault is None
    assert (added.entry["learned_from"], added.entry["trained_on"]) == ("gradients", ["edge"])
    assert [run["seed"] for run in added.entry["runs"]] == [3, 4]
    assert json.loads(added.path.read_text())["version"] == 2
    assert verify()
    assert build(check=True)
    assert capsys.readouterr() == ("", "")


def test_add_rejects_mixed_methods(working_directory):
    agents_by_message = {
        "the recipe of": ["grow-bptt", "grow-ppo"],
        "the learning_rate of": [train_one_update(seed=0), train_one_update(seed=1, learning_rate=1e-4)],
        "the number of weights of": [
            save_untrained_rule("wide.safetensors"),
            save_untrained_rule("narrow.safetensors", hidden=8),
        ],
        "the class of": ["do-nothing", "random"],
    }
    for message, agents in agents_by_message.items():
        with pytest.raises(ValueError, match=message):
            add(agents, env=GROW)
    assert not Path("leaderboards").exists()


def test_add_rejects_duplicate_run(working_directory):
    rule = load("grow-bptt")
    rule.record.training["recipe"]["seed"] = 7
    save(rule, "relabelled.safetensors")
    rule = load("grow-bptt")
    next(rule.parameters()).data += 1e-3
    save(rule, "nudged.safetensors")
    for second in ("grow-bptt", "relabelled.safetensors", "nudged.safetensors"):
        with pytest.raises(ValueError, match="given twice"):
            add(["grow-bptt", second])


def test_verify_rejects_duplicate_runs(working_directory):
    path = add(save_untrained_rule("a.safetensors")).path
    for index in range(1, 5):
        shutil.copy(BOARD / "a.0.safetensors", BOARD / f"a.{index}.safetensors")
    run = read_entry(path)["runs"][0]
    edit_record(
        path, lambda entry: entry.update(runs=[run | {"agent": f"a.{i}.safetensors", "seed": i} for i in range(5)])
    )
    assert "given twice" in get_problems(path)


def set_all_scores(entry, score):
    run = entry["runs"][0]
    run.update(score=score, episodes=[score] * len(run["episodes"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda entry: entry.update(trained_on=[]), "trained_on of regenerate-bptt is ['disc', 'edge']"),
        (lambda entry: entry.update(trained_on=None), "trained_on of"),
        (lambda entry: entry.update(trained_on=["disc", "vertical"]), "trained_on of"),
        (lambda entry: entry.update(trained_on=[], version=1), "trained_on of"),
        (lambda entry: entry.update(learned_from="env-reward"), "learned_from of regenerate-bptt is 'gradients'"),
        (lambda entry: entry.update(learned_from=None), "learned_from of"),
        (lambda entry: entry["runs"][0].update(env_steps=10), "env_steps of"),
        (lambda entry: entry["runs"][0].update(seed=5), "seed of"),
        (lambda entry: entry["runs"][0].update(score=entry["runs"][0]["score"] + 0.001), "mean of its episodes"),
        (lambda entry: set_all_scores(entry, 1.002), "a perfect score is 1"),
    ],
)
def test_verify_rejects_contradictory_record(working_directory, change, message):
    shutil.copy(SHIPPED / "regenerate-v0" / "regenerate-bptt.json", "entry.json")
    edit_record("entry.json", lambda entry: entry.update(runs=entry["runs"][:1]))
    edit_record("entry.json", change)
    assert message in get_problems("entry.json")


@pytest.mark.parametrize("claim", [{"learned_from": "env-reward"}, {"trained_on": ["edge"]}, {"env_steps": 1}])
def test_add_rejects_claim_contradicted_by_file(working_directory, claim):
    with pytest.raises(ValueError, match=f"the {next(iter(claim))} of grow-bptt is"):
        add("grow-bptt", **claim)


@pytest.mark.parametrize("argument", [{"notes": None}, {"command": ["python", "train.py"]}, {"seconds": -1}])
def test_add_rejects_unreadable_record(working_directory, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        add("random", env=GROW, **argument)
    assert not list(working_directory.iterdir())


def test_verify_board_directory_rejects_edited_table(working_directory, monkeypatch):
    add(save_untrained_rule("a.safetensors"))
    assert verify(BOARD)
    page = BOARD / "README.md"
    page.write_text(page.read_text("utf-8").replace("**0.000**", "**0.999**"), "utf-8")
    assert "does not match the records" in verify(BOARD).table_problems[0]
    monkeypatch.chdir(BOARD)
    assert not verify(".")


def test_env_reward_entries_have_separate_table(working_directory, nca):
    nca(f"leaderboard add {save_untrained_rule('declared.safetensors')} --learned-from env-reward")
    nca(f"leaderboard add {save_untrained_rule('silent.safetensors')}")
    tables = parse_sections(BOARD / "README.md")
    assert tables[ENV_REWARD] == ["grow-env-reward", "grow-es", "declared"]
    assert "silent" in tables["Ranked"]
    assert "declared" not in tables["Ranked"]
    page = (BOARD / "README.md").read_text("utf-8")
    for name, source in {"silent": "unknown", "grow-bptt": "gradients", "grow-ppo": "a shaped reward"}.items():
        assert re.search(rf"\| \[?{name}\b.*\| {source} \|", page)
    assert "| grow-bptt | 1.000 | grow-env-reward |" in Path("leaderboards/README.md").read_text("utf-8")
    assert list(parse_sections(SHIPPED / "lunarlander-v3" / "README.md")) == [ENV_REWARD, "Baselines"]


def test_add_failure_leaves_directory_unchanged(working_directory, monkeypatch):
    write = paths.write_atomically

    def write_failing_at_index(path, content):
        if path == Path("leaderboards/README.md"):
            raise OSError("no space left")
        write(path, content)

    seeds = [save_untrained_rule(f"{seed}.safetensors") for seed in range(3)]
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(paths, "write_atomically", write_failing_at_index)
        add(seeds[0])
    assert not Path("leaderboards").exists()

    add(seeds[:2], name="mine")
    Path("leaderboards/README.md").unlink()
    before = read_files("leaderboards")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(paths, "write_atomically", write_failing_at_index)
        add(seeds[2], name="mine", replace=True)
    assert read_files("leaderboards") == before

    add(seeds[2], name="mine", replace=True)
    assert sorted(path.name for path in BOARD.iterdir()) == ["README.md", "mine.0.safetensors", "mine.json"]
    assert verify()


@pytest.mark.parametrize("names", [("first", "second"), ("same", "same")])
def test_add_concurrent_calls_are_serialized(working_directory, monkeypatch, names):
    scored_barrier = threading.Barrier(2, timeout=60)
    write_barrier = threading.Barrier(2)
    apply_changes = paths.apply_changes

    def apply_changes_after_barrier(contents):
        """Wait so that the other `add` would read the directory concurrently, unless the lock prevents it."""
        with contextlib.suppress(threading.BrokenBarrierError):
            write_barrier.wait(0.5)
        apply_changes(contents)

    monkeypatch.setattr(paths, "apply_changes", apply_changes_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(add, agent, env=GROW, name=name, on_score=lambda *_: scored_barrier.wait())
            for agent, name in zip(("do-nothing", "random"), names, strict=True)
        ]
    errors = [str(future.exception()) for future in futures if future.exception()]
    assert len(errors) == 2 - len(set(names))
    assert all("already holds" in error for error in errors)
    assert verify()
    assert {path.suffix for path in read_files("leaderboards")} == {"", ".json", ".md"}
    assert not list(Path("leaderboards").rglob(".*"))


def test_build_raises_directory_locked_error_while_lock_is_held(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "_LOCK_TIMEOUT_SECONDS", 0)
    with paths.lock_leaderboards(tmp_path), pytest.raises(DirectoryLockedError, match="another process has locked"):
        build(tmp_path)


def test_add_strips_local_directories_from_record_and_weights(working_directory):
    source = agent_file.find_agent_file("grow-bptt")
    with safetensors.safe_open(source, "numpy") as file:
        version = int(file.metadata()["version"])
    document = read_document(source, agent_file.FORMAT, version)
    document["record"]["training"]["recipe"]["target"] = str(working_directory / "pictures" / "gecko.png")
    write_document(working_directory / "old.safetensors", agent_file.FORMAT, version, document)
    added = add(working_directory / "old.safetensors", folder=working_directory / "boards")
    assert added.entry["runs"][0]["command"] == "nca train grow --target gecko.png --rollout 16 40 --no-stages"
    assert not any(content and working_directory.name.encode() in content for content in read_files("boards").values())


def test_add_to_new_directory_ranks_with_reference_entries(working_directory):
    before = read_files(SHIPPED)
    add(save_untrained_rule("a.safetensors"), name="grow-ppo")
    assert parse_sections(BOARD / "README.md")["Ranked"].count("grow-ppo") == 2
    assert "| 1 | grow-bptt (reference) |" in (BOARD / "README.md").read_text("utf-8")
    assert [verdict.path for verdict in verify().verdicts] == [BOARD / "grow-ppo.json"]
    assert read_files(SHIPPED) == before


def test_missing_directory_reads_reference_boards_and_never_writes(nca):
    assert SHIPPED / "README.md" in build(check=True)
    assert nca("leaderboard verify leaderboards/grow-v0/do-nothing.json").startswith(f"ok {SHIPPED}")
    with pytest.raises(SystemExit, match="must be an existing leaderboards directory"):
        nca("leaderboard build")
    with pytest.raises(ValueError, match="must be outside the installed package"):
        add("random", env=GROW, folder=Path(shipped.__file__).with_name("leaderboards"))
    assert not list(Path().iterdir())


def test_version_1_board_opens_and_takes_new_entries(working_directory):
    shutil.copytree(VERSION_1, "leaderboards")
    records = {path: path.read_bytes() for path in require_records(BOARD)}
    assert [read_entry(path)["learned_from"] for path in records] == ["nothing", "gradients"]
    add("random", env=GROW)
    assert "| gradients |" in (BOARD / "README.md").read_text("utf-8")
    assert build(check=True)
    assert records == {path: path.read_bytes() for path in records}


def test_version_1_board_is_verified_by_current_rules(tmp_path):
    """The fixture's `mine` was trained on another target, and its tables have the layout of release 0.1."""
    directory = shutil.copytree(VERSION_1, tmp_path / "leaderboards")
    with pytest.raises(ValueError, match="does not match the records"):
        building.check_board_page(directory / "grow-v0")
    build(directory)
    verification = verify(directory)
    assert verification.table_problems == []
    assert [verdict.path.name for verdict in verification.failed] == ["mine.json"]
    assert "another image" in verification.failed[0].problems[0]


def test_version_1_entry_makes_no_claim_of_learned_from(tmp_path):
    path = shutil.copy(SHIPPED / "grow-v0" / "grow-bptt.json", tmp_path)
    edit_record(path, lambda entry: entry.update(version=1, runs=[entry["runs"][0] | {"command": "python train.py"}]))
    assert read_entry(path)["learned_from"] is None
    assert get_problems(path) == ""


def test_version_1_learned_from_is_inferred_from_commands(tmp_path):
    first_release = "regenerate-bptt regrow-bptt grow-bptt persist-bptt brainca-pattern regenerate-ppo regrow-ppo"
    first_release += " grow-morphogen-ppo persist-ppo pattern-ppo brainca-lander brainca-lander-recurrent mlp-lander"
    first_release += " grow-ppo steward-ppo attack-ppo do-nothing random"
    paths = {path.stem: path for path in require_records(SHIPPED)}
    # The Zoo's command names no recipe, and no release that wrote version 1 had `regenerate-env-reward`.
    for name in (*first_release.split(), "rl-zoo-mlp", "regenerate-env-reward"):
        copy = shutil.copy(paths[name], tmp_path)
        edit_record(copy, lambda entry: (entry.update(version=1), entry.pop("learned_from")))
        expected = read_entry(paths[name])["learned_from"] if name in first_release.split() else None
        assert read_entry(copy)["learned_from"] == expected


@pytest.mark.slow
def test_leaderboard_import_does_not_load_cli():
    code = "import sys; from nca_training.leaderboard import add, build, verify; sys.exit('tyro' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_failure_rate_is_shown_and_verified(working_directory, monkeypatch):
    monkeypatch.setattr(protocol, "FAILURE_STEPS", 60)
    added = add(save_untrained_rule("idle.safetensors", "NCA/Regenerate-v0"))
    assert added.entry["runs"][0]["failures"] > 0.9
    assert re.search(r"\[idle\].*\| (9\d|100)\.\d% \|", (added.path.parent / "README.md").read_text("utf-8"))
    edit_record(added.path, lambda entry: entry["runs"][0].update(failures=0.5))
    assert "has failures" in get_problems(added.path)


@pytest.mark.slow
def test_version_1_entry_of_retrained_agent_verifies():
    assert get_problems(VERSION_1.with_name("leaderboard-entry-v1-regenerate.json")) == ""


def test_shipped_records_hold_the_hashes_of_their_weights():
    for path in require_records(SHIPPED):
        for run in read_entry(path)["runs"]:
            weights_path = agent_file.list_pretrained().get(run["agent"], path.with_name(run["agent"]))
            expected = hash_stored_weights(weights_path) if weights_path.exists() else None
            assert run["weights_sha256"] == expected, path


def test_weights_hash_matches_an_independent_computation(working_directory):
    np.savez("weights.npz", b=np.array([1, 2], np.int32), a=np.zeros((1, 1), np.float32))
    content = b"a float32 [1, 1]\n" + bytes(4) + b"b int32 [2]\n" + struct.pack("<2i", 1, 2)
    assert hash_stored_weights(Path("weights.npz")) == hashlib.sha256(content).hexdigest()


def test_directory_named_like_a_shipped_agent_is_entered_with_its_own_weights(working_directory):
    shipped_entry = add("grow-bptt", name="shipped")
    save_untrained_rule("grow-bptt/agent.safetensors")
    assert add("grow-bptt", name="mine").entry["runs"][0]["agent"] == "mine.0.safetensors"
    assert get_problems(shipped_entry.path) == ""
