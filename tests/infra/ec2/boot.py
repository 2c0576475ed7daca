"""Boots each instance of the cloud as a local process, and ends it when it powers itself off."""

import shutil
import tempfile
import threading
from pathlib import Path

from tests.support.ec2_machine import Machine


class Boot:
    """The machines that run the user data of one test's instances."""

    def __init__(self, cloud):
        self._cloud, self.machines = cloud, {}
        # Short, for the path of a raylet's unix socket.
        self._folder = Path(tempfile.mkdtemp(prefix="ec2-"))
        self._watchers = []

    def start(self, ec2_id, user_data):
        self.machines[ec2_id] = Machine(self._folder / str(len(self.machines)), user_data)
        self._watchers.append(threading.Thread(target=self._watch, args=[ec2_id]))
        self._watchers[-1].start()

    def pull_the_plug(self, ec2_id):
        if machine := self.machines.get(ec2_id):
            machine.pull_the_plug()

    def close(self):
        for ec2_id, machine in self.machines.items():
            self.pull_the_plug(ec2_id)
            # pytest shows this only when the test has failed.
            print(f"--- console of {ec2_id}\n{machine.console[-2000:]}")
        for watcher in self._watchers:
            watcher.join()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, ec2_id):
        machine = self.machines[ec2_id]
        machine.process.wait()
        if machine.powered_off:
            machine.pull_the_plug()
            self._cloud.consoles[ec2_id] = machine.console
            self._cloud.end(ec2_id, "Client.InstanceInitiatedShutdown", "Instance shut down")
