import errno
import shutil
from types import SimpleNamespace

import pytest

from roost.sdk import blob_files
from roost.sdk.protocol import Failure, Value
from roost_raylet.objects.store import Store

MIB = 2**20


@pytest.fixture
def folder(tmp_path):
    for tier in ("memory", "disk"):
        (tmp_path / tier).mkdir()
    return tmp_path


def pretend(monkeypatch, total, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=free))


def test_a_quarter_of_a_small_dev_shm_is_left_to_others(folder, monkeypatch):
    pretend(monkeypatch, total=64 * MIB, free=64 * MIB)
    store = Store(folder, cap_bytes=1000 * MIB)
    assert (store.reserve("n/a", 49 * MIB), store.reserve("n/b", 48 * MIB)) == (False, True)


def test_the_last_of_the_disk_is_left_to_redis(folder, monkeypatch):
    pretend(monkeypatch, total=100 * MIB, free=6 * MIB)
    blob_files.create(folder, "n/a", MIB, in_memory=False).close()
    with pytest.raises(OSError, match="6,291,456 bytes are left") as refusal:
        blob_files.create(folder, "n/b", 2 * MIB, in_memory=False)
    assert refusal.value.errno == errno.ENOSPC
    assert [path.name for path in (folder / "disk").iterdir()] == ["a"]


def test_a_blob_that_memory_refuses_goes_to_disk_and_is_not_counted(folder):
    store = Store(folder, cap_bytes=MIB)
    assert store.reserve("n/a", MIB)
    (folder / "memory").rmdir()
    blob_files.create(folder, "n/a", MIB, in_memory=True).close()
    store.written("n/a")
    (folder / "memory").mkdir()
    assert len(blob_files.view(folder, "n/a")) == MIB
    assert store.reserve("n/b", MIB)


def test_a_value_that_fills_memory_halfway_is_written_whole_to_disk(folder):
    class FullOnce(list):
        def __iter__(self):
            yield self[0]
            if (folder / "memory" / "a").exists():
                raise OSError(errno.ENOSPC, "full")
            yield self[1]

    blob_files.write(folder, "n/a", FullOnce([b"first ", b"second"]), in_memory=True)
    assert list(folder.glob("*/*")) == [folder / "disk" / "a"]
    assert bytes(blob_files.view(folder, "n/a")) == b"first second"


def test_a_spilled_value_comes_back_whole_or_as_lost(folder):
    store, value = Store(folder, cap_bytes=0), Value(bytes(2000), ("n/a",), Failure.RAISED)
    spilled = store.keep_small(value)
    assert (len(spilled.data) < 100, store.read_small(spilled)) == (True, value)
    store.clear()
    assert store.read_small(spilled).failure is Failure.OBJECT_LOST
