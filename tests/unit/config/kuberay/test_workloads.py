"""Tests what a RayService or RayJob runs by itself."""

import json

import pytest

from roost.core.model.shapes import Shape, Strategy
from roost.core.model.workload import WorkloadGroups, WorkloadTasks
from roost.core.views.preview import preview
from tests.unit.config.kuberay.files import GI, Read, cluster_spec, ray_job, ray_service, workers

ONE_CPU = Shape.parse({"CPU": 1})


def serve(**deployment):
    return Read(ray_service({"name": "Model", **deployment}))


@pytest.mark.parametrize(
    ("deployment", "capacity", "replicas"),
    [
        ({}, None, 1),
        ({"num_replicas": 3}, None, 3),
        ({"num_replicas": "auto"}, None, 1),
        ({"num_replicas": "auto", "autoscaling_config": {"min_replicas": 50}}, None, 50),
        ({"autoscaling_config": {"initial_replicas": 4, "max_replicas": 9}}, None, 4),
        ({"autoscaling_config": {"min_replicas": 0}}, None, 0),
        ({"num_replicas": 5}, 50, 3),
        ({"num_replicas": 5}, 1, 1),
        ({"num_replicas": 5}, 0, 0),
    ],
)
def test_the_replicas_that_a_deployment_starts_with(deployment, capacity, replicas):
    found = Read(ray_service({"name": "Model", **deployment}, target_capacity=capacity)).says()
    assert found.cluster.workload == (WorkloadTasks("app/Model", ONE_CPU, replicas),) * bool(
        replicas
    )


def test_actor_options_make_the_shape():
    options = {"num_cpus": 0, "num_gpus": 0.5, "memory": GI, "resources": {"a": 2}}
    options |= {"accelerator_type": "L4", "label_selector": {"zone": "in(a,b)"}}
    (entry,) = serve(ray_actor_options=options).cluster.workload
    amounts = {"GPU": 0.5, "memory": GI, "a": 2, "accelerator_type:L4": 0.001}
    assert entry.shape == Shape.parse(amounts, {"zone": "in(a,b)"})


def test_a_replica_is_planned_and_deployed_with_its_fallbacks():
    fallbacks = [{"label_selector": {"rack": 2}}, {"label_selector": {}}]
    options = {"label_selector": {"rack": 1}, "fallback_strategy": fallbacks}
    found = serve(ray_actor_options=options).says()
    assert preview(found.spec, found.cluster.workload).launch == {}
    deployed = found.cluster.serve.applications[0].overrides["Model"]["ray_actor_options"]
    assert deployed["fallback_strategy"][0] == {"label_selector": {"rack": "2"}}
    both = serve(ray_actor_options=options, placement_group_bundles=[{"CPU": 1}])
    assert any("fallback_strategy beside" in text for text in both.said())


def test_bundles_make_one_group_for_each_replica():
    bundles = [{"CPU": 1}, {"CPU": 4}]
    found = serve(num_replicas=2, placement_group_bundles=bundles).says()
    shapes = tuple(map(Shape.parse, bundles))
    assert found.cluster.workload == (WorkloadGroups("app/Model", shapes, Strategy.PACK, 2),)


@pytest.mark.parametrize(
    ("keys", "zones"),
    [
        ({"ray_actor_options": {"label_selector": {"zone": "a"}}}, ["a", None]),
        ({"placement_group_bundle_label_selector": [{"zone": "a"}]}, ["a", "a"]),
        ({"placement_group_bundle_label_selector": [{}, {"zone": "b"}]}, [None, "b"]),
    ],
)
def test_selectors_bind_their_own_bundles(keys, zones):
    (entry,) = serve(placement_group_bundles=[{"CPU": 1}] * 2, **keys).cluster.workload
    assert [bundle.selector_text().get("zone") for bundle in entry.bundles] == zones


@pytest.mark.parametrize("cpus", [0, 0.5])
@pytest.mark.parametrize(("replicas", "per_node", "workers"), [(3, 1, 2), (2, 2, 0), (5, 2, 2)])
def test_max_replicas_per_node_is_planned(replicas, per_node, workers, cpus):
    options = {"max_replicas_per_node": per_node, "ray_actor_options": {"num_cpus": cpus}}
    found = serve(num_replicas=replicas, **options).says()
    planned = preview(found.spec, found.cluster.workload)
    assert (sum(planned.launch.values()), planned.waiting) == (workers, [])


@pytest.mark.parametrize(
    ("deployment", "finding"),
    [
        ({"ray_actor_options": {"num_cpus": 9}}, "error | name: Model | ...fits no node type"),
        (
            {"ray_actor_options": {"num_gpus": 1}, "autoscaling_config": {"min_replicas": 0}},
            "error | name: Model | ...fits no node type",
        ),
        (
            {
                "placement_group_bundles": [{"CPU": 5}] * 2,
                "placement_group_strategy": "STRICT_PACK",
            },
            "error | name: Model | ...fits no node type",
        ),
        (
            {"ray_actor_options": {"accelerator_type": "L4"}},
            "warning...Declare accelerator_type:L4",
        ),
        (
            {"placement_group_bundles": [{"CPU": 1}], "ray_actor_options": {"num_cpus": 2}},
            "error | placement_group_bundles: | ...bundle 0",
        ),
        (
            {"placement_group_bundles": [{"CPU": 1}], "max_replicas_per_node": 1},
            "error | max_replicas_per_node: 1 | ...Serve refuses",
        ),
        ({"num_replicas": 2, "autoscaling_config": {"max_replicas": 3}}, "error | num_replicas: 2"),
        (
            {"autoscaling_config": {"min_replicas": 2}},
            "error | min_replicas: 2 | ...max_replicas (1)",
        ),
        ({"num_cpus": 2}, "warning | num_cpus: 2 | ...under ray_actor_options"),
        ({"ray_actor_options": {"num_gpu": 1}}, "warning | num_gpu: 1 | ...Rename it to num_gpus"),
        ({"ray_actor_options": {"runtime_env": {"uv": ["a"]}}}, "warning | uv: | ...installs"),
    ],
)
def test_findings_point_at_the_files_own_lines(deployment, finding):
    serve(**deployment).says(finding)


