"""Tests `roost logs` and the dashboard's route for each kind of subject, on one real cluster."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import pytest
import requests

import roost
from roost import serve
from roost.state_dir.dashboard_key import read_only_key
from tests.integration.commands.test_output import on_a_terminal
from tests.serve.web import free_port
from tests.support.control_client import Control
from tests.support.driving import driving, script, until_exists
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    worker = {"resources": {"CPU": 1, "w": 1}, "max_workers": 1}
    types = {"head": {"resources": {"CPU": 1}}, "w": worker}
    file = {"max_workers": 1, "head_node_type": "head", "available_node_types": types}
    return start_module_cluster(file, "--dashboard", env={"PYTHONUNBUFFERED": ""})


@pytest.fixture(scope="module")
def control(cluster):
    control = Control(cluster.address, cluster.token)
    with control.channel:
        yield control


def stored(control, id, ending, **options):
    """Return a subject's chunks, once one of them has this text."""

    def chunks():
        found = control.ReadLogs(id=id, **options).chunks
        return any(ending in chunk.data.decode() for chunk in found) and found

    return wait_until(chunks)


def on_head(remote):
    return remote.options(label_selector={"ray.io/node-group": "head"})


def test_each_line_is_put_down_to_its_task_however_it_was_written(cluster, control):
    @roost.remote
    def say(number):
        id = roost.get_runtime_context().get_task_id()
        match number % 6:
            case 0:
                print(id)
            case 1:
                os.write(2, id.encode())
            case 2:
                ctypes.CDLL(None).printf(f"{id}\n".encode())
            case 3 if number < 20:
                subprocess.run(["echo", id], check=True)
            case _:
                return None
        return id

    with driving(cluster, log_to_driver=False):
        job_id = roost.get_runtime_context().get_job_id()
        ids = list(filter(None, roost.get([on_head(say).remote(n) for n in range(600)])))
    chunks = wait_until(lambda: len(found := control.ReadLogs(id=job_id).chunks) >= 303 and found)
    assert sorted((each.task_id, each.data.decode()) for each in chunks) == [
        (id, f"{id}\n") for id in ids
    ]
    assert cluster.roost("logs", ids[0]).stdout == f"{ids[0]}\n"
    assert cluster.json("logs", ids[1]) == {
        "id": ids[1],
        "kind": "task",
        "stdout": "",
        "stderr": f"{ids[1]}\n",
        "cut_bytes": 0,
    }
    assert len(wait_until(lambda: control.ReadLogs(id="say").chunks)) == len(ids)


def test_an_unfinished_line_is_kept_and_overlapping_calls_belong_to_their_actor(cluster, control):
    @roost.remote(num_cpus=0, max_concurrency=2)
    class Loader:
        def load(self, gate):
            print("10%", end="", flush=True)
            until_exists(gate)

        def report(self):
            print("\r20%")

    with driving(cluster, log_to_driver=False):
        loader = on_head(Loader).remote()
        loading = loader.load.remote(gate := cluster.folder / "loaded")
        (chunk,) = stored(control, loader._actor_id.hex(), "10%")
        assert (chunk.data, chunk.task_id) == (b"10%", loading.hex())
        roost.get(report := loader.report.remote())
        gate.touch()
    stored(control, "Loader", "20%")
    assert cluster.roost("logs", "Loader").stdout == "10%\n20%\n"
    wait_until(lambda: control.ListTasks(id="Loader.report").tasks)
    assert f"`roost logs {chunk.actor_id}`" in cluster.roost("logs", report.hex()).stderr


def test_an_actors_threads_may_end_their_calls_at_the_same_moment(cluster):
    @roost.remote(max_concurrency=8)
    class Meeting:
        def __init__(self):
            self.barrier = threading.Barrier(8)

        def meet(self):
            return self.barrier.wait()

    with driving(cluster):
        meeting = on_head(Meeting).remote()
        places = roost.get([meeting.meet.remote() for _ in range(800)])
    assert sorted(places) == sorted([*range(8)] * 100)


def test_a_script_that_raised_keeps_its_workers_lines_and_its_traceback(cluster, control):
    source = """
    import roost
    roost.init(log_to_driver=False)
    roost.get(roost.remote(lambda: print("one\\ntwo")).options(name="count").remote())
    raise ValueError("no luck")
    """
    assert cluster.run(*script(cluster, source)).returncode == 1
    (pid,) = {chunk.pid for chunk in stored(control, "script.py", "two")} - {0}
    shown = cluster.roost("logs", "script.py", "--follow")
    assert shown.stdout == f"(count pid={pid}) one\n(count pid={pid}) two\n"
    assert shown.stderr.startswith("Traceback") and shown.stderr.endswith("ValueError: no luck\n")


