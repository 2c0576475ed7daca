"""Tests the Compute Engine provider, through Google's library and against the fake."""

import asyncio
import json

import pytest

from roost.config.files.cluster import read_cluster
from roost.core.autoscale.reconcile import Presence
from roost.state_dir.folder import ADDRESS, LOOPBACK, TOKEN, StateDir
from roost_autoscaler.providers.cloud import calls
from roost_autoscaler.providers.interface import LaunchRequest, ProviderContext, ProviderError
from tests.infra.gce.constants import (
    GPU,
    IMAGE,
    MACHINE,
    PROJECT,
    SOLD_OUT,
    SUBNETWORK,
    ZONES,
    cluster_file,
)
from tests.support.providers.contract import ProviderContract, Rig, listed

_MISSING = "google-cloud-compute is missing: pip install '.[dev]'"
api = pytest.importorskip("google.cloud.compute_v1", reason=_MISSING)
gce = pytest.importorskip("roost_autoscaler.providers.gce.provider", reason=_MISSING)

SECRET = "the-token-of-this-cluster"
SPOT = {"provisioningModel": "SPOT"}
# In the style of Ray's examples, with values that YAML would not take for text.
RAYS_STYLE = f"""
provider: {{type: gcp, region: us-west1, availability_zone: "{",".join(ZONES)}", project_id: null}}
head_node_type: ray_head_default
available_node_types:
  ray_head_default: {{resources: {{CPU: 0}}}}
  w:
    node_config:
      machineType: zones/us-west1-a/machineTypes/n1-standard-4
      disks:
        - boot: true
          type: PERSISTENT
          initializeParams: {{diskSizeGb: 140, diskType: pd-ssd, sourceImage: {IMAGE}}}
        - autoDelete: false
          initializeParams: {{diskSizeGb: 10}}
        - {{type: SCRATCH, initializeParams: {{diskType: local-ssd}}}}
      guestAccelerators: [{{acceleratorType: {GPU}, acceleratorCount: 1}}]
      labels: {{cost-center: 007, roost-cluster: theirs}}
      tags:
        - items: [ray]
      metadata:
        items:
          - {{key: install-nvidia-driver, value: True}}
          - {{key: startup-script, value: echo own}}
      scheduling:
        - preemptible: true
        - onHostMaintenance: TERMINATE
      serviceAccounts: [{{email: a@example.invalid, scopes: [cloud-platform]}}]
      networkInterfaces: [{{kind: "compute#networkInterface", subnetwork: mine, aliasIpRanges: []}}]
      networkConfig: {{subnetwork: for-tpus}}
      deletionProtection: true
"""


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(calls, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(gce, "LIST_GAP_S", 0)
    monkeypatch.setattr(gce, "SETTLE_S", 0)


def spec_of(settings=None, text=None, **node_config):
    config = {key: value for key, value in (MACHINE | node_config).items() if value is not None}
    worker = {"node_config": config, "resources": {"CPU": 2}}
    text = text or json.dumps(cluster_file({"w": worker}, settings))
    return read_cluster(text.encode(), "cluster.yaml").spec


@pytest.fixture
async def new(cloud, tmp_path):
    """Give a function that makes a provider, as an autoscaler that has just started would."""
    state_dir, made = StateDir(tmp_path), []
    state_dir.store(TOKEN, SECRET)
    state_dir.store(ADDRESS, "127.0.0.1:1")

    def new(cluster="ours", **changes):
        context = ProviderContext(state_dir, cluster, LOOPBACK)
        made.append(gce.GceProvider(context, spec_of(**changes)))
        return made[-1]

    yield new
    for provider in made:
        await provider.close()


async def launch(provider, id="w-1", type_name="w"):
    await provider.launch(LaunchRequest(id, provider.spec.types[type_name], id))


async def bring_up(provider, id="w-1"):
    """Launch an instance whenever it is not listed, as the autoscaler does, until it boots."""
    for _ in range(20):
        if id not in (found := await provider.instances()):
            await launch(provider, id)
        else:
            assert found[id].presence is Presence.UP
            if "booting" in found[id].detail:
                return
    pytest.fail(f"{id} did not boot")


async def refusal(call):
    with pytest.raises(ProviderError) as raised:
        await call
    assert SECRET not in str(raised.value)
    return str(raised.value)


def zones_tried(cloud):
    return tuple(request.zone for request in cloud.sent("InsertInstance"))


def metadata_of(machine):
    return {item.key: item.value for item in machine.metadata.items}


class TestContract(ProviderContract):
    @pytest.fixture
    def rig(self, cloud, new):
        async def crash(_):
            cloud.end(cloud.alive()[0], "compute.instances.hostError")

        return Rig(new, spec_of().types["w"], crash, lambda: len(cloud.alive()))


class TestNodeConfig:
    async def test_rays_keys_reach_the_machine_in_a_zone_that_has_its_gpu(self, cloud, new):
        await (provider := new(text=RAYS_STYLE)).check()
        await launch(provider)
        [machine] = cloud.alive()
        assert machine.machine_type == f"zones/{ZONES[1]}/machineTypes/n1-standard-4"
        assert machine.guest_accelerators[0].accelerator_count == 1
        assert [disk.auto_delete for disk in machine.disks] == [True, False, True]
        assert machine.tags.items == ["ray"]
        assert machine.disks[0].initialize_params.disk_size_gb == 140
        assert (
            machine.labels["cost-center"] == "007" and machine.labels["roost-cluster"] != "theirs"
        )
        assert metadata_of(machine)["install-nvidia-driver"] == "True"
        assert "own_startup_script='echo own'" in metadata_of(machine)["startup-script"]
        assert machine.scheduling.preemptible and not machine.deletion_protection
        assert machine.service_accounts[0].email == "a@example.invalid"
        assert [(n.subnetwork, len(n.access_configs)) for n in machine.network_interfaces] == [
            ("mine", 0)
        ]

    async def test_a_file_with_no_node_types_launches_rays_default(self, cloud, new):
        await (provider := new(text="provider: {type: gcp, region: us-west1}")).check()
        await launch(provider, type_name="ray_worker_small")
        [machine] = cloud.alive()
        [network] = machine.network_interfaces
        assert (network.subnetwork, network.access_configs[0].type_) == (
            SUBNETWORK,
            "ONE_TO_ONE_NAT",
        )
        assert machine.scheduling.preemptible and machine.disks[0].auto_delete

    async def test_a_template_keeps_what_the_node_config_does_not_replace(self, cloud, new):
        cloud.templates["kept"] = api.InstanceProperties(
            machine_type="g2-standard-4",
            disks=[{"boot": True, "initialize_params": {"source_image": IMAGE}}],
            network_interfaces=[{"network": "global/networks/theirs"}],
            labels={"a": "1", "b": "1"},
            metadata={
                "items": [{"key": "startup-script", "value": "own"}, {"key": "k", "value": "v"}]
            },
            scheduling={"provisioning_model": "SPOT", "instance_termination_action": "STOP"},
        )
        url = "global/instanceTemplates/kept"
        provider = new(sourceInstanceTemplate=url, machineType=None, disks=None, labels={"b": "2"})
        await provider.check()
        await launch(provider)
        [machine] = cloud.alive()
        assert (machine.labels["a"], machine.labels["b"], metadata_of(machine)["k"]) == (
            "1",
            "2",
            "v",
        )
        assert "own_startup_script=own" in metadata_of(machine)["startup-script"]
        assert machine.network_interfaces[0].network == "global/networks/theirs"
        scheduling = machine.scheduling
        assert (scheduling.provisioning_model, scheduling.instance_termination_action) == (
            "SPOT",
            "DELETE",
        )

    async def test_an_existing_disk_decides_the_zone_and_is_kept(self, cloud, new):
        await launch(new(disks=[*MACHINE["disks"], {"source": f"zones/{ZONES[1]}/disks/data"}]))
        assert zones_tried(cloud) == ZONES[1:] and not cloud.alive()[0].disks[1].auto_delete

    async def test_the_fake_refuses_what_the_librarys_enums_lack(self, new):
        said = await refusal(launch(new(scheduling={"provisioningModel": "CHEAP"})))
        assert "Invalid value for provisioning_model. Correct the type's node_config" in said


class TestCapacity:
    @pytest.mark.parametrize("code", [SOLD_OUT[2], "resourcePoolExhausted"])
    async def test_a_sold_out_zone_gives_way_and_is_then_the_last_choice(self, cloud, new, code):
        cloud.fail("InsertInstance", 503, code, zone=ZONES[0])
        await bring_up(provider := new(), "w-1")
        await bring_up(provider, "w-2")
        assert zones_tried(cloud) == (*ZONES, ZONES[1])

    async def test_with_no_room_anywhere_the_launch_fails_in_googles_words(self, cloud, new):
        cloud.fail(*SOLD_OUT, "None left.")
        assert "None left (no room in any of 2 zones). List more" in await refusal(bring_up(new()))
        assert zones_tried(cloud) == ZONES

    @pytest.mark.parametrize(
        ("status", "code", "fix"),
        [
            (403, "QUOTA_EXCEEDED", "Raise that quota"),
            (403, "quotaExceeded", "Raise that quota"),
            (400, "IP_SPACE_EXHAUSTED", "Widen the subnetwork"),
            (400, "SERVICE_ACCOUNT_ACCESS_DENIED", "roles/iam.serviceAccountUser"),
            (412, "conditionNotMet", "meet that policy"),
            (403, "forbidden", "docs/providers/gce.md"),
        ],
    )
    async def test_another_error_tries_no_other_zone(self, cloud, new, status, code, fix):
        cloud.fail("InsertInstance", status, code, "No.")
        said = await refusal(bring_up(new()))
        assert said.startswith(f"instances.insert failed with {code}: No. ") and fix in said
        assert zones_tried(cloud) == ZONES[:1]

    async def test_a_new_autoscaler_reports_the_failure_of_the_last_ones_launch(self, cloud, new):
        cloud.fail("InsertInstance", 403, "QUOTA_EXCEEDED", "Quota 'CPUS' exceeded.")
        await launch(new())
        found = await listed(new(), lambda found: "Quota 'CPUS' exceeded" in found["w-1"].detail)
        assert found["w-1"].presence is Presence.EXITED

    async def test_throttling_is_waited_out_for_a_bounded_time(self, cloud, new):
        cloud.fail("InsertInstance", 403, "rateLimitExceeded", times=8 + 3)
        assert "request rate" in await refusal(launch(new()))
        await launch(new())
        assert zones_tried(cloud) == ZONES[:1] * 12


class TestOneMachineForEachInstance:
    async def test_a_lost_answer_is_asked_for_again(self, cloud, new):
        cloud.answers_to_lose = 1
        await bring_up(new())
        assert (zones_tried(cloud), len(cloud.alive())) == (ZONES[:1] * 2, 1)

    async def test_a_restart_before_the_machine_is_listed_launches_no_second(self, cloud, new):
        cloud.late = True
        for provider in (new(), new()):
            await launch(provider)
            assert (await provider.instances())["w-1"].presence is Presence.UP
        assert len(cloud.alive()) == 1

    async def test_a_duplicate_in_another_zone_is_ended_and_both_agree_which(self, cloud, new):
        providers = [new(settings={"availability_zone": zone}) for zone in ZONES]
        for provider in providers:
            await launch(provider)
        await asyncio.gather(*(provider.instances() for provider in providers))
        assert [machine.zone for machine in cloud.alive()] == [ZONES[0]]
        for provider in providers:
            assert ZONES[0] in (await provider.instances())["w-1"].detail


class TestListingAndEnding:
    async def test_every_page_and_zone_is_read(self, cloud, new):
        cloud.page_size = 2
        for number in range(5):
            await launch(new(settings={"availability_zone": ZONES[number % 2]}), f"w-{number}")
        assert len(await new(settings={"availability_zone": "us-east1-b"}).instances()) == 5

    @pytest.mark.parametrize("scheduling", [SPOT, {"preemptible": True}])
    async def test_a_preemption_is_an_eviction_and_leaves_nothing(self, cloud, new, scheduling):
        await bring_up(provider := new(scheduling=scheduling))
        cloud.end(cloud.alive()[0], "compute.instances.preempted")
        seen = (await provider.instances())["w-1"]
        assert seen.evicted and seen.detail.endswith("was preempted")
        await provider.terminate("w-1")
        await listed(provider, lambda found: not found)
        assert cloud.machines == {}

    async def test_a_machine_that_someone_deleted_is_not_launched_again_in_silence(
        self, cloud, new
    ):
        await bring_up(provider := new())
        cloud.machines.clear()
        seen = (await provider.instances())["w-1"]
        assert seen.presence is Presence.EXITED and seen.detail.endswith("is deleted")

    async def test_a_machine_without_the_label_or_a_copy_of_one_is_not_deleted(self, cloud, new):
        await bring_up(provider := new())
        [machine] = cloud.alive()
        cloud.machines[machine.zone, "copy"] = api.Instance(machine, name="copy", id=1)
        machine.labels = {"kept": "yes"}
        await provider.release()
        assert (len(cloud.alive()), await provider.instances()) == (2, {})

    @pytest.mark.parametrize("code", ["forbidden", "RESOURCE_IN_USE_BY_ANOTHER_RESOURCE"])
    async def test_a_refused_deletion_fails_the_stop_and_stays_listed(self, cloud, new, code):
        await bring_up(provider := new())
        cloud.fail("DeleteInstance", 403, code)
        assert f"instances.delete failed with {code}" in await refusal(provider.release())
        assert "w-1" in await provider.instances()
        cloud.heal()
        await provider.release()
        assert cloud.alive() == []

    async def test_a_zone_that_is_down_stops_no_other_and_fails_the_stop(self, cloud, new):
        await bring_up(provider := new())
        cloud.zone_down = ZONES[0]
        assert "backendError" in await refusal(launch(provider, "w-2"))
        await bring_up(provider, "w-3")
        await bring_up(new(), "w-4")
        assert (await provider.instances())["w-1"].presence is Presence.UP
        assert f"{ZONES[0]} could not be searched" in await refusal(new().release())
        assert [machine.zone for machine in cloud.alive()] == [ZONES[0]]

    async def test_a_stop_in_another_project_does_not_claim_success(self, cloud, new, monkeypatch):
        await launch(new(settings={"project_id": None}))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "another")
        said = await refusal(new(settings={"project_id": None}).release())
        assert f"project {PROJECT}, and this looked in Google Cloud project another" in said


