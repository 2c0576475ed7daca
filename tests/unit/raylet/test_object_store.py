"""Tests the raylet's object store: its cap on shared memory, and spilling to disk."""

import asyncio
import errno
import fcntl
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from roost.protocol import Failure, Value, blob_files
from roost_raylet.objects import spare_files
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.spill import load
from roost_raylet.objects.store import ObjectStore

MIB = 2**20


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # Both tiers are on this machine's disk, which may be too full to pass for shared memory.
    pretend(monkeypatch, total=10_000 * MIB, free=10_000 * MIB)
    for tier in ("memory", "disk"):
        (tmp_path / tier).mkdir()
    return tmp_path


def pretend(monkeypatch, total, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=total, free=free))


def test_a_quarter_of_a_small_dev_shm_is_left_to_others(folder, monkeypatch):
    pretend(monkeypatch, total=64 * MIB, free=64 * MIB)
    store = ObjectStore(folder, cap_bytes=1000 * MIB)
    assert (store.allocate("n/a", 49 * MIB), store.allocate("n/b", 48 * MIB)) == (False, True)


def test_the_last_of_the_disk_is_left_to_redis(folder, monkeypatch):
    pretend(monkeypatch, total=100 * MIB, free=6 * MIB)
    blob_files.create(folder, "n/a", MIB, in_memory=False).close()
    with pytest.raises(OSError, match="6,291,456 bytes are left") as refusal:
        blob_files.create(folder, "n/b", 2 * MIB, in_memory=False)
    assert refusal.value.errno == errno.ENOSPC
    assert [path.name for path in (folder / "disk").iterdir()] == ["a"]


def test_a_blob_that_memory_refuses_goes_to_disk_and_is_not_counted(folder):
    store = ObjectStore(folder, cap_bytes=MIB)
    assert store.allocate("n/a", MIB)
    (folder / "memory").rmdir()
    blob_files.create(folder, "n/a", MIB, in_memory=True).close()
    store.written("n/a")
    (folder / "memory").mkdir()
    assert len(blob_files.view(folder, "n/a")) == MIB
    assert store.allocate("n/b", MIB)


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


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def files(folder):
    return list((folder / "disk").iterdir())


async def test_a_spilled_value_comes_back_whole_or_as_lost(folder):
    store, value = ObjectStore(folder, cap_bytes=0), Value(bytes(50_000), ("n/a",), Failure.RAISED)
    spilled = store.keep_small(value)
    assert (spilled.data, spilled.refs, spilled.read()) == (b"", value.refs, value)
    await until(lambda: not spilled.peek())
    assert await load([spilled]) == [value]
    store.clear()
    assert spilled.read().failure is Failure.OBJECT_LOST


async def test_short_values_share_files_that_go_with_the_last_of_them(folder):
    store, values = ObjectStore(folder, cap_bytes=0), [Value(bytes([n]) * 1024) for n in range(64)]
    spilled = [store.keep_small(value) for value in values]
    await until(lambda: not spilled[-1].peek())
    assert (len(files(folder)), await load(spilled)) == (2, values)
    del spilled[:-1]
    await until(lambda: len(files(folder)) == 1)
    assert await load(spilled) == values[-1:]


async def test_a_slow_disk_holds_senders_back_and_not_the_loop(folder, monkeypatch):
    go, write = threading.Event(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda *given: go.wait(30) and write(*given))
    store, spilled = ObjectStore(folder, cap_bytes=0), []
    while not store.is_behind:
        spilled.append(store.keep_small(Value(bytes(100_000))))
    assert len(spilled) < 100 and not files(folder)
    go.set()
    await until(lambda: not spilled[-1].peek() and not store.is_behind)


async def test_a_failed_write_loses_nothing_and_refuses_more_until_it_works(folder, monkeypatch):
    def is_refused():
        try:
            store.keep_small(Value(bytes(600)))
        except OSError as error:
            return error.errno == errno.ENOSPC
        return False

    store, value = ObjectStore(folder, cap_bytes=0), Value(bytes(50_000))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", mock.Mock(side_effect=OSError(errno.ENOSPC, "full")))
        spilled = store.keep_small(value)
        await until(is_refused)
    assert spilled.peek() == value
    await until(lambda: not is_refused())
    assert (spilled.peek(), spilled.read()) == (None, value)


async def test_a_write_that_is_cancelled_before_its_file_exists_leaves_none(folder, monkeypatch):
    loop, create = asyncio.get_running_loop(), blob_files.create
    begun, may_create, created = asyncio.Event(), threading.Event(), asyncio.Event()

    def create_late(*arguments):
        loop.call_soon_threadsafe(begun.set)
        may_create.wait()
        file = create(*arguments)
        loop.call_soon_threadsafe(created.set)
        return file

    monkeypatch.setattr(blob_files, "create", create_late)
    others = [mock.Mock() for _ in range(4)]
    writing = asyncio.create_task(Blobs(ObjectStore(folder, 0), *others).put("me/blob", b"data"))
    await begun.wait()
    writing.cancel()
    await asyncio.wait([writing], timeout=0.05)
    may_create.set()
    await created.wait()
    await asyncio.wait([writing])
    assert writing.cancelled()
    assert not list((folder / blob_files.DISK).iterdir())