def test_a_scripts_own_lines_are_kept_and_its_streams_stay_as_they_were(cluster, control):
    source = """
    import logging, os, sys, roost
    logging.basicConfig(format="%(message)s")
    stdout = sys.stdout
    roost.init()
    print("own", sys.stdout is stdout, sys.stdout.isatty())
    logging.warning("logged")
    write = sys.stdout.write
    roost.get(roost.remote(lambda: write("echoed\\n")).options(name="say").remote())
    if not os.fork():
        print("child", flush=True)
        os._exit(0)
    os.wait()
    print("last")
    raise ValueError("no luck")
    """
    ran = cluster.run(sys.executable, "-W", "ignore", *script(cluster, source)[1:])
    assert ran.stdout.startswith("own True False\n") and ran.stdout.endswith("last\n")
    stored(control, "script.py", "echoed")
    stored(control, "script.py", "last\n")
    shown = cluster.json("logs", "script.py")
    assert sorted(shown["stdout"].splitlines()) == ["echoed", "last", "own True False"]
    assert shown["stderr"].startswith("logged\n") and shown["stderr"].count("Traceback") == 1


def test_a_scripts_flood_keeps_its_ends(cluster, control):
    source = """
    import os, roost
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    roost.init()
    print("first")
    print("é" * 10_000_000)
    for number in range(20_000):
        print(f"{number:09}")
    """
    assert cluster.run(*script(cluster, source)).returncode == 0
    stored(control, "script.py", "19999\n", tail_lines=1)
    shown = cluster.json("logs", "script.py")
    assert shown["stdout"].startswith("first\né") and shown["cut_bytes"]
    assert len(shown["stdout"].encode()) + shown["cut_bytes"] == 20_200_007


def test_a_crash_in_c_code_leaves_the_last_words_and_the_place(cluster, control):
    @roost.remote(max_retries=0)
    def crash():
        print("last words")
        ctypes.string_at(0)

    with driving(cluster, log_to_driver=False):
        roost.wait([crashed := on_head(crash).remote()])
    stored(control, crashed.hex(), "in crash")
    shown = cluster.json("logs", crashed.hex())
    assert shown["stdout"] == "last words\n" and "Segmentation fault" in shown["stderr"]


def test_a_submitted_job_shows_each_line_once_whether_or_not_its_driver_does(cluster, control):
    source = """
    import roost
    for echoes in (True, False):
        with roost.init(log_to_driver=echoes):
            roost.get(roost.remote(lambda: print("echoes", echoes)).remote())
    """
    done = cluster.roost("submit", "--name", "twice", "--", *script(cluster, source))
    assert done.stdout.endswith(") echoes True\n")
    chunks = stored(control, "twice", "echoes False")
    assert [each.data.decode() for each in chunks if not each.stderr] == [
        done.stdout,
        "echoes False\n",
    ]
    workers = stored(control, "twice", "echoes False", workers=True)
    assert [each.data for each in workers] == [b"echoes True\n", b"echoes False\n"]


def test_a_commands_traceback_comes_after_all_that_it_had_printed(cluster, control):
    source = """
    print("row\\n" * 200_000, end="")
    raise ValueError("bad row")
    """
    cluster.roost("submit", "--detach", "--name", "noisy", "--", *script(cluster, source))
    (last,) = stored(control, "noisy", "ValueError: bad row", tail_lines=1)
    assert (last.data, last.stderr) == (b"ValueError: bad row\n", True)
    assert cluster.roost("logs", "noisy").stdout == "row\n" * 200_000


def test_an_actor_is_followed_across_incarnations_and_the_crash_of_its_node(cluster, control):
    @roost.remote(resources={"w": 1}, max_restarts=1, max_task_retries=-1)
    class Speaker:
        def __init__(self):
            print("built")

        def say(self, text):
            print(text)
            return os.getpid(), roost.get_runtime_context().get_task_id()

    with driving(cluster, log_to_driver=False):
        actor = Speaker.options(name="speaker", lifetime="detached").remote()
        creator_id = roost.get_runtime_context().get_job_id()
        first_pid, call_id = roost.get(actor.say.remote("first"))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        following = cluster.spawn_roost("logs", "speaker", "--follow", **pipes)
        assert following.stdout.readline() == "built\n"
        os.kill(first_pid, signal.SIGKILL)
        pid, _ = roost.get(actor.say.remote("second"))
        stored(control, "speaker", "second")
        (node,) = control.workers()
        os.kill(node.pid, signal.SIGKILL)
        assert following.stdout.read() == "first\nbuilt\nsecond\n"
    assert following.stderr.read() == f"--- roost: it runs again, as pid={pid} on node {node.id}\n"
    assert following.wait() == 0
    assert not control.ReadLogs(id=creator_id, workers=True).chunks
    assert [each.data for each in control.ReadLogs(id=call_id).chunks] == [b"first\n"]
    shown = cluster.roost("logs", node.id)
    assert "joined the cluster" in shown.stdout and "--workers" in shown.stderr
    shown = cluster.roost("logs", node.id, "--workers", "--tail", 1)
    assert shown.stdout == f"(Speaker pid={pid}) second\n"


