"""Tests the process provider, whose instances are local raylets."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

from roost.core.autoscale.reconcile import Presence
from roost.core.model.spec import NO_FILE, NodeType
from roost.state_dir.folder import LOOPBACK, StateDir
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext
from roost_autoscaler.providers.process import ProcessProvider
from tests.support.providers.contract import ProviderContract, Rig
from tests.support.waiting import wait_until


def site_in(folder):
    return ProviderContext(StateDir(folder), folder.name, LOOPBACK)


class TestContract(ProviderContract):
    @pytest.fixture
    def rig(self, tmp_path):
        class Waiting(ProcessProvider):
            def _command(self, launch):
                return [sys.executable, "-c", "import signal; signal.pause()"]

        async def crash(instance_id):
            record = tmp_path / "ours" / "instances" / f"{instance_id}.json"
            os.kill(json.loads(record.read_text())["pid"], signal.SIGKILL)

        def writes_a_log_of_ours(process):
            with contextlib.suppress(FileNotFoundError):
                return (
                    Path(f"/proc/{process.pid}/fd/1").readlink().is_relative_to(tmp_path / "ours")
                )
            return False

        def count():
            # Command lines would not do, as a process has none in the middle of an exec.
            return sum(map(writes_a_log_of_ours, psutil.Process().children()))

        def provider(name):
            return Waiting(site_in(tmp_path / name), NO_FILE)

        return Rig(provider, NodeType("w"), crash, count)


def test_of_two_that_launch_an_instance_at_once_only_one_starts_it(tmp_path):
    starts, both_saw_no_record = tmp_path / "starts", threading.Barrier(2)

    class Racing(ProcessProvider):
        def _command(self, launch):
            both_saw_no_record.wait(30)
            return [sys.executable, "-c", f"open({str(starts)!r}, 'a').write('x')"]

    providers = [Racing(site_in(tmp_path), NO_FILE) for _ in range(2)]
    launches = [each.launch(LaunchRequest("w-1", NodeType("w"), "w-1")) for each in providers]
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
    state_dir = StateDir(tmp_path)
    (state_dir.folder("instances") / "w-1.json").write_text(content)
    provider = ProcessProvider(site_in(tmp_path), NO_FILE)
    assert (await provider.instances())["w-1"].presence is Presence.EXITED
