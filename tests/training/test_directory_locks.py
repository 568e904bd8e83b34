"""Locks on run directories, on file systems with and without `flock`."""

import errno
import os
import subprocess
import sys

import pytest

from nca_training.runs import run_directory
from nca_training.runs.run_directory import DirectoryLockedError, create_run_directory, lock_directory

fcntl = pytest.importorskip("fcntl")

LEASE_SECONDS = 1.0
ACQUIRE_LEASE_AND_DIE = """
import os, socket, sys
socket.gethostname = lambda hostname=socket.gethostname(): sys.argv[3] or hostname
import filelock
lease = filelock.SoftFileLease(sys.argv[1], lease_duration=float(sys.argv[2]))
lease.acquire()
os._exit(0)
"""


@pytest.fixture
def break_flock(monkeypatch):
    monkeypatch.setattr(run_directory, "_LEASE_SECONDS", LEASE_SECONDS)

    def set_error(code):
        def raise_os_error(*_):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(fcntl, "flock", raise_os_error)

    return set_error


def test_lock_directory_held_lock_raises_value_error_subclass(tmp_path):
    with (
        lock_directory(tmp_path),
        pytest.raises(ValueError, match="another process is using") as raised,
        lock_directory(tmp_path),
    ):
        pass
    assert raised.type is DirectoryLockedError


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_create_run_directory_without_flock_is_repeatable(tmp_path, break_flock, code):
    break_flock(code)
    for _ in range(2):
        with create_run_directory(tmp_path / "run") as directory:
            assert (directory / run_directory._LEASE_FILE).exists()
        assert not (directory / run_directory._LEASE_FILE).exists()


def test_lock_directory_renewed_lease_excludes_second_holder(tmp_path, break_flock):
    break_flock(errno.ENOSYS)
    with lock_directory(tmp_path), pytest.raises(DirectoryLockedError), lock_directory(tmp_path):
        pass


@pytest.mark.parametrize("hostname", ["", "node-a"], ids=["same_host", "other_host"])
def test_lease_of_killed_process_is_taken_over(tmp_path, break_flock, hostname):
    lease_path = tmp_path / run_directory._LEASE_FILE
    subprocess.run([sys.executable, "-c", ACQUIRE_LEASE_AND_DIE, lease_path, str(LEASE_SECONDS), hostname], check=True)
    stale_record = lease_path.read_text()
    assert hostname in stale_record
    break_flock(errno.ENOSYS)
    with create_run_directory(tmp_path):
        assert lease_path.read_text() != stale_record


def test_lock_directory_unrelated_error_propagates(tmp_path, break_flock):
    break_flock(errno.EIO)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), lock_directory(tmp_path):
        pass
