"""The process provider, as two autoscalers at once use it."""

import asyncio
import sys
import threading

import pytest

from roost.bus.home import LOOPBACK, Home
from roost.core.scaling.reconcile import Presence
from roost.core.spec import NodeType
from roost_autoscaler.providers.process import ProcessProvider
from tests.support.waiting import wait_until


def test_of_two_that_launch_an_instance_at_once_only_one_starts_it(tmp_path):
    starts, both_saw_no_record = tmp_path / "starts", threading.Barrier(2)

    class Racing(ProcessProvider):
        def _command(self, instance_id, node_type):
            both_saw_no_record.wait(30)
            return [sys.executable, "-c", f"open({str(starts)!r}, 'a').write('x')"]

    providers = [Racing(Home(tmp_path), LOOPBACK) for _ in range(2)]
    launches = [each.launch("w-1", NodeType("w")) for each in providers]
    threads = [threading.Thread(target=asyncio.run, args=[launch]) for launch in launches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for each in providers:
        wait_until(lambda p=each: asyncio.run(p.instances())["w-1"].presence is Presence.EXITED)
        assert starts.read_text() == "x"
    for each in providers:
        asyncio.run(each.terminate("w-1"))
    assert not list((tmp_path / "instances").iterdir())


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"pid": -1, "started": 1}'])
async def test_a_damaged_record_reads_as_an_instance_that_has_exited(tmp_path, content):
    home = Home(tmp_path)
    (home.folder("instances") / "w-1.json").write_text(content)
    assert (await ProcessProvider(home, LOOPBACK).instances())["w-1"].presence is Presence.EXITED
