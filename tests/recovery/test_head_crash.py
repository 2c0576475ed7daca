"""Tests that the crash of the head, or of another job's node, takes nothing from a job.

Each job has its driver on a node of its own, and gets its objects from nodes that then leave.
"""

import contextlib
import os
import signal
import subprocess

import pytest

from roost.local_cluster import process_records
from roost.state_dir.folder import StateDir
from roost_cli.control import client
from tests.support.driving import cluster_of, script, stored_blobs
from tests.support.joining import raylet_command
from tests.support.waiting import wait_until

# A driver that runs each line that it is sent, and prints the value or the error.
DRIVER = """
    import os, sys, roost
    from roost import cloudpickle

    @roost.remote
    def call(function, *args):
        return function(*args)

    @roost.remote
    class Caller:
        def call(self, function, *args):
            return function(*args)

    def on(node):
        return {"label_selector": {"ray.io/node-id": node}, "num_cpus": 0}

    def run(node, function, *args):
        return roost.get(call.options(**on(node)).remote(function, *args))

    def make(there):
        stored_there = call.options(**on(there)).remote(bytes, 10**6)
        roost.wait([stored_there], fetch_local=False)
        return [roost.put(b"x"), roost.put(bytes(10**6)), stored_there, roost.put([roost.put(5)])]

    def read(refs):
        small, large, stored_there, (inner,) = roost.get(list(refs))
        return (small, len(large), len(stored_there), roost.get(inner)) == (b"x", 10**6, 10**6, 5)

    @roost.remote
    class Holder:
        def __init__(self, refs):
            self.refs = refs

        def refs_and_pid(self):
            return self.refs, os.getpid()

    def pid():
        return os.getpid()

    def held_by(actor):
        return roost.get(actor.refs_and_pid.remote())

    roost.init(sys.argv[1], namespace="shared", log_to_driver=False)
    for line in sys.stdin:
        try:
            print(repr(eval(line)))
        except Exception as error:
            print(repr(repr(error)))
"""


class Nodes:
    """Joins nodes to a cluster, and starts drivers on them, with no driver of its own."""

    def __init__(self, cluster, sandbox):
        self.cluster, self.sandbox = cluster, sandbox
        self.env = {"ROOST_TOKEN": cluster.token}
        self.driver_command = script(sandbox, DRIVER)

    def alive(self):
        return {n["id"]: n for n in self.cluster.status()["nodes"] if n["state"] != "DEAD"}

    def head(self):
        return wait_until(lambda: [n for n in self.alive().values() if n["head"]])[0]

    def join(self, count):
        command = raylet_command(self.cluster, "--no-detect", "--resources", '{"CPU": 1}')
        pids = [self.sandbox.spawn(*command, env=self.env, stderr=None).pid for _ in range(count)]

        def joined():
            nodes = [node for node in self.alive().values() if node["pid"] in pids]
            return len(nodes) == count and nodes

        return wait_until(joined)

    def end(self, node, how=signal.SIGTERM):
        os.kill(node["pid"], how)
        wait_until(lambda: node["id"] not in self.alive())

    def job(self, node):
        """Start a driver on a node, and return a function that evaluates an expression in it."""
        command = *self.driver_command, node["address"]
        driver = self.sandbox.spawn(*command, env=self.env, stdin=subprocess.PIPE, stderr=None)

        def evaluate(expression):
            print(expression, file=driver.stdin, flush=True)
            return eval(driver.stdout.readline())

        return evaluate


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(cluster_of({"CPU": 0}))


@pytest.fixture
def nodes(cluster, sandbox):
    nodes = Nodes(cluster, sandbox)
    wait_until(lambda: len(nodes.alive()) == 1)
    return nodes


def test_each_job_keeps_its_objects_and_actors_whatever_else_crashes(nodes):
    head = nodes.head()
    leaving, home, other_home = nodes.join(3)
    job, other_job = nodes.job(home), nodes.job(other_home)
    for each, node in ((job, home), (other_job, other_home)):
        assert each(f"len(refs := run({leaving['id']!r}, make, {head['id']!r}))") == 4
        options = f"**on({node['id']!r}), max_restarts=1, max_task_retries=1"
        create = f"lambda: Holder.options({options}).remote([roost.put(7)])"
        assert each(f"bool(actor := run({leaving['id']!r}, {create}))")
    nodes.end(leaving)
    nodes.end(head, signal.SIGKILL)
    assert other_job("read(refs)") is True
    nodes.end(other_home, signal.SIGKILL)

    (late,) = nodes.join(1)
    assert job(f"run({late['id']!r}, read, refs)") is True
    # Nothing tells that node where a reference in a pickle has gone.
    loaded = "lambda data: read(cloudpickle.loads(data))"
    assert job(f"run({nodes.head()['id']!r}, {loaded}, cloudpickle.dumps(refs))") is True
    os.kill(job("held_by(actor)[1]"), signal.SIGKILL)
    assert job("roost.get(held_by(actor)[0])") == [7]


