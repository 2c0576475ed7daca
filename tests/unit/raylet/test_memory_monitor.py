"""Tests when a raylet kills a worker for lack of memory, and which one it chooses."""

import os
from dataclasses import dataclass
from unittest import mock

import pytest

from roost_raylet.host import memory_monitor
from roost_raylet.host.memory_monitor import KillCost, MemoryMonitor, choose_victim
from roost_raylet.machine.memory import MemoryReader, MemoryUsage
from tests.support.packages import tree

GIB = 2**30
MACHINE = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {60 * 2**20} kB"}
V2 = MACHINE | {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.events": "oom 5\noom_kill 2",
    "sys/fs/cgroup/pod/memory.max": str(8 * GIB),
    "sys/fs/cgroup/pod/memory.current": str(8 * GIB),
    "sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {GIB}\nshmem {GIB}",
}
V1 = MACHINE | {
    "proc/self/cgroup": "4:memory:/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(8 * GIB),
    "sys/fs/cgroup/memory/memory.usage_in_bytes": str(8 * GIB),
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    "sys/fs/cgroup/memory/memory.oom_control": "under_oom 0\noom_kill 2",
}


@dataclass(eq=False)
class Worker:
    cost: KillCost = KillCost.RETRIED_TASK
    began_s: float = 0.0
    pid: int = os.getpid()
    memory_kill: object = None

    def kill_cost(self):
        return self.cost, self.began_s

    def kill_for_memory(self, memory_kill):
        self.memory_kill = memory_kill


@pytest.mark.parametrize(
    ("files", "used_gib", "limit_gib"),
    [(V2, 6, 8), (V1, 6, 8), (MACHINE | {"proc/vmstat": "oom_kill 2"}, 4, 64)],
)
def test_the_nearest_limit_counts_and_cached_files_do_not(tmp_path, files, used_gib, limit_gib):
    found = MemoryReader(tree(tmp_path, files))
    assert found.usage() == MemoryUsage(used_gib * GIB, limit_gib * GIB)
    assert found.kernel_kills() == 2


def test_a_kill_by_the_kernel_is_certain_once_its_count_has_risen(tmp_path):
    monitor = MemoryMonitor(list, MemoryReader(tree(tmp_path, V2)))
    assert not monitor.kernel_has_just_killed()
    tree(tmp_path, {"sys/fs/cgroup/pod/box/memory.events": "oom_kill 3"})
    assert monitor.kernel_has_just_killed()


def test_the_victim_is_large_and_the_cheapest_to_lose():
    actor, old, young, small = (
        Worker(KillCost.ACTOR, 9),
        Worker(),
        Worker(began_s=1),
        Worker(began_s=2),
    )
    assert choose_victim({actor: 90, old: 50, young: 40, small: 1}) == (young, True)
    assert choose_victim({actor: 90, old: 50, small: 1}) == (old, False)
    assert choose_victim({actor: 90, small: 1}) == (actor, False)
    assert choose_victim({Worker(KillCost.BLOCKED_TASK): 50, old: 50}) == (old, False)


@pytest.mark.parametrize(
    ("used_gib", "at_once", "later"), [(5, True, True), (1, False, True), (0.1, False, False)]
)
async def test_workers_are_killed_as_far_as_they_are_the_cause(
    tmp_path, monkeypatch, used_gib, at_once, later
):
    monkeypatch.setenv("ROOST_MEMORY_THRESHOLD", "0.7")
    worker = Worker()
    monitor = MemoryMonitor(lambda: [worker], MemoryReader(tree(tmp_path, V2)))
    with mock.patch.object(memory_monitor, "private_bytes", return_value=[int(used_gib * GIB)]):
        await monitor.check()
        assert bool(worker.memory_kill) == at_once
        monkeypatch.setattr(memory_monitor, "_KILL_DELAY_S", 0)
        await monitor.check()
    assert bool(worker.memory_kill) == later
