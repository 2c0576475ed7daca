"""Tests the EC2 provider, against moto."""

import asyncio
import base64
import json
import socket

import pytest

from roost.config.files.cluster import read_cluster
from roost.core.autoscale.reconcile import Presence
from roost.state_dir.folder import ADDRESS, LOOPBACK, TOKEN, StateDir
from roost_autoscaler.providers.cloud import calls
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext, ProviderError
from tests.infra.ec2.constants import IMAGE, NOT_SHARED, REGION, SOLD_OUT, ZONES
from tests.support.providers.cloud_machine import scripts_of
from tests.support.providers.contract import ProviderContract, Rig

_NO_BOTO3 = "boto3 is missing: pip install '.[dev]'"
ec2 = pytest.importorskip("roost_autoscaler.providers.ec2.provider", reason=_NO_BOTO3)
ec2_api = pytest.importorskip("roost_autoscaler.providers.ec2.api", reason=_NO_BOTO3)

SECRET = "the-token-of-this-cluster"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(ec2, "LIST_GAP_S", 0)
    monkeypatch.setattr(ec2, "SETTLE_S", 0)


def spec_of(settings=None, **node_config):
    provider = {"type": "aws", "region": REGION, "availability_zone": ", ".join(ZONES)}
    worker = {"node_config": {"InstanceType": "m5.large", "ImageId": IMAGE} | node_config}
    file = {
        "provider": provider | (settings or {}),
        "head_node_type": "head",
        "available_node_types": {"head": {}, "w": worker},
    }
    return read_cluster(json.dumps(file).encode(), "cluster.yaml").spec


@pytest.fixture
async def new(cloud, tmp_path):
    """Give a function that makes a provider, as an autoscaler that has just started would."""
    state_dir, made = StateDir(tmp_path), []
    state_dir.store(TOKEN, SECRET)
    state_dir.store(ADDRESS, "127.0.0.1:1")

    def new(cluster="ours", settings=None, **node_config):
        made.append(
            ec2.Ec2Provider(
                ProviderContext(state_dir, cluster, LOOPBACK), spec_of(settings, **node_config)
            )
        )
        return made[-1]

    yield new
    for provider in made:
        await provider.close()


async def launch(provider, id="w-1"):
    await provider.launch(LaunchRequest(id, provider.spec.types["w"], id))


async def refusal(call):
    with pytest.raises(ProviderError) as raised:
        await call
    assert SECRET not in str(raised.value)
    return str(raised.value)


def subnets_tried(cloud):
    return [request["SubnetId"] for request in cloud.sent("RunInstances")]


class TestContract(ProviderContract):
    @pytest.fixture
    def rig(self, cloud, new):
        async def crash(_):
            cloud.end(cloud.alive()[0].id, "Server.InternalError", "An internal error")

        return Rig(new, spec_of().types["w"], crash, lambda: len(cloud.alive()))


