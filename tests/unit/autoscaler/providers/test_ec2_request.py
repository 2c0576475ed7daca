"""Tests how a launcher file becomes a RunInstances request, and the warnings on the way."""

import pytest

from roost.config.files.cluster import read_clusters
from roost.config.launcher.setup import give_up_after_s, split_node_config
from roost.core.model.errors import InvalidInput
from roost_autoscaler.providers.ec2.inventory import LIST_LAG_S, Inventory
from roost_autoscaler.providers.ec2.request import (
    INSTANCE_TAG,
    MachineConfig,
    checked,
    in_subnet,
    run_parameters,
)

FILE = """
provider: {{type: aws, region: us-west-2, {provider}}}
head_node_type: head
{top}
available_node_types:
  head: {{resources: {{CPU: 0}}}}
  w:
    node_config: {{InstanceType: m5.large, ImageId: ami-1, {config}}}
    {worker}
"""
SPOT = "InstanceMarketOptions: {MarketType: spot, SpotOptions: {%s}}"


def read(provider="", top="", config="", worker=""):
    text = FILE.format(provider=provider, top=top, config=config, worker=worker)
    [cluster], findings = read_clusters(text.encode(), "cluster.yaml")
    return cluster.spec, [finding.message for finding in findings]


def request_for(config):
    config, _ = split_node_config(read(config=config)[0].types["w"].node_config_json)
    machine = MachineConfig(checked(config), {})
    return in_subnet(machine, run_parameters(machine, {"ours": "1"}, "name", b""), "subnet-1")


def test_a_types_commands_replace_the_clusters_but_for_setup_commands():
    top = "setup_commands: [b]\ninitialization_commands: [a]\nworker_setup_commands: [no]"
    spec, findings = read(
        top=f"{top}\nauth: {{ssh_user: me}}", worker="worker_setup_commands: [1.10]"
    )
    _, setup = split_node_config(spec.types["w"].node_config_json)
    assert (setup.user, [text for _, text in setup.commands]) == ("me", ["a", "b", "1.10"])
    assert findings == []


def test_a_set_up_that_an_earlier_release_stored_is_read():
    _, setup = split_node_config('{"roost_setup": ["me", [["setup_commands[0]", "a"]]]}')
    assert setup == ("me", (("setup_commands[0]", "a"),), None, None)


@pytest.mark.parametrize(
    ("config", "template", "image"),
    [
        ({"InstanceType": "g4dn.xlarge"}, {}, "/ami/x86_64/"),
        ({"InstanceType": "g5g.xlarge", "ImageId": "latest_dlami"}, {}, "/ami/arm64/"),
        ({}, {"InstanceType": "m7gd.large"}, "/ami/arm64/"),
        ({"InstanceType": "m5.large"}, {"ImageId": "ami-1"}, "the template's"),
    ],
)
def test_a_type_with_no_image_gets_the_deep_learning_one(config, template, image):
    request = run_parameters(MachineConfig(config, template), {}, "name", b"")
    assert image in request.get("ImageId", "the template's")


def test_a_container_has_longer_to_launch_unless_the_file_says_how_long():
    docker = "docker: {image: a}"
    specs = (read(), read(worker=docker), read("launch_timeout_s: 9", docker))
    assert [spec.launch_timeout_ms for spec, _ in specs] == [600_000, 1_800_000, 9000]


def test_credentials_in_the_file_are_not_passed_on():
    spec, findings = read(provider="aws_credentials: {aws_secret_access_key: hush}")
    assert "hush" not in repr((spec, findings))
    assert findings == ["provider.aws_credentials has no effect under Roost"]


