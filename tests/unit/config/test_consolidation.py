"""Tests the settings of consolidation, in each form of cluster file."""

import pytest

from roost.config.errors import Unreadable
from roost.config.files.cluster import read_clusters
from roost.core.model.quantities import ONE
from roost.core.model.spec import ClusterSpec, ConsolidationSpec

LAUNCHER = "available_node_types: {head: {resources: {CPU: 1}}}\n"
MANIFEST = """
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: c, annotations: {roost.io/consolidation: "false"}}
spec: {headGroupSpec: {template: {spec: {containers: [{name: ray}]}}}}
"""
OFF = ConsolidationSpec(enabled=False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (LAUNCHER, ConsolidationSpec()),
        (LAUNCHER + "metadata: notes", ConsolidationSpec()),
        (LAUNCHER + "consolidation: false", OFF),
        (LAUNCHER + "metadata: {consolidation: {enabled: false}}", OFF),
        (
            LAUNCHER + "consolidation: {max_nodes: 2, after_s: 0, min_saving: 0.25}",
            ConsolidationSpec(True, 2, 0, ONE // 4),
        ),
        (MANIFEST, OFF),
    ],
)
def test_the_settings_are_read_and_stored(text, expected):
    (cluster,), findings = read_clusters(text.encode(), "c.yaml")
    assert ClusterSpec.from_proto(cluster.spec.to_proto()).consolidation == expected
    assert not [each for each in findings if "consolidation" in each.message]


def test_a_spec_that_was_stored_without_them_has_the_defaults():
    stored = read_clusters(MANIFEST.encode(), "c.yaml").clusters[0].spec.to_proto()
    stored.ClearField("consolidation")
    assert ClusterSpec.from_proto(stored).consolidation == ConsolidationSpec()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("sometimes", "consolidation"),
        ("[1]", "consolidation"),
        ("{max_node: 2}", "max_node is not a known key"),
        ("{max_nodes: 0}", "at least 1"),
        ("{min_saving: 10}", "from 0 to 1"),
        ("{after_s: -1}", "cannot be negative"),
    ],
)
def test_a_bad_setting_is_refused_with_its_line(value, words):
    with pytest.raises(Unreadable, match=f"c.yaml:2.*{words}"):
        read_clusters(f"{LAUNCHER}consolidation: {value}".encode(), "c.yaml")