class TestNodeConfig:
    async def test_rays_keys_reach_the_instance(self, cloud, new):
        vpc = cloud.client.create_vpc(CidrBlock="10.1.0.0/16")["Vpc"]["VpcId"]
        subnet = cloud.client.create_subnet(
            VpcId=vpc, CidrBlock="10.1.0.0/24", AvailabilityZone=ZONES[1]
        )["Subnet"]["SubnetId"]
        group = cloud.client.create_security_group(GroupName="g", Description="g", VpcId=vpc)
        tags = [{"Key": "team", "Value": 1.5}, {"Key": "roost:cluster", "Value": "theirs"}]
        provider = new(
            SecurityGroupIds=[group["GroupId"]],
            KeyName="mine",
            BlockDeviceMappings=[{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 256}}],
            TagSpecifications=[{"ResourceType": "instance", "Tags": tags}],
        )
        await launch(provider)
        [found] = cloud.client.describe_instances()["Reservations"][0]["Instances"]
        assert (found["SubnetId"], found["KeyName"]) == (subnet, "mine")
        assert [each["GroupId"] for each in found["SecurityGroups"]] == [group["GroupId"]]
        assert {tag["Key"]: tag["Value"] for tag in found["Tags"]} == {
            "Name": "roost-default-w-1",
            "team": "1.5",
            "roost:cluster": "ours",
            "roost:instance": "w-1",
        }
        assert cloud.sent("RunInstances")[0]["BlockDeviceMapping.1.Ebs.VolumeSize"] == "256"

    async def test_a_template_keeps_its_user_data_and_loses_what_would_leak(self, cloud, new):
        spot = {"SpotInstanceType": "persistent", "InstanceInterruptionBehavior": "stop"}
        data = {
            "ImageId": IMAGE,
            "UserData": base64.b64encode(b"#!/bin/sh\necho own").decode(),
            "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": spot},
            "DisableApiTermination": True,
        }
        cloud.client.create_launch_template(LaunchTemplateName="kept", LaunchTemplateData=data)
        await launch(new(ImageId=None, LaunchTemplate={"LaunchTemplateName": "kept", "Version": 1}))
        [sent] = cloud.sent("RunInstances")
        assert scripts_of(base64.b64decode(sent["UserData"]))[0] == b"#!/bin/sh\necho own"
        assert sent["InstanceMarketOptions.SpotOptions.SpotInstanceType"] == "one-time"
        assert sent["DisableApiTermination"] == "false"
        assert sent["InstanceInitiatedShutdownBehavior"] == "terminate"

    async def test_an_interface_that_names_its_subnet_is_left_there(self, cloud, new):
        await launch(new(NetworkInterfaces=[{"DeviceIndex": 0, "SubnetId": cloud.subnets[1]}]))
        assert cloud.alive()[0].subnet_id == cloud.subnets[1]

    async def test_zones_narrow_the_named_subnets(self, cloud, new):
        await launch(new(settings={"availability_zone": ZONES[1]}, SubnetIds=cloud.subnets))
        assert subnets_tried(cloud) == cloud.subnets[1:]


class TestCapacity:
    async def test_a_sold_out_subnet_gives_way_and_is_then_the_last_choice(self, cloud, new):
        provider, (first, second) = new(), cloud.subnets
        cloud.fail("RunInstances", SOLD_OUT, SubnetId=first)
        await launch(provider, "w-1")
        await launch(provider, "w-2")
        assert subnets_tried(cloud) == [first, second, second]

    async def test_with_no_room_anywhere_the_launch_fails_in_ec2s_words(self, cloud, new):
        cloud.fail("RunInstances", SOLD_OUT, "None left.")
        assert "None left (no room in any of 2 subnets). Add" in await refusal(launch(new()))
        assert subnets_tried(cloud) == cloud.subnets

    async def test_no_room_found_after_pending_moves_on_to_the_next_subnet(self, cloud, new):
        provider = new()
        for _ in cloud.subnets:
            await launch(provider)
            cloud.end(cloud.alive()[0].id, f"Server.{SOLD_OUT}", "Too late.")
            assert await provider.instances() == {}
        assert "Too late (no room in any of 2" in await refusal(launch(provider))
        assert subnets_tried(cloud) == cloud.subnets

    @pytest.mark.parametrize("code", ["VcpuLimitExceeded", "MaxSpotInstanceCountExceeded"])
    async def test_a_quota_is_not_tried_again(self, cloud, new, code):
        cloud.fail("RunInstances", code)
        assert "Service Quotas" in await refusal(launch(new()))
        assert subnets_tried(cloud) == cloud.subnets[:1]

    async def test_throttling_is_waited_out_for_a_bounded_time(self, cloud, new):
        cloud.fail("RunInstances", "RequestLimitExceeded", times=8 + 3)
        assert "request rate" in await refusal(launch(new()))
        await launch(new())
        assert subnets_tried(cloud) == cloud.subnets[:1] * 12

    async def test_a_launch_that_others_keep_overtaking_gets_its_turn(self, cloud, new):
        provider, loop = new(), asyncio.get_running_loop()
        unlucky = {"TagSpecification.1.Tag.1.Value": "roost-default-w-0"}
        cloud.fail("RunInstances", "RequestLimitExceeded", times=10, **unlucky)

        def overtake(form):
            if unlucky.items() <= form.to_dict().items():
                other = launch(provider, f"w-{len(cloud.alive()) + 1}")
                asyncio.run_coroutine_threadsafe(other, loop).result()

        cloud.before_answering = overtake
        await launch(provider, "w-0")
        assert len(cloud.alive()) == 12


