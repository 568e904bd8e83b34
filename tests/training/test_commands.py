import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from nca_envs import ENV_IDS, Substrate
from nca_policies import load
from nca_policies.serialization.agent_file import list_pretrained
from nca_training.cli.output_directory import quote_path
from nca_training.recipes import RECIPES

# The metric, its minimum and the episode count for each pretrained agent.
PRETRAINED_THRESHOLDS = {
    "attack-ppo": ("mean_score", 0.5, 20),
    "brainca-cartpole-recurrent": ("mean_return", 475, 20),
    "brainca-lander": ("mean_return", 240, 20),
    "brainca-lander-recurrent": ("mean_return", 200, 20),
    "brainca-lander-senses": ("mean_return", 240, 20),
    "brainca-pattern": ("mean_accuracy", 0.98, 20),
    "grow-bptt": ("env_score", 0.95, 2),
    "grow-es": ("env_score", 0.8, 8),
    "grow-morphogen-ppo": ("env_score", 0.98, 2),
    "grow-ppo": ("env_score", 0.95, 2),
    "isotropic-bptt": ("env_score", 0.95, 2),
    "maze-bptt": ("mean_solved", 0.99, 100),
    "morph-bptt": ("env_score", 0.9, 2),
    "mlp-lander": ("mean_return", 240, 20),
    "pattern-ppo": ("mean_accuracy", 0.98, 20),
    "persist-bptt": ("env_score", 0.95, 1),
    "persist-ppo": ("env_score", 0.95, 1),
    "regenerate-bptt": ("held_out_score", 0.95, 32),
    "regenerate-env-reward": ("env_score", 0.8, 16),
    "regenerate-ppo": ("held_out_score", 0.8, 2),
    "regenerate3d-bptt": ("env_score", 0.9, 2),
    "regrow-bptt": ("held_out_score", 0.9, 2),
    "regrow-ppo": ("held_out_score", 0.9, 1),
    "steward-ppo": ("mean_score", 0.4, 8),
    "steward-v1-ppo": ("mean_score", 0.45, 6),
    "surgeon-ppo": ("mean_score", 0.92, 2),
    "texture-bptt": ("mean_score", 0.85, 20),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", list_pretrained())
def test_evaluate_pretrained_agent_meets_threshold(nca, name):
    metric, min_value, episodes = PRETRAINED_THRESHOLDS[name]
    families = "--families disc" if metric == "env_score" else ""
    result = nca(f"evaluate {name} --episodes {episodes} {families} --no-probes --failure-steps 0 --json")
    assert result[metric] >= min_value


def test_demo_writes_gifs_and_page_and_prints_paths(nca):
    output = nca("demo")
    (page,) = Path("runs").glob("demo-*/live.html")
    assert str(page) in output
    assert "<canvas" in page.read_text("utf-8")
    for name in ("regenerate.gif", "lander.gif"):
        (path,) = Path("runs").glob(f"demo-*/{name}")
        with Image.open(path) as animation:
            assert str(path) in output
            assert animation.n_frames > 30


def test_list_prints_all_names(nca):
    output = nca("list")
    assert all(
        name in output for name in [*ENV_IDS, *RECIPES, *PRETRAINED_THRESHOLDS, "planarian", "catastrophic", "budget-4"]
    )


@pytest.mark.parametrize(
    "command",
    [
        "",
        "demo",
        "list",
        "train",
        "train grow-ppo",
        "evaluate",
        "play",
        "lesion",
        "substrate",
        "sweep",
        "leaderboard",
        *(f"leaderboard {action}" for action in ("add", "build", "verify")),
    ],
)
def test_help_includes_example(nca, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        nca(f"{command} --help")
    output = " ".join(capsys.readouterr().out.split())
    assert f"Example: nca {command}".strip() in output
    assert "noqa" not in output
    assert "type: ignore" not in output


def test_cli_import_skips_numpy_and_torch():
    code = "import sys, nca_training.cli; print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("train grow --rule-settings hidden", "name=value"),
        ("train lander --env NCA/Grow-v0", "cell by cell"),
        ("train lander --region-size 128", "batch × cells"),
        ("train regrow --pool-size 16384", "pool_size ×"),
        ("train grow --grid-size 1024 --channels 256", "channels × cells"),
        ("train grow-ppo --grids 60000", "the number of"),
        ("train grow --target gecko --background red --updates 1", "border"),
        ("sweep", "name what to sweep"),
        ("sweep lander --grid seed=1,2", "--seeds"),
        ("leaderboard verify nowhere", "no leaderboard records"),
        ("leaderboard add random", "--env"),
        ("evaluate nobody", "none of the pretrained"),
        ("evaluate do-nothing", "--env"),
        ("evaluate no.such:thing", "cannot import"),
        ("evaluate brainca-lander --env CartPole-v1", "observation_space"),
        ("evaluate regenerate-bptt --env Nope-v0", "cannot make the env"),
        ("evaluate regenerate-bptt --families slash", "'slash'"),
        ("train regenerate --target missing.png", "missing.png"),
        ("train regenerate --damage slash", "'slash'"),
        ("train regenerate --rule os:sep", "subclass"),
        ("train regenerate --updates 0", "updates"),
        ("train pattern --device abacus", "abacus"),
        ("train lander --region-size 0", "--region-size"),
        ("train lander --hide 8", "cannot hide"),
        ("lesion regenerate-bptt", "BraiNCA or MLP"),
        ("substrate --preset x", "preset"),
        ("substrate --height 100000", "height × width"),
        ("substrate --resume missing", "cannot read"),
        ("substrate --resume x --budget 3", "keeps its settings"),
    ],
)
def test_cli_invalid_input_prints_one_line_and_writes_nothing(nca, line, pattern):
    with pytest.raises(SystemExit, match=pattern) as raised:
        nca(line)
    assert "\n" not in str(raised.value)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "pattern"), [("", "train"), ("train lander --sed 3", "--seed"), ("demo --seed x", "--seed")]
)
def test_cli_parse_error_names_option(nca, capsys, line, pattern):
    with pytest.raises(SystemExit, match="2"):
        nca(line)
    assert pattern in capsys.readouterr().err


