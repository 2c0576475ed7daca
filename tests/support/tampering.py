"""Sets a cluster's wall clocks and drops a raylet's packets, without touching the machine's own.

The test writes files here, and `tampered/sitecustomize.py` acts on them inside each service.
"""

import os
import signal
from pathlib import Path


class Tampering:
    """Controls the services that were started with this object's `env`."""

    def __init__(self, folder):
        self._folder = folder
        site = Path(__file__).with_name("tampered")
        self.env = {"PYTHONPATH": str(site), "TEST_TAMPERING": str(folder)}
        self.set_clock(0)

    def set_clock(self, offset_s, pid=None):
        """Set a wall clock to the true time plus `offset_s`.

        With a `pid` it is that service's clock, and otherwise that of every service not set by its
        pid.
        """
        self._write("clock" if pid is None else f"clock-{pid}", offset_s)
        if pid is None:
            self.offset_s = offset_s

    def cut_off(self, node):
        """Drop every packet to the node's port until its raylet ends.

        The raylet can still reach Redis and the GCS.
        """
        self._write(f"port-{node.pid}", node.address.rpartition(":")[2])
        os.kill(node.pid, signal.SIGUSR1)

    def _write(self, name, value):
        draft = self._folder / "draft"
        draft.write_text(str(value))
        draft.replace(self._folder / name)
