"""The cluster file and the waits that the tests of whole clusters on a cloud share."""

import contextlib

import psutil

from tests.infra.ec2.constants import IMAGE, REGION, ZONES
from tests.support.waiting import wait_until

UP = ("--yes", "--host", "127.0.0.1")
MACHINE = {"InstanceType": "m5.large", "ImageId": IMAGE}
TIMEOUT_S = 90


def cluster_file(types, **top):
    return {
        "provider": {"type": "aws", "region": REGION, "availability_zone": ",".join(ZONES)},
        "max_workers": 8,
        "head_node_type": "head",
        "available_node_types": {"head": {"resources": {"CPU": 0}}} | types,
    } | top


def eventually(condition):
    return wait_until(condition, TIMEOUT_S, interval_s=0.3)


def failing(cluster):
    """Return what `roost why` says, if that is a failed launch."""

    def entries():
        return [e for e in cluster.json("why")["waiting"] if e["reason"] == "LAUNCH_FAILING"]

    return eventually(entries)[0]["detail"]


def signal_the_head(cluster, number):
    """Signal the head's processes, the oldest first, so that the supervisor restarts none."""
    for process in sorted(cluster.processes(), key=psutil.Process.create_time):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