def test_a_replica_may_ask_for_memory_that_its_group_will_detect():
    serve(ray_actor_options={"memory": GI}).says()


def test_replicas_beyond_the_cluster_are_told_in_kuberays_words():
    fixed = cluster_spec(workers(replicas=1), autoscaling=False)
    found = Read(ray_service({"name": "Model", "num_replicas": 5}, cluster=fixed))
    found.says("warning | name: Model | ...would wait (3 of 5)...Raise replicas")


def test_an_application_without_deployments_is_unknowable():
    assert Read(ray_service()).says("warning | name: app | ...its code").cluster.workload == ()


def test_a_string_on_one_line_has_its_findings_there():
    file = ray_service({"name": "Model"}, application={"runtime_env": {"pip": ["a"]}})
    Read(json.dumps(file, indent=1)).says('warning | "serveConfigV2": ...installs the pip list')


def test_a_job_runs_its_entrypoint():
    asks = {"entrypointNumCpus": 2, "entrypointNumGpus": 0.5, "entrypointResources": '{"a": 1}'}
    big = cluster_spec(workers(resources={"CPU": "2", "GPU": "1", "a": "1"}))
    shape = Shape.parse({"CPU": 2, "GPU": 0.5, "a": 1})
    assert Read(ray_job(big, **asks)).says().cluster.workload == (
        WorkloadTasks("entrypoint", shape),
    )
    Read(ray_job(**asks)).says("error | entrypointNumCpus: 2 | the job's entrypoint fits no")


def test_an_entrypoint_that_asks_for_nothing_runs_on_the_head():
    found = Read(ray_job(cluster_spec(workers()))).says()
    planned = preview(found.spec, found.cluster.workload)
    assert (planned.launch, planned.waiting) == ({}, [])


def test_a_conda_environment_that_is_already_there_installs_nothing():
    Read(ray_job(runtimeEnvYAML="conda: base")).says()
    Read(ray_job(runtimeEnvYAML="conda: {dependencies: [a]}")).says("installs the conda list")


def test_a_cap_that_keeps_a_replica_out_is_named_with_its_new_value():
    cluster = cluster_spec(workers(limits={"cpu": 8}, maxReplicas=2))
    spread = {"num_replicas": 3, "max_replicas_per_node": 1, "ray_actor_options": {"num_cpus": 2}}
    found = Read(ray_service({"name": "Model", **spread}, cluster=cluster))
    found.says("warning | name: Model | ...raise maxReplicas of w to 3")


def test_what_is_deployed_is_read_as_the_plan_reads_it():
    actor = {"num_cpus": "0.5", "memory": "1e9", "label_selector": {"v": 1.5}, "num_cpu": 9}
    actor["runtime_env"] = {"env_vars": {"N": 1, "ON": True}}
    scaling = {"min_replicas": "2", "max_replicas": 3, "upscale_delay_s": 0.5}
    deployment = {"name": "Model", "ray_actor_options": actor, "autoscaling_config": scaling}
    deployment |= {"user_config": {"a": [1, "2"]}, "logging_config": {"log_level": "INFO"}}
    file = ray_service(deployment, target_capacity=50, http_options={"port": 81})
    config = Read(file).cluster.serve
    ((name, _, route_prefix, _, _, overrides),) = config.applications
    assert (name, route_prefix) == ("app", "/")
    assert (config.target_capacity, config.http_options) == (50, {"port": 81})
    assert overrides["Model"] == {
        "user_config": {"a": [1, "2"]},
        "autoscaling_config": {"min_replicas": 2, "max_replicas": 3, "upscale_delay_s": 0.5},
        "ray_actor_options": {
            "num_cpus": 0.5,
            "memory": 10**9,
            "label_selector": {"v": "1.5"},
            "runtime_env": {"env_vars": {"N": "1", "ON": "true"}},
        },
    }
    assert ["logging_config" in finding.message for finding in config.ignored_keys] == [True]


@pytest.mark.parametrize(
    ("second", "findings"),
    [
        ({"name": "b"}, ["warning | ...a and b both have the route /"]),
        ({"name": "b", "route_prefix": None}, []),
        ({"name": "a", "route_prefix": "/b"}, ["warning | ...is also called a"]),
    ],
)
def test_applications_that_clash_draw_a_warning(second, findings):
    file = ray_service()
    applications = [
        {"import_path": "m:app", "deployments": [{"name": f"D{index}"}], **keys}
        for index, keys in enumerate(({"name": "a"}, second))
    ]
    file["spec"]["serveConfigV2"] = json.dumps({"applications": applications})
    Read(file).says(*findings)
