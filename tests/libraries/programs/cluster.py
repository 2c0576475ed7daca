"""What the programs here do to their cluster. They import this as `cluster`."""

import json
import os
import signal
import subprocess
import sys

from tests.support.waiting import wait_until

__all__ = ["kill_node", "never_running", "roost_json", "wait_until"]


def roost_json(*words):
    """Run a `roost` command on the program's cluster, and return its parsed JSON."""
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "roost_cli", *words, "--json"])
    )


def never_running():
    """Return the entries of `roost why` for the work that can never run."""
    # The command fails if there is any.
    why = subprocess.run([sys.executable, "-m", "roost_cli", "why", "--json"], capture_output=True)
    return [each for each in json.loads(why.stdout)["waiting"] if each["outlook"] == "never"]


def kill_node(node_id):
    """Kill a node's raylet, as the loss of its machine would. Its workers end with it."""
    (pid,) = (node["pid"] for node in roost_json("status")["nodes"] if node["id"] == node_id)
    os.kill(pid, signal.SIGKILL)
