"""Sets a cluster's wall clocks and drops a raylet's packets. The machine itself is not touched."""

import os
import signal
from pathlib import Path


class Tampering:
    """It acts on the services that were started with `env`."""

    def __init__(self, folder):
        self._folder = folder
        site = Path(__file__).with_name("tampered")
        self.env = {"PYTHONPATH": str(site), "TEST_TAMPERING": str(folder)}
        self.set_clock(0)

    def set_clock(self, offset_s, pid=None):
        """To the true time and this much more: for one service, or for all that have no own."""
        self._write("clock" if pid is None else f"clock-{pid}", offset_s)
        if pid is None:
            self.offset_s = offset_s

    def cut_off(self, node):
        """Its raylet still reaches Redis and the GCS, and nothing reaches it until it ends."""
        self._write(f"port-{node.pid}", node.address.rpartition(":")[2])
        os.kill(node.pid, signal.SIGUSR1)

    def _write(self, name, value):
        draft = self._folder / "draft"
        draft.write_text(str(value))
        draft.replace(self._folder / name)
