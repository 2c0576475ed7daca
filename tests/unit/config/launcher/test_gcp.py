"""Tests what is read from a launcher file for Google Cloud, and the warnings about it."""

import pytest

from roost.config.files.cluster import read_clusters

FILE = """
provider: {{type: gcp, region: us-west1, {provider}}}
available_node_types:
  ray_head_default: {{resources: {{CPU: 0}}}}
  w: {{node_config: {{{config}}}}}
"""
MACHINE = "machineType: n1-standard-2, "


def read(provider="", config=MACHINE):
    [cluster], findings = read_clusters(FILE.format(provider=provider, config=config).encode(), "c")
    return cluster.spec, [finding.message for finding in findings]


def test_credentials_in_the_file_are_not_passed_on():
    spec, findings = read(provider="gcp_credentials: {type: service_account, credentials: hush}")
    assert "hush" not in repr((spec, findings))
    assert findings == ["provider.gcp_credentials has no effect under Roost"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"provider": "projectid: a"}, "projectid is not a known key"),
        ({"provider": "cache_stopped_nodes: true"}, "cache_stopped_nodes has no effect"),
        ({"config": "acceleratorType: v4-8"}, "asks for a TPU VM"),
        ({"config": MACHINE + "deletionProtection: true"}, "deletionProtection has no effect"),
        ({"config": MACHINE + "scheduling: [{instanceTerminationAction: STOP}]"}, "has no effect"),
        ({"config": MACHINE + "name: mine"}, "name has no effect"),
    ],
)
def test_what_roost_would_not_do_draws_a_warning(change, words):
    [message] = read(**change)[1]
    assert words in message
