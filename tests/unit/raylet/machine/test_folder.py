"""Tests that a raylet's folder is private, and is made again if the system removes it."""

import fcntl
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

from roost.protocol.wire import raylet_folder
from roost.sdk.client.transport import SocketTransport
from roost_raylet.machine.folder import private_folder, restore

ADDRESS = f"test-{os.getpid()}:1"


@pytest.fixture(autouse=True)
def short_temporary_folder(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield


def reachable():
    transport = SocketTransport.find(ADDRESS)
    return transport is not None and transport.close() is None


@pytest.mark.parametrize("inside", [".", "long" * 40])
def test_the_socket_is_private_and_reachable_however_long_the_temporary_path(inside):
    tempfile.tempdir = str(Path(tempfile.tempdir, inside))
    Path(tempfile.tempdir).mkdir(exist_ok=True)
    with private_folder(ADDRESS) as (folder, _):
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert reachable()
    assert not folder.exists()


def test_a_folder_that_a_dead_raylet_left_is_replaced_but_a_live_ones_is_not():
    raylet_folder(ADDRESS).mkdir(mode=0o700)
    (raylet_folder(ADDRESS) / "socket").touch()
    with private_folder(ADDRESS) as (first, _):
        with private_folder(ADDRESS) as (second, listener):
            assert (listener, second != first) == (None, True)
        assert reachable()


def test_a_folder_that_others_can_enter_is_used_by_neither_side():
    with private_folder(ADDRESS) as (folder, _):
        folder.chmod(0o777)
        assert not reachable()
        with private_folder(ADDRESS) as (other, listener):
            assert (listener, other != folder) == (None, True)


def is_locked(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def test_what_a_cleaner_removes_is_made_and_locked_again():
    spill_dir = Path(tempfile.tempdir, "spill")
    with private_folder(ADDRESS, spill_dir) as (folder, _):
        assert is_locked(folder)
        (folder / "disk" / "blob").touch()
        shutil.rmtree(folder)
        restore(folder)
        assert (folder / "disk" / "blob").exists()
        shutil.rmtree(spill_dir)
        restore(folder)
        assert (folder / "disk").resolve().parent == spill_dir
        assert is_locked(folder) and is_locked(folder / "disk")
    assert not list(spill_dir.iterdir())


def test_a_folder_that_took_the_place_of_a_removed_one_is_not_used():
    with private_folder(ADDRESS) as (folder, _):
        shutil.rmtree(folder)
        folder.mkdir()
        folder.chmod(0o777)
        restore(folder)
        assert not list(folder.iterdir())