class TestOneMachineForEachInstance:
    async def test_throttling_does_not_use_up_the_tries_for_a_lost_answer(self, cloud, new):
        cloud.fail("RunInstances", "RequestLimitExceeded", times=3)
        cloud.answers_to_lose = 1
        await launch(new())
        assert len(cloud.alive()) == 1

    async def test_a_lost_answer_is_asked_for_again(self, cloud, new):
        cloud.answers_to_lose = 1
        await launch(new())
        assert (len(cloud.sent("RunInstances")), len(cloud.alive())) == (2, 1)

    async def test_with_no_answer_at_all_no_other_subnet_is_tried(self, cloud, new):
        cloud.fail("RunInstances", "InternalError")
        await refusal(launch(new()))
        assert set(subnets_tried(cloud)) == {cloud.subnets[0]}

    async def test_a_restart_before_ec2_lists_it_launches_no_second(self, cloud, new):
        cloud.late = True
        for provider in (new(), new()):
            await launch(provider)
            assert (await provider.instances())["w-1"].presence is Presence.UP
        assert len(cloud.alive()) == 1

    async def test_a_token_that_was_sent_with_other_parameters_adopts_its_machine(self, cloud, new):
        await launch(new())
        await launch(new(KeyName="changed"))
        assert len(cloud.alive()) == 1

    @pytest.mark.parametrize("change", [{}, {"KeyName": "changed"}])
    async def test_an_id_whose_machine_is_terminated_launches_anew(self, cloud, new, change):
        await launch(new())
        cloud.end(cloud.alive()[0].id, "Client.InstanceInitiatedShutdown", "Off")
        provider = new(**change)
        assert await provider.instances() == {}
        await launch(provider)
        assert (await provider.instances())["w-1"].presence is Presence.UP
        assert len(cloud.alive()) == 1

    async def test_a_duplicate_in_another_zone_is_ended_and_both_agree_which(self, cloud, new):
        cloud.late, providers = True, (new(), new())
        cloud.fail("RunInstances", SOLD_OUT, times=1)
        for provider in providers:
            await launch(provider)
        assert len(cloud.alive()) == 2
        cloud.catch_up()
        await asyncio.gather(*(provider.instances() for provider in providers))
        [kept] = cloud.alive()
        for provider in providers:
            assert kept.id in (await provider.instances())["w-1"].detail