def put(store, blob, content):
    """Store a blob as a process does, and return its file's inode."""
    in_memory = store.allocate(blob, len(content), is_new=True)
    blob_files.write(store.folder, blob, [content], in_memory)
    store.written(blob)
    return blob_files.path_of(store.folder, blob_files.MEMORY, blob).stat().st_ino


@pytest.mark.parametrize("size_bytes", [MIB - 1, MIB, 3 * MIB])
async def test_a_new_blob_reuses_a_freed_ones_file_and_has_only_its_own_bytes(folder, size_bytes):
    store = ObjectStore(folder, cap_bytes=10 * MIB)
    put(store, "n/a", b"a" * MIB)
    # This keeps the inode's number from going to another file, and takes no lock.
    with (folder / "memory" / "a").open("rb") as first:
        store.free("n/a")
        assert put(store, "n/b", b"b" * size_bytes) == os.fstat(first.fileno()).st_ino
    assert blob_files.view(folder, "n/b") == b"b" * size_bytes
    with pytest.raises(FileNotFoundError):
        blob_files.view(folder, "n/a")


async def test_a_file_is_not_reused_while_it_is_mapped_or_open(folder):
    store = ObjectStore(folder, cap_bytes=10 * MIB)
    put(store, "n/a", b"a" * MIB)
    put(store, "n/b", b"b" * MIB)
    mapped = blob_files.view(folder, "n/a")
    with blob_files.open_blob(folder, "n/b") as opened:
        store.free("n/a")
        store.free("n/b")
        put(store, "n/c", b"c" * MIB)
        assert (mapped, opened.read()) == (b"a" * MIB, b"b" * MIB)


async def test_a_reader_whose_blob_is_reused_before_it_has_the_lock_finds_none(folder, monkeypatch):
    store, flock = ObjectStore(folder, cap_bytes=10 * MIB), fcntl.flock
    put(store, "n/a", b"a" * MIB)

    def reuse_first(file, operation):
        monkeypatch.undo()
        store.free("n/a")
        assert put(store, "n/b", b"b" * MIB) == os.fstat(file.fileno()).st_ino
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", reuse_first)
    with pytest.raises(FileNotFoundError):
        blob_files.view(folder, "n/a")


async def test_no_file_is_reused_where_a_mapping_loses_its_lock(folder, monkeypatch):
    store, map_file = ObjectStore(folder, cap_bytes=10 * MIB), blob_files._map

    def map_as_overlayfs_does(file):
        with open(file.name, "rb") as underneath:
            return map_file(underneath)

    monkeypatch.setattr(blob_files, "_map", map_as_overlayfs_does)
    put(store, "n/a", b"a" * MIB)
    mapped = blob_files.view(folder, "n/a")
    store.free("n/a")
    put(store, "n/b", b"b" * MIB)
    assert bytes(mapped) == b"a" * MIB


async def test_an_upload_that_cannot_open_its_reused_file_has_its_own_bytes(folder, monkeypatch):
    store = ObjectStore(folder, cap_bytes=10 * MIB)
    put(store, "n/a", b"a" * MIB)
    store.free("n/a")
    assert store.allocate("n/b", MIB, is_new=True)
    failures = [OSError(errno.EMFILE, "Too many open files"), mock.DEFAULT]
    opener = mock.Mock(wraps=blob_files._open_to_overwrite, side_effect=failures)
    monkeypatch.setattr(blob_files, "_open_to_overwrite", opener)
    with blob_files.create(folder, "n/b", MIB, in_memory=True) as file:
        file.write(b"b" * MIB)
    assert bytes(blob_files.view(folder, "n/b")) == b"b" * MIB


async def test_spare_files_give_way_to_a_blob_that_cannot_use_them(folder, monkeypatch):
    monkeypatch.setattr(spare_files, "KEPT_S", 3600)
    store = ObjectStore(folder, cap_bytes=4 * MIB)
    put(store, "n/a", bytes(4 * MIB))
    store.free("n/a")
    put(store, "n/b", bytes(MIB))
    await until(lambda: os.listdir(folder / "memory") == ["b"])


async def test_a_spare_file_that_nobody_takes_is_deleted(folder, monkeypatch):
    monkeypatch.setattr(spare_files, "KEPT_S", 0)
    store = ObjectStore(folder, cap_bytes=MIB)
    put(store, "n/a", bytes(MIB))
    store.free("n/a")
    await until(lambda: not os.listdir(folder / "memory"))
