"""Tests where values are kept: shared memory up to a cap, then disk, until that is full."""

import asyncio
import ctypes
import gc
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy
import psutil
import pytest

import roost
from roost import exceptions
from roost.experimental import get_object_locations
from roost.sdk.api.object_store import spill_totals
from roost.sdk.client.transport import SocketTransport
from roost_raylet.machine.folder import SHARED_MEMORY
from tests.support.driving import call, cluster_of, driving, node_id, raylet_pid, stored_blobs
from tests.support.joining import join_node, joining, on, raylet_command
from tests.support.waiting import wait_until

MB = 10**6

pytestmark = pytest.mark.skipif(not SHARED_MEMORY.is_dir(), reason="needs /dev/shm")


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 1}), env={"ROOST_OBJECT_STORE_MEMORY": "3.5M"})


@pytest.fixture
def join(cluster, sandbox):
    yield from joining(cluster, sandbox)


def tiers(sandbox):
    return sorted(path.parent.name for path in stored_blobs(sandbox))


def file_behind(array):
    address = array.ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(text, 16) for text in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[-1]
    return None


def test_arrays_are_read_in_place_from_memory_and_past_the_cap_from_disk(join, cluster):
    before = spill_totals()
    refs = [roost.put(numpy.full(MB, n, numpy.uint8)) for n in range(5)]
    assert tiers(cluster) == ["disk"] * 2 + ["memory"] * 3
    spilled = [each["did_spill"] for each in get_object_locations(refs).values()]
    assert spilled == [False] * 3 + [True] * 2
    assert (spill_totals().size_bytes - before.size_bytes) // MB == 2
    arrays = roost.get(refs)
    assert [array.sum() for array in arrays] == [n * MB for n in range(5)]
    assert not any(array.flags.writeable for array in arrays)
    assert file_behind(roost.get(refs[0])) == file_behind(arrays[0])
    files = list(map(file_behind, arrays))
    assert set(files) == {str(path.resolve()) for path in stored_blobs(cluster)}
    assert [file.startswith("/dev/shm/") for file in files] == [True] * 3 + [False] * 2
    assert roost.get([call.remote(file_behind, ref) for ref in refs]) == files

    del refs
    wait_until(lambda: not tiers(cluster))
    assert [array.sum() for array in arrays] == [n * MB for n in range(5)]
    again = roost.put(bytes(3 * MB))
    assert (tiers(cluster), len(roost.get(again))) == (["memory"], 3 * MB)


def test_a_write_to_one_view_shows_in_no_other_read(join):
    def add_in_place(array):
        ctypes.c_double.from_address(array.ctypes.data).value += 1
        kept.append(array)
        return array[0]

    kept, ref = [], roost.put(numpy.zeros(100_000))
    earlier = roost.get(ref)
    assert add_in_place(roost.get(ref)) == 1
    assert roost.get([call.remote(add_in_place, ref) for _ in range(3)]) == [1, 1, 1]
    assert (earlier[0], roost.get(ref)[0]) == (0, 0)


def test_values_are_stored_in_both_tiers_after_a_sweep(join, cluster):
    (folder,) = (each.parent for each in cluster.temporary.glob("roost-*/socket"))
    shutil.rmtree((folder / "memory").resolve())
    shutil.rmtree(folder)
    refs = [roost.put(bytes(2 * MB)) for _ in range(2)]
    assert (tiers(cluster), roost.get(refs)) == (["disk", "memory"], [bytes(2 * MB)] * 2)
    wait_until((folder / "socket").exists)
    assert SocketTransport.find(cluster.address, cluster.temporary).close() is None


def test_mapped_arrays_take_no_file_descriptors(join):
    before = psutil.Process().num_fds()
    arrays = roost.get([roost.put(numpy.ones(20_000)) for _ in range(100)])
    assert psutil.Process().num_fds() < before + 10
    assert sum(array.sum() for array in arrays) == 100 * 20_000


def test_an_awaited_object_is_freed_without_the_garbage_collector(join, cluster):
    def fail(refs):
        raise ValueError(refs)

    async def read():
        return len(await roost.put(numpy.ones(MB)))

    gc.disable()
    try:
        assert asyncio.run(read()) == len(roost.put(bytes(MB)).future().result()) == MB
        error = call.remote(fail, [roost.put(bytes(MB))]).future().exception()
        assert isinstance(error, ValueError)
        del error
        wait_until(lambda: not stored_blobs(cluster))
    finally:
        gc.enable()