class TestListingAndEnding:
    async def test_every_page_is_read(self, cloud, new):
        provider, cloud.page_size = new(), 2
        for number in range(5):
            await launch(provider, f"w-{number}")
        assert len(await new().instances()) == 5
        assert len(cloud.sent("DescribeInstances")) == 3

    async def test_a_machine_that_ec2_does_not_know_yet_is_still_ended(self, cloud, new):
        provider, cloud.late = new(), True
        await launch(provider)
        assert "NotFound" in await refusal(provider.terminate("w-1"))
        assert "w-1" in await provider.instances()
        cloud.catch_up()
        await provider.terminate("w-1")
        assert (cloud.alive(), await provider.instances()) == ([], {})

    async def test_release_ends_what_was_listed_too_late_for_down(self, cloud, new):
        cloud.late, down = True, new()
        await launch(new())
        assert await down.instances() == {}
        cloud.catch_up()
        await down.release()
        assert cloud.alive() == []

    async def test_a_stopped_machine_is_reported_and_terminated(self, cloud, new):
        await launch(new())
        cloud.end(cloud.alive()[0].id, "Server.ScheduledStop", "Retired", stop=True)
        provider = new()
        seen = (await provider.instances())["w-1"]
        assert seen.presence is Presence.EXITED
        assert "stopped: Server.ScheduledStop: Retired" in seen.detail
        await provider.terminate("w-1")
        assert cloud.alive() == []

    async def test_a_spot_interruption_is_told_in_ec2s_words(self, cloud, new):
        await launch(provider := new())
        cloud.end(cloud.alive()[0].id, "Server.SpotInstanceTermination", "Taken back")
        seen = (await provider.instances())["w-1"]
        assert seen.evicted and "SpotInstanceTermination: Taken back" in seen.detail

    async def test_the_console_is_read_of_a_machine_that_gives_no_latest_output(self, cloud, new):
        await launch(provider := new())
        [machine] = cloud.alive()
        cloud.fail("GetConsoleOutput", "UnsupportedOperation", Latest="true")
        cloud.consoles[machine.id] = "roost stopped: it broke"
        cloud.end(machine.id, "Client.InstanceInitiatedShutdown", "Off")
        assert "ended itself: it broke" in (await provider.instances())["w-1"].detail

    async def test_a_machine_whose_tag_was_taken_off_is_not_ended(self, cloud, new):
        await launch(provider := new())
        await provider.instances()
        cloud.client.delete_tags(Resources=[cloud.alive()[0].id], Tags=[{"Key": "roost:cluster"}])
        await provider.terminate("w-1")
        await provider.release()
        assert (len(cloud.alive()), await provider.instances()) == (1, {})

    async def test_a_cluster_id_is_no_wildcard(self, cloud, new):
        await launch(new("ours"))
        await new("o*").release()
        assert len(cloud.alive()) == 1

    async def test_a_refused_termination_keeps_the_instance_listed(self, cloud, new):
        await launch(provider := new())
        cloud.fail("TerminateInstances", "UnauthorizedOperation")
        assert "ec2:TerminateInstances" in await refusal(provider.terminate("w-1"))
        assert "w-1" in await provider.instances()


class TestAZoneThatIsDown:
    @pytest.fixture
    async def provider(self, cloud, new):
        """Give a provider with w-1 in the first zone, which is down, and w-2 in the second."""
        await launch(provider := new(), "w-1")
        cloud.fail("RunInstances", SOLD_OUT, times=1)
        await launch(provider, "w-2")
        await provider.instances()
        cloud.zone_down = ZONES[0]
        return provider

    async def test_the_other_zones_go_on(self, cloud, provider):
        assert (await provider.instances()).keys() == {"w-1", "w-2"}
        await launch(provider, "w-3")
        await provider.terminate("w-2")
        assert "InternalError" in await refusal(provider.terminate("w-1"))
        assert (await provider.instances()).keys() == {"w-1", "w-3"}
        assert len(cloud.alive()) == 2

    async def test_a_launch_that_gets_no_answer_there_sends_the_next_elsewhere(self, cloud, new):
        provider, cloud.zone_down = new(), ZONES[0]
        assert await provider.instances() == {}
        await refusal(launch(provider, "w-1"))
        await launch(provider, "w-2")
        assert [each.placement.zone for each in cloud.alive()] == [ZONES[1]]

    async def test_a_stop_ends_what_it_can_and_does_not_claim_success(self, cloud, new, provider):
        assert "not every zone" in await refusal(new().release())
        assert [each.placement.zone for each in cloud.alive()] == [ZONES[0]]
        cloud.zone_down = None
        await new().release()
        assert cloud.alive() == []

    async def test_an_id_that_ec2_does_not_know_hides_no_other(self, cloud, new, provider):
        await launch(provider, "w-3")
        cloud.fail(
            "DescribeInstances",
            "InvalidInstanceID.NotFound",
            **{"InstanceId.2": cloud.alive()[2].id},
        )
        assert (await new().instances()).keys() == {"w-2", "w-3"}

    async def test_a_region_that_is_down_is_not_taken_for_empty(self, cloud, provider):
        cloud.fail("DescribeSubnets", "InternalError")
        assert "DescribeInstances failed" in await refusal(provider.instances())


