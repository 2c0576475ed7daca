"""Tests that actors restart after the node which owned their class and arguments has crashed."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import pytest

import roost
from roost import exceptions
from roost.state_dir.folder import CLUSTER_ID, DEFAULT_CLUSTER_ID, REDIS_URL, StateDir
from roost.store.actor_backups import ActorBackupStore
from roost.store.cluster_store import ClusterStore
from roost_raylet.objects.actor_backups import MAX_BACKUP_BYTES
from tests.support.driving import (
    Caller,
    call,
    cluster_of,
    driving,
    script,
    stored_blobs,
    until_exists,
)
from tests.support.sandbox import end_all
from tests.support.waiting import wait_until

FILE = cluster_of({"CPU": 2, "head": 1}, worker={"CPU": 2, "worker": 1})
LARGE = 2 * 10**6
CREATE = f"""
    import os, roost, beside

    roost.init()

    @roost.remote(resources={{"head": 0.01}})
    def on_head(ref):
        return len(roost.get(ref[0])), open("data.txt").read()

    @roost.remote(num_cpus=0, resources={{"worker": 0.01}})
    def make():
        return b"m" * {LARGE}

    @roost.remote(num_cpus=0, resources={{"worker": 0.1}}, lifetime="detached", max_task_retries=-1)
    class Kept:
        def __init__(self, large, made, nested, friend):
            self.sizes = len(large), len(made), len(roost.get(roost.get(nested[0])[0]))
            self.inner, self.friend = roost.get(nested[0]), friend

        def state(self):
            return os.getpid(), self.sizes, os.environ["WORD"]

        def module(self):
            import beside
            return beside.WORD

        def pass_on(self):
            return roost.get(on_head.remote(self.inner)), roost.get(self.friend.module.remote())

    nested = [roost.put([roost.put(b"n" * {LARGE})])]
    environment = {{"env_vars": {{"WORD": "secret"}}}}
    first = Kept.options(name="first", namespace="n", max_restarts=-1, runtime_env=environment)
    first = first.remote(b"l" * {LARGE}, b"", nested, None)
    environment |= {{"working_dir": "files"}}
    second = Kept.options(name="second", namespace="n", max_restarts=2, runtime_env=environment)
    second = second.remote(b"", make.remote(), nested, first)
    roost.get([first.state.remote(), second.state.remote()])
