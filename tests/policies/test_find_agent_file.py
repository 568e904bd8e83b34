"""A name that is both a path and a pretrained agent."""

from pathlib import Path

import pytest

from nca_envs.errors import MissingFileError
from nca_policies import GrowingRule, load, save
from nca_policies.serialization.agent_file import AGENT_FILE, find_agent_file, list_pretrained, read_record

NAME = "grow-bptt"


@pytest.fixture(autouse=True)
def _enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_find_agent_file_name_without_path_returns_pretrained():
    assert find_agent_file(NAME) == list_pretrained()[NAME]


@pytest.mark.parametrize("path", [Path(NAME), Path(NAME, AGENT_FILE)])
def test_load_prefers_existing_path(path):
    path.parent.mkdir(exist_ok=True)
    save(GrowingRule(5), path)
    assert load(NAME).channels == 5
    assert read_record(NAME).env_id is None
    assert read_record(list_pretrained()[NAME]).env_id == "NCA/Grow-v0"


def test_find_agent_file_directory_without_agent_raises():
    Path(NAME).mkdir()
    with pytest.raises(MissingFileError, match="both a pretrained agent and a path"):
        find_agent_file(NAME)


def test_load_missing_file_raises():
    with pytest.raises(MissingFileError, match="missing"):
        load("missing.safetensors")
