"""Tests reading queues, and the warning about guarantees that the caps cannot meet."""

import pytest

from roost.config.errors import Unreadable
from roost.config.files.cluster import read_clusters
from roost.config.files.queues import Queues
from roost.core.model.quantities import ONE
from roost.core.model.spec import ClusterSpec, QueueSpec

CLUSTER = """\
max_workers: 3
available_node_types:
  head: {resources: {CPU: 2}}
  small: {resources: {CPU: 4, GPU: 1}}
  large: {resources: {CPU: 4, GPU: 4}, max_workers: 2}
queues:
"""


def read(*lines):
    return read_clusters((CLUSTER + "".join(f"  {x}\n" for x in lines)).encode(), "c.yaml")


def test_queues_reach_the_spec_and_default_always_exists():
    (cluster,), findings = read("a: {guaranteed: {GPU: 9}, weight: 0.5}", "b: {limit: {GPU: 0}}")
    assert findings == []
    assert list(ClusterSpec.from_proto(cluster.spec.to_proto()).queue_specs.values()) == [
        QueueSpec("default"),
        QueueSpec("a", {"GPU": 9 * ONE}, weight=ONE // 2),
        QueueSpec("b", limit={"GPU": 0}),
    ]


def test_guarantees_that_add_up_to_more_than_the_caps_allow_are_found():
    (finding,) = read("a: {guaranteed: {GPU: 8}}", "b: {guaranteed: {GPU: 2}}").findings
    assert finding.line == 8
    assert finding.message.endswith("guaranteed to a and b, but the cluster can have at most 9")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("a: {weight: 0}", "weight must be above 0"),
        ("a: {limits: {GPU: 1}}", "queues.a.limits is not a known key"),
        ("a: {limit: 4}", "must be a mapping"),
        ("a: {guaranteed: {GPU: 2}, limit: {GPU: 1}}", "is guaranteed than its limit"),
        ("a/b: {}", "cannot name a queue"),
    ],
)
def test_a_bad_queue_is_refused_with_its_line(line, problem):
    with pytest.raises(Unreadable, match=f"c.yaml:7: .*{problem}"):
        read(line)


def test_a_file_of_queues_has_them_under_the_same_key():
    assert Queues.read(b"queues: {a: }", "q.yaml").specs == (QueueSpec("a"),)
    with pytest.raises(Unreadable, match="queues is missing"):
        Queues.read(b"a: 2", "q.yaml")
    with pytest.raises(Unreadable, match=r"q.yaml:2: b looks like a queue"):
        Queues.read(b"queues: {a: }\nb: {limit: {GPU: 2}}", "q.yaml")


def test_guarantees_that_the_caps_allow_only_one_at_a_time_are_found():
    def findings(tpus):
        file = CLUSTER.replace("  small", "  tpu: {resources: {TPU: 4}}\n  small")
        file += f"  a: {{guaranteed: {{GPU: 8}}}}\n  b: {{guaranteed: {{TPU: {tpus}}}}}"
        return [each.message for each in read_clusters(file.encode(), "c.yaml").findings]

    assert findings(tpus=4) == []
    assert findings(tpus=5) == [
        "8 of GPU and 5 of TPU are guaranteed, but no mix of workers has it all"
    ]


def test_a_limit_on_a_resource_that_no_node_has_is_found():
    (finding,) = read("a: {limit: {A100: 2, memory: 8Gi}}").findings
    assert finding.message == "queues.a.limit.A100 limits nothing, as no node type has A100"


def test_the_times_of_preemption_reach_the_spec():
    (cluster,), findings = read("a: {}\npreemption: {grace_s: 0.5, min_runtime_s: 0}")
    spec = ClusterSpec.from_proto(cluster.spec.to_proto())
    assert (findings, spec.preemption_grace_ms, spec.min_runtime_ms) == ([], 500, 0)
