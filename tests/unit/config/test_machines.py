"""Tests how a cloud's machine type fills in a node type's resources."""

import pytest

from roost.config.files.cluster import read_clusters
from roost.core.model.quantities import ONE

GIB = 2**30
CONFIG_LINE = 5


def read(node_config, resources="{}", extra=""):
    content = f"""\
available_node_types:
  head: {{resources: {{CPU: 0}}}}
  worker:
    resources: {resources}
    node_config: {node_config}
    {extra}
"""
    (cluster,), findings = read_clusters(content.encode(), "c.yaml")
    resources = cluster.spec.types["worker"].resources
    return {name: units / ONE for name, units in resources.items()}, findings


def azure(size):
    return f"{{azure_arm_parameters: {{vmSize: {size}}}}}"


def gpus(count, model):
    return {"GPU": count, f"accelerator_type:{model}": 1}


@pytest.mark.parametrize(
    ("node_config", "cpus", "gib", "others"),
    [
        ("{InstanceType: m5.large}", 2, 8, {}),
        ("{InstanceType: g4dn.12xlarge}", 48, 192, gpus(4, "T4")),
        ("{InstanceType: p2.xlarge}", 4, 61, gpus(1, "K80")),
        (
            "{InstanceType: inf2.24xlarge}",
            96,
            384,
            {"neuron_cores": 12, "accelerator_type:aws-neuron-core": 1},
        ),
        ("{machineType: n1-standard-2}", 2, 7.5, {}),
        ("{machineType: zones/z/machineTypes/e2-highmem-4}", 4, 32, {}),
        ("{machineType: n2-highmem-128}", 128, 864, {}),
        ("{machineType: c3-standard-8-lssd}", 8, 32, {}),
        ("{machineType: n2-custom-6-20480}", 6, 20, {}),
        ("{machineType: g2-standard-48}", 48, 192, gpus(4, "L4")),
        (
            "{machineType: n1-standard-8, guestAccelerators: "
            "[{acceleratorType: p/acceleratorTypes/nvidia-tesla-t4, acceleratorCount: 2}]}",
            8,
            30,
            gpus(2, "T4"),
        ),
        (
            "{acceleratorType: v6e-8}",
            180,
            1440,
            {"TPU": 8, "TPU-v6e-8-head": 1, "accelerator_type:TPU-V6E": 1},
        ),
        (
            "{acceleratorConfig: {type: V4, topology: 2x2x1}}",
            240,
            400,
            {"TPU": 4, "TPU-v4-8-head": 1, "accelerator_type:TPU-V4": 1},
        ),
        (azure("Standard_D2s_v3"), 2, 8, {}),
        (azure("Standard_D16lds_v5"), 16, 32, {}),
        (azure("Standard_E20ads_v5"), 20, 160, {}),
        (azure("Standard_F72s_v2"), 72, 144, {}),
        (azure("standard_nc64as_t4_v3"), 64, 440, gpus(4, "T4")),
    ],
)
def test_an_instance_type_fills_in_resources(node_config, cpus, gib, others):
    memory = int(gib * GIB) * 7 // 10
    assert read(node_config) == ({"CPU": cpus, "memory": memory, **others}, [])


def test_written_values_win_and_so_does_zero():
    resources, findings = read("{InstanceType: p3.2xlarge}", "{CPU: 3, GPU: 0, memory: 0, a: 1}")
    assert (resources, findings) == ({"CPU": 3, "a": 1, "accelerator_type:V100": 1}, [])


def test_the_heads_memory_is_not_filled_in():
    content = b"available_node_types: {head: {node_config: {InstanceType: m5.large}}}"
    (cluster,), _ = read_clusters(content, "c.yaml")
    assert cluster.spec.types["head"].resources == {"CPU": 2 * ONE}


@pytest.mark.parametrize(
    ("node_config", "fix"),
    [
        ("{InstanceType: m5.lage}", "If you meant m5.large"),
        ("{machineType: n1-standard-3}", "under resources"),
        ("{machineType: n2-highcpu-128}", "under resources"),
        ("{acceleratorType: v4-7}", "under resources"),
        ("{acceleratorConfig: {type: V4, topology: big}}", "under resources"),
        (azure("Standard_D3_v2"), "under resources"),
        (azure("Standard_D2_v2"), "under resources"),
    ],
)
def test_an_unknown_type_is_an_error_that_its_own_fix_clears(node_config, fix):
    resources, (finding,) = read(node_config)
    assert (resources, finding.severity, finding.line) == ({}, "error", CONFIG_LINE)
    assert fix in finding.fix
    assert [found.severity for found in read(node_config, "{CPU: 8}")[1]] == ["warning"]
    assert read(node_config, "{CPU: 8, memory: 32Gi}")[1] == []


def test_more_gpus_than_the_machine_has_draw_a_warning():
    resources, (finding,) = read("{InstanceType: g5.xlarge}", "{GPU: 4}")
    assert resources["GPU"] == 4
    assert finding.message.endswith("is more than g5.xlarge has: 1")


def test_a_slice_counts_as_one_worker_until_its_hosts_are_written():
    resources, (finding,) = read("{acceleratorType: v4-16}")
    assert (resources["TPU"], resources["TPU-v4-16-head"]) == (4, 1)
    assert "add hosts: 2" in finding.fix
    assert read("{acceleratorType: v4-16}", extra="hosts: 2")[1] == []


def test_attached_gpus_count_on_a_machine_type_that_is_not_known():
    gpus = "guestAccelerators: [{acceleratorType: nvidia-l4, acceleratorCount: 2}]"
    resources, findings = read(f"{{machineType: x9-new-4, {gpus}}}", "{CPU: 4, memory: 1Gi}")
    assert (resources, findings) == (
        {"CPU": 4, "GPU": 2, "accelerator_type:L4": 1, "memory": GIB},
        [],
    )


@pytest.mark.parametrize(
    ("node_config", "extra", "fix"),
    [
        ("{instanceType: g5.xlarge}", "", "Rename it to InstanceType."),
        ("{machine_type: n1-standard-4}", "", "Rename it to machineType."),
        ("{}", "InstanceType: g5.xlarge", "Move it under node_config."),
    ],
)
def test_an_instance_type_under_the_wrong_key_is_named(node_config, extra, fix):
    assert [finding.fix for finding in read(node_config, "{CPU: 4}", extra)[1]] == [fix]


def test_a_clouds_other_keys_draw_no_warning():
    others = "InstanceMarketOptions: {}, InstanceName: a, IamInstanceProfile: {}, ImageId: a"
    assert read(f"{{InstanceType: m5.large, {others}}}")[1] == []