def test_train_command_passes_rule_settings(nca):
    nca("train grow --target-size 6 --updates 1 --rule-settings hidden=7 perception=patch --out run")
    assert load("run").hidden.weight.shape == (7, 9 * 16)


@pytest.mark.parametrize("code", ["def wound(target, rng):\n    return int('x')", "int('x')"])
def test_cli_error_in_user_code_keeps_traceback(nca, code, monkeypatch):
    monkeypatch.delitem(sys.modules, "faulty", raising=False)
    Path("faulty.py").write_text(code)
    with pytest.raises(ValueError, match="invalid literal") as raised:
        nca("train regenerate --damage faulty:wound")
    assert raised.traceback[-1].path.name == "faulty.py"


def test_help_prints_in_windows_code_page():
    code = "from nca_training.cli import main; main(['train', 'grow-ppo', '--help'])"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert process.returncode == 0
    assert b"--noise" in process.stdout


def test_quote_path_follows_platform_shell(monkeypatch):
    directory = Path("my runs & more")
    assert quote_path(directory) == "'my runs & more'"
    monkeypatch.setattr("nca_training.cli.output_directory.os", SimpleNamespace(name="nt"))
    assert quote_path(directory) == '"my runs & more"'
    assert quote_path(Path("runs")) == "runs"


@pytest.mark.parametrize("command", ["demo", "train grow", "evaluate brainca-lander", "substrate", "lesion mlp-lander"])
def test_cli_nonempty_out_is_not_overwritten(nca, command):
    Path("old").mkdir()
    Path("old/agent.safetensors").write_text("precious")
    with pytest.raises(SystemExit, match="already holds"):
        nca(f"{command} --out old")
    assert [path.read_text() for path in Path("old").iterdir()] == ["precious"]


def read_rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_substrate_command_writes_files_and_resumes(nca, logged):
    command = "substrate --preset no-budget --height 30 --width 40 --founders 0.1"
    nca(f"{command} --generations 40 --out whole")
    nca(f"{command} --generations 25 --out first")
    nca("substrate --resume first --generations 15 --compare whole --out second")
    assert read_rows("first/generations.csv") + read_rows("second/generations.csv")[1:] == read_rows(
        "whole/generations.csv"
    )
    assert Path("second/genealogy.nwk").read_text() == Path("whole/genealogy.nwk").read_text()
    result, expected = json.loads(Path("second/result.json").read_text()), Substrate(30, 40, founders=0.1, seed=0)
    expected.step(40)
    assert result["final"]["alive"] == expected.alive.sum() > 0
    assert result["comparison"]["shared_genomes"] == result["comparison"]["same_label"] == 1
    assert Path("second/report.html").read_text(encoding="utf-8").count('src="data:') == 10
    assert {"substrate/gep", "views"} <= logged("whole")


def test_substrate_command_reports_extinct_world(nca):
    nca("substrate --height 10 --budget 1 --out dead")
    assert [row["alive"] for row in read_rows("dead/generations.csv")] == ["2", "0"]
    assert Path("dead/report.html").exists()


def test_substrate_trade_off_study_correlates_mutation_and_diversity(nca):
    nca("substrate --study trade-off --preset no-budget --founders 0.1 --generations 100 --seeds 2 --out study")
    study_rows = read_rows("study/runs.csv")
    assert len({(row["mutate_prob"], row["seed"]) for row in study_rows}) == 16
    assert Path("study/trade-off.png").exists()
    assert np.corrcoef([[float(row[key]) for row in study_rows] for key in ("mutate_prob", "unit_sd")])[0, 1] > 0.8
