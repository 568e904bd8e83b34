import os
import time
from pathlib import Path

import pytest

from nca_envs.storage import remove_partials, write_atomically


@pytest.fixture
def lock_file(tmp_path, monkeypatch):
    """Return a function that locks a file for `seconds`, as Windows does while another program has it open."""
    path = tmp_path / "runs.csv"
    path.write_bytes(b"old")
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)

    def lock_file(seconds):
        def replace(source, destination):
            if sum(delays) < seconds:
                raise PermissionError(13, "Access is denied")
            os.replace(source, destination)  # noqa: PTH105

        monkeypatch.setattr(Path, "replace", replace)
        return path

    return lock_file


def test_write_atomically_retries_while_file_is_locked(lock_file):
    path = lock_file(seconds=3)
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


def test_write_atomically_keeps_both_contents_after_timeout(lock_file):
    path = lock_file(seconds=3600)
    with pytest.raises(PermissionError, match="open in another program") as raised:
        write_atomically(path, b"new")
    remove_partials(path.parent)
    (backup_path,) = set(path.parent.iterdir()) - {path}
    assert path.read_bytes() == b"old"
    assert backup_path.read_bytes() == b"new"
    assert backup_path.name in str(raised.value)
    assert raised.value.filename == str(path)
