"""Roost's clusters, started with the commands that a user would type."""

import json
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import roost

_ROOST = (sys.executable, "-m", "roost_cli")


def start_fixed(offers):
    """Start a zero-CPU head and a node for each offer. Return each raylet's pid by node id.

    The nodes join by hand, so no provider sees them end.
    """
    _up({})
    for offer in offers:
        subprocess.Popen([*_ROOST, "raylet", f"--resources={json.dumps(offer)}"])
    while len(roost.nodes()) <= len(offers):
        time.sleep(0.05)
    status = json.loads(subprocess.check_output([*_ROOST, "status", "--json"]))
    return {node["id"]: node["pid"] for node in status["nodes"]}


def start_autoscaled(node_types):
    _up({name: {"resources": offer, "max_workers": 1} for name, offer in node_types.items()})


def launch_times():
    """Return when each launch call returned. Ray's times are taken earlier, as the call begins."""
    lines = Path("home/logs/autoscaler.log").read_text().splitlines()
    entries = (json.loads(line) for line in lines if line.startswith("{"))
    launches = (entry for entry in entries if entry["event"] == "launched")
    return [datetime.fromisoformat(entry["timestamp"]).timestamp() for entry in launches]


def _up(node_types):
    file = {
        "cluster_name": "bench",
        "max_workers": len(node_types),
        "head_node_type": "head",
        "available_node_types": {"head": {"resources": {"CPU": 0}}, **node_types},
    }
    Path("cluster.yaml").write_text(json.dumps(file))
    subprocess.run([*_ROOST, "up", "cluster.yaml", "--no-dashboard"], check=True)
    roost.init("auto")