class TestCheck:
    @pytest.mark.parametrize(
        ("change", "cause", "fix"),
        [
            ({"settings": {"region": None, "availability_zone": None}}, "no zone", "Set provider."),
            (
                {"settings": {"availability_zone": "asia-east1-a"}},
                "no subnetwork in asia-east1",
                "Create",
            ),
            (
                {"machineType": "n9-standard-2"},
                "no machine type n9-standard-2 in us-west1-a or",
                "machine-types",
            ),
            (
                {"guestAccelerators": [{"acceleratorType": "x"}]},
                "no accelerator type x",
                "accelerator-types",
            ),
            ({"machineType": None}, "no machine type is named", "machineType"),
            ({"disks": None}, "no boot disk", "node_config.disks"),
            (
                {"disks": [{"initializeParams": {"sourceImage": f"{IMAGE}x"}}]},
                "common-cpux",
                "Create it",
            ),
            ({"disks": [{"size": 1}]}, 'no field named "size"', "Correct the type's"),
            ({"disks": "big"}, "disks", "Correct the type's"),
            ({"scheduling": 5}, "scheduling", "Correct the type's"),
            (
                {"sourceInstanceTemplate": "global/instanceTemplates/x"},
                "'x' was not found",
                "Create it",
            ),
            (
                {"sourceInstanceTemplate": "x"},
                "sourceInstanceTemplate is x",
                "global/instanceTemplates/",
            ),
            ({"machineType": None, "acceleratorType": "v4-8"}, "TPU VM", "max_workers to 0"),
        ],
    )
    async def test_a_mistake_in_the_file(self, cloud, new, change, cause, fix):
        said = await refusal(new(**change).check())
        assert said.startswith("node type w: ") and cause in said and fix in said
        assert len(said) < 400 and cloud.alive() == []

    @pytest.mark.parametrize(
        ("status", "code", "fix"),
        [
            (401, "authError", "Renew"),
            (403, "accessNotConfigured", "gcloud services enable"),
            (403, "insufficientPermissions", "access scope"),
        ],
    )
    async def test_a_refusal(self, cloud, new, status, code, fix):
        cloud.fail("AggregatedListInstances", status, code)
        assert fix in await refusal(new().check())

    async def test_missing_credentials_are_found_once_they_are_there(self, new, monkeypatch):
        provider = new()
        with monkeypatch.context() as without:
            without.setenv("GOOGLE_APPLICATION_CREDENTIALS", json.dumps({"private_key": SECRET}))
            assert "Give the head a service account" in await refusal(provider.check())
        await provider.check()

    async def test_a_token_services_reply_is_not_repeated(self, new, monkeypatch):
        from google.auth.exceptions import RefreshError

        def refresh(*_):
            raise RefreshError("No access token in response.", {"id_token": SECRET})

        monkeypatch.setattr("google.oauth2.service_account.Credentials.before_request", refresh)
        assert "No access token in response. Renew" in await refusal(new().check())

    async def test_an_endpoint_that_does_not_answer(self, cloud, new):
        cloud.close()
        assert "the head's network" in await refusal(new().check())
