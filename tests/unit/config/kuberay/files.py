"""Small manifests, written as YAML so that findings have lines to point at."""

import io

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from roost.config.files.cluster import read_clusters
from roost.core.model.quantities import to_numbers

GI = 2**30


def dump(data):
    text, yaml = io.StringIO(), YAML()
    yaml.width = 1000
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump(data, text)
    return text.getvalue()


def container(limits=None, requests=None, **more):
    resources = {"limits": {"cpu": 1} if limits is None else limits, "requests": requests or {}}
    return {"name": "ray", "image": "example", "resources": resources, **more}


def group(limits=None, requests=None, pod=None, ray=None, params=None, **keys):
    spec = {"containers": [container(limits, requests, **(ray or {}))], **(pod or {})}
    return {**keys, "rayStartParams": params or {}, "template": {"spec": spec}}


def workers(name="w", **keys):
    return {"groupName": name, **group(**keys)}


def cluster_spec(*groups, head=None, autoscaling=True, **keys):
    return {
        "enableInTreeAutoscaling": autoscaling,
        **keys,
        "headGroupSpec": head or group(),
        "workerGroupSpecs": list(groups),
    }


def manifest(kind, spec, name="demo", **metadata):
    metadata = {"name": name, **metadata}
    return {"apiVersion": "ray.io/v1", "kind": kind, "metadata": metadata, "spec": spec}


def ray_cluster(*groups, **keys):
    return manifest("RayCluster", cluster_spec(*groups, **keys))


def ray_job(cluster=None, **keys):
    spec = {"entrypoint": "python job.py", **keys, "rayClusterSpec": cluster or cluster_spec()}
    return manifest("RayJob", spec)


def ray_service(*deployments, cluster=None, application=None, **config):
    applications = [{"name": "app", **(application or {}), "deployments": list(deployments)}]
    spec = {
        "serveConfigV2": LiteralScalarString(dump({**config, "applications": applications})),
        "rayClusterConfig": cluster or cluster_spec(workers(limits={"cpu": 8})),
    }
    return manifest("RayService", spec)


class Read:
    """One file, with the clusters and the findings that reading it gives."""

    def __init__(self, file):
        self.text = file if isinstance(file, str) else dump(file)
        self.clusters, self.findings = read_clusters(self.text.encode(), "c.yaml")

    @property
    def cluster(self):
        (cluster,) = self.clusters
        return cluster

    @property
    def spec(self):
        return self.cluster.spec

    def resources(self, name="w"):
        return to_numbers(self.spec.types[name].resources.items())

    def said(self):
        """Return each finding as one line: its severity, its line's text, message and fix."""
        lines = self.text.splitlines()
        return [
            f"{f.severity} | {lines[f.line - 1].strip(' -')} | {f.message} | {f.fix}"
            for f in self.findings
        ]

    def says(self, *patterns):
        """Assert that the findings are just these, in order. `...` stands for any text."""
        said = self.said()
        assert len(said) == len(patterns), said
        for text, pattern in zip(said, patterns, strict=True):
            rest = text
            for part in pattern.split("..."):
                _, found, rest = rest.partition(part) if part else ("", True, rest)
                assert found, f"{part!r} is not in {text!r}"
        return self