@pytest.mark.parametrize(
    ("part", "content", "words"),
    [
        ("top", "docker: {image: a, head_image: b}", "docker.head_image has no effect"),
        ("top", "file_mounts_sync_continuously: true", "continuously has no effect"),
        ("top", "head_setup_commands: [a]", "head_setup_commands has no effect"),
        ("top", "worker_start_ray_commands: [a]", "worker_start_ray_commands has no effect"),
        ("top", "setup_commands: [echo a: b]", "setup_commands[0] is not text"),
        ("top", "setup_commands: [cloud-init status --wait]", "would wait for ever"),
        ("worker", "docker: {worker_imag: a}", "w.docker.worker_imag is not a known key"),
        ("top", "docker: {container_name: a}", "no image is named for the workers"),
        ("provider", "cache_stopped_nodes: True", "cache_stopped_nodes has no effect"),
        ("provider", "security_group: {GroupName: a}", "security_group has no effect"),
        ("provider", "availability_zones: a", "availability_zones is not a known key"),
        ("config", SPOT % "SpotInstanceType: persistent", "SpotInstanceType has no effect"),
        ("config", "DisableApiTermination: true", "DisableApiTermination has no effect"),
        ("config", SPOT % "ValidUntil: 2030-01-01", "ValidUntil has no effect"),
        ("config", "MaxCount: 4", "MaxCount has no effect"),
    ],
)
def test_what_has_no_effect_draws_a_warning(part, content, words):
    [message] = read(**{part: content})[1]
    assert words in message


def test_what_is_empty_or_agrees_with_roost_draws_none():
    top = "docker: {}\nfile_mounts: {}\nhead_setup_commands: []"
    assert read("cache_stopped_nodes: False", top, "DisableApiTermination: false")[1] == []


def test_a_spot_request_is_for_once_and_its_price_is_text():
    asked = "MaxPrice: 0.50, SpotInstanceType: persistent, InstanceInterruptionBehavior: stop"
    assert request_for(SPOT % asked)["InstanceMarketOptions"]["SpotOptions"] == {
        "MaxPrice": "0.50",
        "SpotInstanceType": "one-time",
        "InstanceInterruptionBehavior": "terminate",
    }


def test_own_tags_keep_their_spelling_and_cannot_replace_ours():
    tags = "[{Key: Name, Value: 007}, {Key: on, Value: yes}, {Key: ours, Value: 2}]"
    request = request_for(f"TagSpecifications: [{{ResourceType: instance, Tags: {tags}}}]")
    assert {
        each["ResourceType"]: {tag["Key"]: tag["Value"] for tag in each["Tags"]}
        for each in request["TagSpecifications"]
    } == {"instance": {"Name": "007", "on": "yes", "ours": "1"}, "volume": {"ours": "1"}}


def test_with_interfaces_the_subnet_and_groups_go_inside_them():
    request = request_for(
        "SecurityGroupIds: [sg-1], NetworkInterfaces: [{DeviceIndex: 0}], KeyName:"
    )
    assert request["NetworkInterfaces"] == [
        {"DeviceIndex": 0, "SubnetId": "subnet-1", "Groups": ["sg-1"]}
    ]
    assert not request.keys() & {"SubnetId", "SecurityGroupIds", "KeyName"}


@pytest.mark.parametrize(("setting", "seconds"), [("", 3600), ("give_up_after_s: '1e3'", 1000)])
def test_how_long_an_instance_outlasts_its_cluster(setting, seconds):
    spec, findings = read(provider=setting)
    assert (give_up_after_s(spec.provider_settings), findings) == (seconds, [])


@pytest.mark.parametrize("seconds", ["0", "-1", "1h", "[60]"])
def test_a_time_to_give_up_that_makes_no_sense_is_refused(seconds):
    with pytest.raises(InvalidInput, match="give_up_after_s"):
        read(provider=f"give_up_after_s: {seconds}")


def described(state):
    tags = [{"Key": INSTANCE_TAG, "Value": "w-1"}]
    return {"InstanceId": "i-1", "State": {"Name": state}, "Tags": tags, "LaunchTime": 0}


def test_a_late_list_is_doubted_only_for_a_time():
    inventory = Inventory()
    inventory.update([described("running")], 0)
    inventory.update([], LIST_LAG_S - 1)
    inventory.chosen()["w-1"].ended_s = LIST_LAG_S
    inventory.update([described("running")], 2 * LIST_LAG_S - 1)
    assert inventory.chosen() == {}
    for _ in range(2):
        inventory.update([described("running")], 2 * LIST_LAG_S)
    assert inventory.chosen()["w-1"].is_up


def test_a_late_list_brings_no_machine_back_to_life():
    inventory = Inventory()
    for state in ("running", "shutting-down", "running"):
        inventory.update([described(state)], 0)
    assert not inventory.chosen()["w-1"].is_up