@pytest.mark.parametrize("crashing", ["maker", "reader"])
def test_objects_that_two_jobs_share_outlive_either(nodes, crashing):
    head = nodes.head()
    leaving, home, host = nodes.join(3)
    maker, reader = nodes.job(head), nodes.job(home)
    assert maker(f"len(refs := run({leaving['id']!r}, make, {leaving['id']!r}))") == 4
    options = f"**on({host['id']!r}), name={crashing!r}, lifetime='detached'"
    assert maker(f"len(held_by(Holder.options({options}).remote(refs))[0])") == 4
    assert reader(f"len(refs := held_by(roost.get_actor({crashing!r}))[0])") == 4
    nodes.end(leaving)
    nodes.end(head if crashing == "maker" else home, signal.SIGKILL)
    survivor = reader if crashing == "maker" else maker
    assert survivor(f"run({host['id']!r}, read, refs)") is True
    assert survivor("read(refs)") is True


def test_objects_follow_a_chain_of_nodes_that_leave_to_the_job_that_needs_them(nodes):
    head = nodes.head()
    first, second, third, home = nodes.join(4)
    job = nodes.job(home)
    # Only an actor refers to them, so they move to its node, and then to that of the next.
    job(f"bool(holder := Caller.options(**on({second['id']!r})).remote())")
    keep = "lambda refs: setattr(sys, 'kept', refs)"
    store = f"lambda actor: roost.get(actor.call.remote({keep}, make({first['id']!r})))"
    assert job(f"run({first['id']!r}, {store}, holder)") is None
    nodes.end(first)
    job(f"bool(next_holder := Caller.options(**on({third['id']!r})).remote())")
    pass_on = f"lambda actor: roost.get(actor.call.remote({keep}, sys.kept))"
    assert job(f"roost.get(holder.call.remote({pass_on}, next_holder))") is None
    nodes.end(second)
    nodes.end(head, signal.SIGKILL)
    assert job("len(refs := roost.get(next_holder.call.remote(lambda: sys.kept)))") == 4
    nodes.end(third)
    assert job("read(refs)") is True
    job("(refs := None)")
    wait_until(lambda: not stored_blobs(nodes.sandbox))


def test_a_detached_actor_with_no_backup_restarts_after_its_creator_and_the_head_have_gone(nodes):
    head = nodes.head()
    leaving, home = nodes.join(2)
    job = nodes.job(home)
    options = f"**on({home['id']!r}), name='large', lifetime='detached', max_restarts=1"
    create = f"lambda: Holder.options({options}, max_task_retries=1).remote(bytes(65 * 2**20))"
    pid = job(f"run({leaving['id']!r}, lambda: held_by(({create})())[1])")
    nodes.end(leaving)
    nodes.end(head, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    assert job("len(held_by(roost.get_actor('large'))[0])") == 65 * 2**20
    job("roost.kill(roost.get_actor('large'))")


def test_a_job_keeps_its_files_names_groups_and_applications_when_the_head_crashes(nodes):
    head = nodes.head()
    (home,) = nodes.join(1)
    job = nodes.job(home)
    files = nodes.sandbox.folder / "files"
    files.mkdir()
    (files / "note").write_text("uploaded")
    job(f"bool(in_files := call.options(runtime_env={{'working_dir': {str(files)!r}}}))")
    read_note = "lambda: open('note').read()"
    assert job(f"roost.get(in_files.remote({read_note}))") == "uploaded"
    assert job(f"bool(named := Holder.options(**on({home['id']!r}), name='named').remote(3))")
    job("bool(group := roost.util.placement_group([{'CPU': 0.1}]))")
    assert job("group.wait(30)") is True
    options = f"ray_actor_options=on({home['id']!r})"
    job("bool(serve := __import__('roost.serve').serve)")
    job("serve.start(proxy_location='Disabled')")
    job(f"bool(app := serve.run(serve.deployment({options})(pid).bind()))")
    replica = job("app.remote().result()")

    nodes.end(head, signal.SIGKILL)
    assert job("app.remote().result()") == replica
    assert job("held_by(roost.get_actor('named'))[0]") == 3
    assert job("group.wait(0.1)") is True
    (files / "note").unlink()
    (late,) = nodes.join(1)
    assert job(f"roost.get(in_files.remote(run, {late['id']!r}, {read_note}))") == "uploaded"
    assert job("serve.get_app_handle('default').remote().result()") == replica
    job("serve.shutdown()")


def test_objects_that_only_an_actor_of_the_job_refers_to_outlive_their_receiver(nodes):
    head = nodes.head()
    leaving, home, host = nodes.join(3)
    maker, reader = nodes.job(head), nodes.job(home)
    options = f"**on({host['id']!r}), name='keeper'"
    assert reader(f"bool(keeper := Caller.options({options}).remote())")
    assert maker(f"len(refs := run({leaving['id']!r}, make, {head['id']!r}))") == 4
    keep = "lambda refs: setattr(sys, 'kept', refs)"
    assert maker(f"roost.get(roost.get_actor('keeper').call.remote({keep}, refs))") is None
    nodes.end(leaving)
    nodes.end(head, signal.SIGKILL)
    assert reader("read(roost.get(keeper.call.remote(lambda: sys.kept)))") is True


def test_a_command_that_starts_while_the_head_is_away_waits_for_it(start_cluster, monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT_TIMEOUT_S", 0)
    state_dir = StateDir(start_cluster(cluster_of({"CPU": 0})).state_dir)
    (head,) = process_records.running(state_dir, "raylet")
    with contextlib.closing(client.ControlClient.of_state_dir(state_dir)) as control:
        head.signal(signal.SIGKILL)
        wait_until(lambda: not head.alive)
        assert control.status().nodes