def test_a_flood_keeps_its_ends_and_a_running_task_can_be_read(cluster, control):
    def flood(gate):
        print("first line")
        for _ in range(400):
            sys.stdout.write(("x" * 999 + "\n") * 100)
        print("last line")
        until_exists(gate)

    with driving(cluster, log_to_driver=False):
        running = on_head(roost.remote(flood)).remote(gate := cluster.folder / "gate")
        job_id = roost.get_runtime_context().get_job_id()
        stored(control, job_id, "last line", tail_lines=1)
        shown = cluster.json("logs", running.hex())
        gate.touch()
    assert shown["stdout"].startswith("first line\n") and shown["stdout"].endswith("last line\n")
    assert len(shown["stdout"]) + shown["cut_bytes"] == 40_000_021 and shown["cut_bytes"]
    assert "bytes of output were cut here" in shown["stderr"]
    files = list(cluster.temporary.glob("*/logs/worker-*.log"))
    wait_until(lambda: any(each.read_bytes().endswith(b"last line\n") for each in files))


def test_output_stays_text_on_a_terminal_and_the_key_does_not_reveal_the_token(cluster, control):
    source = r"""
    import os, roost
    print("\x1b[31mred\x1b]0;title\x07", os.environ["ROOST_TOKEN"])
    roost.init(log_to_driver=False)
    roost.get(roost.remote(lambda: print("a\x1b[2Jb\rc")).options(name="n\x1b[H").remote())
    """
    cluster.roost("submit", "--name", "hostile", "--", *script(cluster, source))
    pid = stored(control, "hostile", "2Jb")[-1].pid
    workers = rf"(n\x1b[H pid={pid}) a\x1b[2Jb", rf"(n\x1b[H pid={pid}) c"
    assert cluster.roost("logs", "hostile").stdout.splitlines() == [
        f"\x1b[31mred\x1b]0;title\x07 {cluster.token}",
        *workers,
    ]
    shown = on_a_terminal(cluster, "logs", "hostile")
    assert shown.startswith(r"red\x1b]0;title\x07 ") and shown.endswith("".join(workers))

    url = wait_until(lambda: [each.url for each in control.GetStatus().services if each.url])[0]
    key = {"authorization": f"Bearer {read_only_key(cluster.token)}"}
    with requests.Session() as page:
        page.headers, page.trust_env, route = key, False, f"{url.rstrip('/')}/api/logs"
        found = page.get(route, params={"id": "hostile", "tail": 100}).json()
        assert found["chunks"][0]["text"].endswith(f" {'*' * len(cluster.token)}\n")
        assert found["chunks"][-1]["source"] == "n\x1b[H" and found["ended"]
        following = {"id": "hostile", "cursor": found["cursor"]}
        assert page.get(route, params=following).json()["chunks"] == []
        for bad, status in [({"id": "nothing"}, 404), ({"cursor": "x"}, 400), ({"tail": -1}, 400)]:
            assert page.get(route, params={"id": "hostile"} | bad).status_code == status


def test_the_traceback_behind_a_failed_request_is_found_by_serves_names(cluster, control):
    @serve.deployment(ray_actor_options={"num_cpus": 0})
    class Model:
        def __call__(self, request):
            raise KeyError("by HTTP")

        def predict(self):
            raise KeyError("by a handle")

    with driving(cluster):
        serve.start(http_options={"port": (port := free_port())})
        handle = serve.run(Model.bind(), name="shop")
        assert requests.get(f"http://127.0.0.1:{port}/", proxies={"http": ""}).status_code == 500
        with pytest.raises(KeyError):
            handle.predict.remote().result()
        serve.shutdown()
    for name in ("shop", "Model", "shop/Model"):
        text = b"".join(each.data for each in stored(control, name, "by a handle")).decode()
        assert "GET '/' failed:" in text and "predict() failed:" in text
        assert text.count("KeyError: 'by HTTP'") == text.count("KeyError: 'by a handle'") == 1