"""


def backups_of(cluster):
    async def listed():
        state_dir = StateDir(cluster.state_dir)
        store = await ClusterStore.connect(
            state_dir.stored(REDIS_URL), state_dir.stored(CLUSTER_ID) or DEFAULT_CLUSTER_ID
        )
        try:
            return await store.redis.command("KEYS", store.key("spare:*"))
        finally:
            await store.close()

    return {key.decode().rpartition(":")[2] for key in asyncio.run(listed())}


def heads(cluster):
    nodes = cluster.status()["nodes"]
    return [node for node in nodes if node["head"] and node["state"] == "ALIVE"]


def crash_head(cluster):
    (head,) = heads(cluster)
    os.kill(head["pid"], signal.SIGKILL)

    def is_replaced():
        listed = cluster.roost("status", "--json")
        return listed.returncode == 0 and [each["id"] for each in heads(cluster)] not in (
            [],
            [head["id"]],
        )

    wait_until(is_replaced)


def check_both():
    """Check that both actors have their arguments and environment. Return their pids."""
    first, second = roost.get_actor("first"), roost.get_actor("second")
    states = roost.get([first.state.remote(), second.state.remote()], timeout=30)
    assert [state[1:] for state in states] == [
        ((LARGE, 0, LARGE), "secret"),
        ((0, LARGE, LARGE), "secret"),
    ]
    return [state[0] for state in states]


def check_files_and_references():
    passed_on = roost.get(roost.get_actor("second").pass_on.remote(), timeout=30)
    assert passed_on == ((LARGE, "uploaded"), "neighbour")


def test_detached_actors_restart_after_a_crash_of_the_head_and_after_a_reboot(
    start_cluster, sandbox
):
    cluster = start_cluster(FILE)
    project = sandbox.folder / "project"
    (project / "files").mkdir(parents=True)
    (project / "files" / "data.txt").write_text("uploaded")
    (project / "beside.py").write_text("WORD = 'neighbour'")
    *python, source = script(sandbox, CREATE)
    created = cluster.run(*python, shutil.move(source, project), cwd=project)
    assert (created.returncode, "cannot" in created.stderr) == (0, False), created.stderr
    shutil.rmtree(project)
    assert len(backups_of(cluster)) == 2

    crash_head(cluster)
    with driving(cluster, namespace="n"):
        for pid in (before := check_both()):
            os.kill(pid, signal.SIGKILL)
        assert not set(check_both()) & set(before)
        check_files_and_references()

    end_all(cluster, signal.SIGKILL)
    cluster.up(FILE)
    with driving(cluster, namespace="n"):
        check_both()
        check_files_and_references()
        # The second has used its last restart.
        first = roost.get_actor("first")
        wait_until(lambda: backups_of(cluster) == {first._actor_id.hex()})
        roost.kill(first)
        roost.kill(roost.get_actor("second"))
        wait_until(lambda: not backups_of(cluster))


def test_which_actors_have_a_backup_and_what_those_with_none_are_told(start_cluster, capfd):
    cluster = start_cluster(FILE)
    there = {"num_cpus": 0, "resources": {"worker": 0.1}}
    kept = there | {"lifetime": "detached"}

    @roost.remote
    class Holder:
        def __init__(self, *args):
            pass

        def pid(self):
            return os.getpid()

    with driving(cluster, namespace="n"):
        ordinary = Caller.options(max_restarts=1, **there).remote()
        once = Caller.options(**kept).remote()
        unmade = call.options(resources={"none": 1}).remote(int)
        named = Holder.options(name="named", max_restarts=1, **there).remote([unmade])
        roost.get([each.__ray_ready__.remote() for each in (ordinary, once, named)])
        wait_until(lambda: backups_of(cluster) == {named._actor_id.hex()})
        assert "cannot start" not in capfd.readouterr().err

        large = call.options(**there).remote(bytes, MAX_BACKUP_BYTES)
        too_large = Holder.options(name="large", max_restarts=-1, **kept).remote(large)
        pid = roost.get(too_large.pid.remote())
        assert "uploaded files take over 64 MiB" in capfd.readouterr().err
        assert backups_of(cluster) == {named._actor_id.hex()}
        # It has not started when its home dies.
        blocker = Caller.options(num_cpus=2, resources={"worker": 0.1}).remote()
        roost.get(blocker.__ray_ready__.remote())
        Holder.options(name="late", **kept | {"num_cpus": 2}).remote(b"x" * LARGE)
        crash_head(cluster)

    os.kill(pid, signal.SIGKILL)
    with driving(cluster, namespace="n"):
        late = roost.get_actor("late")
        assert roost.get(late.pid.remote(), timeout=30) != pid
        wait_until(lambda: "large" not in roost.util.list_named_actors())
        wait_until(lambda: not backups_of(cluster))
        roost.kill(late)
        with pytest.raises(exceptions.ActorDiedError):
            roost.get(late.pid.remote())
    wait_until(lambda: not stored_blobs(cluster))


def test_a_start_that_the_owners_crash_cuts_short_uses_a_restart(start_cluster, tmp_path):
    cluster = start_cluster(FILE)

    @roost.remote(num_cpus=0, resources={"worker": 0.1}, lifetime="detached", max_restarts=1)
    class Slow:
        def __init__(self, refs):
            (tmp_path / "begun").touch()
            until_exists(tmp_path / "go")
            self.size = len(roost.get(roost.get(refs[0])[0]))

        def state(self):
            return self.size, roost.get_runtime_context().was_current_actor_reconstructed

    with driving(cluster, namespace="n"):
        Slow.options(name="slow").remote([roost.put([roost.put(b"x" * LARGE)])])
        wait_until((tmp_path / "begun").exists)
        crash_head(cluster)
    with driving(cluster, namespace="n"):
        (tmp_path / "go").touch()
        assert roost.get(roost.get_actor("slow").state.remote(), timeout=30) == (LARGE, True)


def test_many_actors_with_one_argument_do_not_multiply_their_homes_memory(
    start_cluster, monkeypatch, tmp_path
):
    cluster, count = start_cluster(FILE), 60
    (head,) = heads(cluster)

    def peak_bytes():
        status = Path(f"/proc/{head['pid']}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    @roost.remote(resources={"none": 1}, lifetime="detached")
    class Waiting:
        def __init__(self, large):
            pass

    # In a pytest-xdist worker the checkout counts as script modules, which each backup would hold.
    monkeypatch.chdir(tmp_path)
    with driving(cluster):
        large, before_bytes = roost.put(b"x" * LARGE), peak_bytes()
        for _ in range(count):
            Waiting.remote(large)
        wait_until(lambda: len(backups_of(cluster)) == count, interval_s=0.2)
        assert peak_bytes() - before_bytes < count * LARGE / 2


async def test_backups_keep_within_their_budget(redis_url):
    store = await ClusterStore.connect(redis_url, "backups")
    stored, data = ActorBackupStore(store, budget_bytes=3 * LARGE // 2), os.urandom(LARGE)
    assert await stored.write("a", -1, data)
    assert await stored.write("a", -1, data)
    assert not await stored.write("b", 1, data)
    assert (await stored.actor_ids(), await stored.read("b")) == (["a"], None)
    assert await stored.read("a") == data

    await stored.delete("a")
    await stored.delete("a")
    assert await stored.write("b", 1, data)
    assert not await stored.write("c", 1, data)
    assert (await stored.read("a"), await stored.max_restarts("b")) == (None, 1)
    await store.close()
