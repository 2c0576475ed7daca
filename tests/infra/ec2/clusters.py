"""The cluster file and the wait that the tests of whole clusters on EC2 share."""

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
