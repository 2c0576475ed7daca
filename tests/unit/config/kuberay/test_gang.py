"""Tests that a gang's members and resources come from the same counts."""

from hypothesis import given, settings
from hypothesis import strategies as st

from roost.core.model.gang import gang_of
from roost.core.model.quantities import ONE, to_numbers
from roost.core.model.spec import MAX_WORKERS, ClusterSpec, NodeType
from tests.unit.config.kuberay.files import (
    GI,
    Read,
    cluster_spec,
    container,
    group,
    manifest,
    ray_cluster,
    ray_job,
    workers,
)


def reserved(found):
    gang = found.cluster.gang
    return gang.min_member, to_numbers(gang.min_resources.items())


GROUPS = st.tuples(*[st.integers(0, 5)] * 3, st.integers(1, 4), st.booleans())


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(GROUPS, max_size=4), st.booleans())
def test_members_and_resources_never_disagree(groups, autoscaling):
    types, expected = [NodeType("head")], {"head": (1, 1, 1)}
    for index, (least, spare, replicas, hosts, suspended) in enumerate(groups):
        most, name = least + spare, f"g{index}"
        counts = (least * hosts, most * hosts, replicas * hosts)
        types.append(NodeType(name, {}, {}, *counts, hosts, suspended))
        clamped = sorted(counts)[1]
        expected[name] = (0, 0, 0) if suspended else (*counts[:2], clamped)
    spec = ClusterSpec("c", "head", tuple(types), MAX_WORKERS, autoscaling)
    # Every pod asks for one `pods`, and one of a resource that is its group's alone.
    gang = gang_of(spec, {name: {"pods": 1, name: 1} for name in spec.types})
    for index, totals in enumerate((gang.minimum, gang.maximum, gang.desired)):
        assert totals.pods == {name: counts[index] for name, counts in expected.items()}
        counted = {name: pods for name, pods in totals.pods.items() if pods}
        assert totals.resources == counted | {"pods": totals.members}
    chosen = gang.minimum if autoscaling else gang.desired
    assert (gang.min_member, gang.min_resources) == (chosen.members, chosen.resources)


def test_a_pod_reserves_each_request_or_else_the_limit_of_all_its_containers():
    containers = [
        container({"cpu": 2, "memory": "4Gi", "nvidia.com/gpu": 1}, {"cpu": "250m"}),
        container({"memory": "1Gi"}, {"cpu": "100m"}),
    ]
    found = Read(ray_cluster(workers(minReplicas=2, numOfHosts=2, pod={"containers": containers})))
    assert reserved(found.says()) == (5, {"cpu": 2.4, "memory": 20 * GI, "nvidia.com/gpu": 4})
    assert found.cluster.gang.maximum.members == MAX_WORKERS


def test_clamped_replicas_count_in_both_totals():
    raised = Read(ray_cluster(workers(minReplicas=2), autoscaling=False))
    assert reserved(raised) == (3, {"cpu": 3})
    raised.says("warning | minReplicas: 2 | ...count 2...resources for 0 | Set replicas to 2")
    lowered = Read(ray_cluster(workers(replicas=9, maxReplicas=4), autoscaling=False))
    assert reserved(lowered.says("warning | replicas: 9 | ...resources for 9")) == (5, {"cpu": 5})


def test_what_is_suspended_reserves_nothing():
    groups = workers("a", replicas=2), workers("b", replicas=3, suspend=True)
    assert reserved(Read(ray_cluster(*groups, autoscaling=False)).says()) == (3, {"cpu": 3})
    whole = Read(ray_cluster(*groups, autoscaling=False, suspend=True))
    assert reserved(whole.says("warning | suspend: true | ...PodGroup as it was")) == (0, {})


def test_a_submitter_adds_resources_but_is_no_member():
    assert reserved(Read(ray_job())) == (1, {"cpu": 1.5, "memory": 200 * 2**20})
    own = group(limits={"cpu": 2})["template"]
    assert reserved(Read(ray_job(submitterPodTemplate=own))) == (1, {"cpu": 3})
    assert reserved(Read(ray_job(submissionMode="HTTPMode"))) == (1, {"cpu": 1})


def test_what_kuberay_leaves_uncounted_is_named():
    inits = [container({"cpu": 3}), container({"cpu": "500m"})]
    found = Read(ray_cluster(workers(pod={"initContainers": inits, "overhead": {"cpu": "250m"}})))
    found.says("initContainers: | ...{cpu: 2} more", "overhead: | ...{cpu: 0.25} more")
    queued = Read(manifest("RayCluster", cluster_spec(), labels={"volcano.sh/queue-name": "q"}))
    assert queued.says("autoscaler container").cluster.gang.min_resources == {"cpu": ONE}
