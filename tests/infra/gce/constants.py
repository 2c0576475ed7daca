"""Names that the fake Compute Engine and its tests share. Importing them needs no library."""

PROJECT = "made-up"
REGION = "us-west1"
ZONES = ("us-west1-a", "us-west1-b")
IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cpu"
SUBNETWORK = f"projects/{PROJECT}/regions/{REGION}/subnetworks/default"
GPU = "nvidia-tesla-t4"
SOLD_OUT = ("InsertInstance", 503, "ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS")
MACHINE = {
    "machineType": "n1-standard-2",
    "disks": [{"boot": True, "initializeParams": {"diskSizeGb": 50, "sourceImage": IMAGE}}],
}


def cluster_file(types, settings=None, **top):
    place = {"region": REGION, "availability_zone": ",".join(ZONES), "project_id": PROJECT}
    return {
        "provider": {"type": "gcp"} | place | (settings or {}),
        "max_workers": 8,
        "head_node_type": "ray_head_default",
        "available_node_types": {"ray_head_default": {"resources": {"CPU": 0}}} | types,
    } | top
