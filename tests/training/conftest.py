import json
import shlex

import pytest
import torch

from nca_policies import load
from nca_training.cli import main


def have_equal_weights(first, second):
    return all(torch.equal(a, b) for a, b in zip(load(first).parameters(), load(second).parameters(), strict=True))


@pytest.fixture
def nca(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in an empty directory and returns its output, parsed for --json."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run_command(line):
        capsys.readouterr()
        main(shlex.split(line))
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in line else output

    return run_command


@pytest.fixture
def logged():
    """Return a function that reads the scalar and image tags of a run's TensorBoard log."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def read_tags(directory):
        tags = EventAccumulator(str(directory)).Reload().Tags()
        return {*tags["scalars"], *tags["images"]}

    return read_tags