class TestCheck:
    async def test_it_launches_nothing_and_passes_while_sold_out(self, cloud, new):
        cloud.fail("RunInstances", SOLD_OUT, SubnetId=cloud.subnets[0])
        await new().check()
        assert (subnets_tried(cloud), cloud.alive()) == (cloud.subnets, [])

    @pytest.mark.parametrize(
        ("change", "cause", "fix"),
        [
            ({"settings": {"region": None}}, "names no region", "provider.region"),
            ({"settings": {"region": "US West"}}, "US West", "provider.region"),
            (
                {"settings": {"availability_zone": "x"}},
                "no subnet of a default VPC in x",
                "SubnetIds",
            ),
            ({"ImageId": "ami-1"}, "InvalidAMIID.NotFound", "that is in provider.region"),
            ({"SubnetIds": ["subnet-1"]}, "subnet-1", "Create it"),
            ({"SubnetIds": "subnet-1"}, "SubnetIds is not a list", "Correct it"),
            ({"LaunchTemplate": {"LaunchTemplateName": "none"}}, "NotFound", "Create it"),
            ({"Volumes": 1}, 'Unknown parameter in input: "Volumes". Correct', "node_config"),
        ],
    )
    async def test_a_mistake_in_the_file(self, new, change, cause, fix):
        said = await refusal(new(**change).check())
        assert cause in said and fix in said

    @pytest.mark.parametrize(
        ("action", "code", "fix"),
        [
            ("DescribeInstances", "RequestExpired", "Renew"),
            ("DescribeInstances", "AuthFailure", "Renew"),
            ("RunInstances", "UnauthorizedOperation", "IAM policy"),
            ("RunInstances", "SsmAccessDenied", "ssm:GetParameters"),
            ("RunInstances", "AuthFailure.ServiceLinkedRoleCreationNotPermitted", "spot.amazon"),
        ],
    )
    async def test_a_refusal(self, cloud, new, action, code, fix):
        cloud.fail(action, code, f"No. Encoded authorization failure message: {'x' * 900}")
        said = await refusal(new().check())
        assert f"ec2:{action} failed with {code}: No. " in said and fix in said

    async def test_an_image_that_is_not_shared_is_not_blamed_on_the_credentials(self, cloud, new):
        cloud.fail("RunInstances", "AuthFailure", f"{NOT_SHARED}: [{IMAGE}]")
        assert "that are shared with it" in await refusal(new().check())

    @pytest.mark.parametrize(
        ("variable", "value", "cause"),
        [
            ("AWS_SESSION_TOKEN", f"{SECRET}\r", "line break"),
            ("AWS_ACCESS_KEY_ID", f"{SECRET}\n", "line break"),
            ("AWS_ENDPOINT_URL", f"http://me:{SECRET}@{LOOPBACK}:1", f"http://{LOOPBACK}:1"),
        ],
    )
    async def test_no_secret_is_quoted(self, new, monkeypatch, variable, value, cause):
        monkeypatch.setenv(variable, value)
        assert cause in await refusal(new().check())

    async def test_missing_credentials_are_found_once_they_are_there(self, new, monkeypatch):
        provider = new()
        with monkeypatch.context() as without:
            without.delenv("AWS_ACCESS_KEY_ID")
            without.delenv("AWS_SECRET_ACCESS_KEY")
            assert "locate credentials. Give the head a role" in await refusal(provider.check())
        await provider.check()

    @pytest.mark.parametrize(
        ("listens", "cause"), [(False, "Could not connect"), (True, "timeout")]
    )
    async def test_an_endpoint_that_does_not_answer(self, new, monkeypatch, listens, cause):
        monkeypatch.setattr(ec2_api, "READ_TIMEOUT_S", 0.05)
        with socket.socket() as silent:
            silent.bind((LOOPBACK, 0))
            if listens:
                silent.listen()
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{LOOPBACK}:{silent.getsockname()[1]}")
            said = await refusal(new().check())
        assert cause in said and "the head's network" in said


async def test_a_stop_that_lists_no_machine_asks_whose_the_credentials_are(cloud, new):
    await launch(new())
    cloud.reset()
    cloud.fail("GetCallerIdentity", "InternalError")
    assert "may be of another: sts:GetCallerIdentity failed" in await refusal(new().release())
    cloud.heal()
    await new().release()
    cloud.requests.clear()
    await new().release()
    assert cloud.sent("GetCallerIdentity") == []
