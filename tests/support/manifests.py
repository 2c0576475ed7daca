"""Builds KubeRay RayCluster manifests as dicts, for the tests of the Kubernetes provider."""

import json

from roost.config.files.cluster import read_cluster

# A set-up command that never ends, for a pod that must stay up with no cluster to join.
IDLE = {"command": ["/bin/sh", "-c", "exec sleep 600"]}


def group(name, cpu="1", container=None, pod=None, limits=None, **fields):
    resources = {"limits": {"cpu": cpu} | (limits or {})}
    first = {"name": "ray-worker", "image": "roost", "resources": resources} | (container or {})
    template = {"spec": {"containers": [first]} | (pod or {})}
    return {"groupName": name, "maxReplicas": 5, "template": template} | fields


def manifest(*groups, metadata=None, **fields):
    head = {"template": group("head")["template"], "rayStartParams": {"num-cpus": "0"}}
    spec = {"enableInTreeAutoscaling": True, "headGroupSpec": head, "workerGroupSpecs": groups}
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": "demo"} | (metadata or {}),
        "spec": spec | fields,
    }


def spec_of(file):
    return read_cluster(json.dumps(file).encode(), "cluster.yaml").spec