def test_only_arrays_with_gaps_are_copied(join):
    grid = numpy.arange(60_000.0).reshape(300, 200)
    arrays = {"rows": grid, "columns": grid.T, "gaps": grid[::2, ::2], "empty": grid[:0]}
    found = roost.get(roost.put(arrays))
    assert all(numpy.array_equal(found[name], array) for name, array in arrays.items())
    mapped = [name for name in found if "roost-" in (file_behind(found[name]) or "")]
    assert {"rows", "columns"} <= set(mapped) and "gaps" not in mapped


def test_small_values_past_the_cap_go_to_disk(join, cluster):
    values = [bytes([n]) * 50_000 for n in range(100)]
    inner = roost.put("inner")
    refs = [roost.put((value, inner)) for value in values]
    del inner
    assert roost.get([call.remote(lambda pair: pair[0][0], ref) for ref in refs]) == [*range(100)]
    wait_until(lambda: 30 <= len(stored_blobs(cluster)) <= 35)
    found = roost.get(refs)
    assert ([value for value, _ in found], roost.get(found[-1][1])) == (values, "inner")


def test_a_full_disk_is_named_and_the_cluster_carries_on(join, cluster, sandbox):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MB, resource.RLIM_INFINITY))

    spill_dir = sandbox.folder / "spill"
    full = join("--object-store-memory=0", f"--spill-dir={spill_dir}", preexec_fn=limit)
    there = call.options(**on(full))
    named = f"disk is full: {spill_dir}/.* on node {full.id}"
    large = roost.put(bytes(3 * MB))
    for failing in (
        there.remote(bytes, 3 * MB),
        there.remote(lambda: roost.put(bytes(3 * MB))),
        there.remote(len, large),
        there.options(num_returns=2).remote(lambda: (bytes(MB), bytes(3 * MB)))[1],
    ):
        with pytest.raises(exceptions.OutOfDiskError, match=named):
            roost.get(failing)
    wait_until(lambda: not list(spill_dir.glob("*/[0-9a-f]*")))
    assert len(roost.get(there.remote(bytes, MB))) == MB


def test_a_remote_driver_hears_of_a_full_disk_and_can_try_again(cluster, sandbox):
    with driving(cluster, by="grpc"):
        made = call.options(**on(join_node(cluster, sandbox))).remote(bytes, 3 * MB)
        head = psutil.Process(raylet_pid(cluster, node_id()))
        head.rlimit(resource.RLIMIT_FSIZE, (2 * MB, resource.RLIM_INFINITY))
        try:
            with pytest.raises(exceptions.OutOfDiskError):
                roost.get(made)
            with pytest.raises(exceptions.OutOfDiskError):
                roost.put(bytes(3 * MB))
        finally:
            head.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert len(roost.get(made)) == 3 * MB


def test_nothing_is_left_in_shared_memory_after_kill_9(join, sandbox):
    def stored_on(raylet):
        ref = call.options(**on(raylet)).remote(bytes, MB)
        roost.wait([ref], fetch_local=False)
        (blob,) = stored_blobs(sandbox)
        assert blob.resolve().is_relative_to(SHARED_MEMORY)
        return ref, blob.resolve().parent

    first = join()
    _ref, tier = stored_on(first)
    # With its fork server gone too, it is left to the next raylet on this machine.
    (fork_server,) = psutil.Process(first.pid).children()
    first.send_signal(signal.SIGSTOP)
    fork_server.kill()
    first.kill()
    first.wait()
    second = join()
    assert not tier.exists()

    _ref, tier = stored_on(second)
    os.kill(second.pid, signal.SIGKILL)
    wait_until(lambda: not tier.exists())


def test_a_bad_setting_is_named(cluster, sandbox):
    for flags, variables, message in (
        (["--object-store-memory=2GB"], {}, "--object-store-memory is '2GB'"),
        ([], {"ROOST_OBJECT_STORE_MEMORY": "-1"}, "ROOST_OBJECT_STORE_MEMORY cannot be negative"),
        ([], {"ROOST_PREEMPTION_GRACE": "soon"}, "ROOST_PREEMPTION_GRACE must be seconds"),
        ([f"--spill-dir={cluster.file}"], {}, f"cannot spill objects to {cluster.file}"),
    ):
        env = {"ROOST_TOKEN": cluster.token, **variables}
        done = sandbox.run(*raylet_command(cluster, *flags), env=env)
        assert done.returncode and message in done.stderr, done.stderr
    assert not list(sandbox.temporary.iterdir())
