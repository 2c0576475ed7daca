"""Launches, lists and terminates the EC2 machines of one cluster."""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import structlog

from roost.config.launcher.setup import split_node_config
from roost.core.autoscale.reconcile import Sighting
from roost.core.model.spec import ClusterSpec
from roost_autoscaler.providers.cloud.boot_script import (
    TRIAL_JOIN_CONFIG,
    boot_script,
)
from roost_autoscaler.providers.cloud.calls import LIST_GAP_S, Json
from roost_autoscaler.providers.cloud.capacity import CapacityHistory
from roost_autoscaler.providers.cloud.errors import CloudError, ErrorKind
from roost_autoscaler.providers.ec2.api import Ec2Api
from roost_autoscaler.providers.ec2.errors import CAPACITY_FIX
from roost_autoscaler.providers.ec2.inventory import (
    LIST_LAG_S,
    Inventory,
    MachineRecord,
    is_over,
    tags_of,
)
from roost_autoscaler.providers.ec2.listing import MachineLister
from roost_autoscaler.providers.ec2.lookups import find_machine, find_subnets
from roost_autoscaler.providers.ec2.request import (
    CLUSTER_TAG,
    INSTANCE_TAG,
    checked,
    in_subnet,
    run_parameters,
)
from roost_autoscaler.providers.ec2.user_data import HOOKS, user_data
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, load_join_config
from roost_autoscaler.providers.launch_locations import LaunchLocations

# How long `release` waits for EC2 to list a launch from the cluster's last moments.
SETTLE_S = 3.0
# A client token is already spent only if the cluster lost its log and so reuses instance ids, or if
# a machine came and went unseen.
MAX_SPENT_TOKENS = 10

_CONSOLE_TIMEOUT_S = 5.0
_ACCOUNT_FIX = "Set AWS_PROFILE, or the key variables, to credentials of that account"

log = structlog.get_logger()


class _LaunchOption(NamedTuple):
    """The parameters of RunInstances for launching an instance in one subnet."""

    subnet_id: str
    parameters: Json


class Ec2Provider(Provider):
    """Runs instances as EC2 machines, which are tagged with the cluster's and instance's ids.

    A client token prevents most duplicate launches, but it works only within a zone. Two
    autoscalers, or one that restarts, may each succeed in a different subnet before EC2 lists
    either machine. Whoever then lists both terminates the younger.
    """

    poll_s = 5.0
    list_lag_s = LIST_LAG_S

    def __init__(self, context: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(context, spec)
        self._api = Ec2Api(self.settings.get("region"))
        self._inventory = Inventory()
        self._lister = MachineLister(self._api, context)
        self._locations = LaunchLocations(context)
        # The AWS account that owned the machines of the last list. Empty if that had none.
        self._account = ""
        self._list_at_s = 0.0
        self._capacity = CapacityHistory()

    async def instances(self) -> dict[str, Sighting]:
        """List the instances, end any that was launched twice, and read why any powered off."""
        await asyncio.sleep(self._list_at_s - time.monotonic())
        self._list_at_s = time.monotonic() + LIST_GAP_S
        listed = await self._list()
        for record in self._inventory.duplicates():
            log.warning("launched twice", instance=record.instance_id, ending=record.ec2_id)
            try:
                await self._terminate_machines([record], listed)
            except ProviderError as error:
                log.warning("cannot end a duplicate", ec2_id=record.ec2_id, error=str(error))
        chosen = self._inventory.chosen()
        unread = [each for each in chosen.values() if each.powered_off and each.console is None]
        await asyncio.gather(*map(self._read_console, unread))
        return {id: record.sighting for id, record in self._inventory.chosen().items()}

    async def launch(self, launch: LaunchRequest) -> None:
        """Start the instance unless it exists, trying each subnet until one has capacity."""
        id, type_name = launch.instance_id, launch.node_type.name
        if id in self._inventory.chosen():
            return
        options = await self._launch_options(launch, await load_join_config(self.context.state_dir))
        options.sort(key=lambda option: self._capacity.rank(type_name, option.subnet_id))
        # Any machines that this instance still has were accepted by EC2 and then sold out.
        sold_out = {each.subnet_id: each for each in self._inventory.of(id)}
        problems = []
        for option in options:
            if record := sold_out.get(option.subnet_id):
                problems.append(record.sighting.detail)
            else:
                try:
                    await self._run_instance(id, option)
                    return
                except CloudError as error:
                    if error.kind is ErrorKind.UNANSWERED:
                        # Its zone may be down, so the next launch starts with another.
                        self._capacity.record_failure(type_name, option.subnet_id)
                    # After any other error, the next subnet would fail too or make a duplicate.
                    if error.kind is not ErrorKind.NO_CAPACITY or len(options) == 1:
                        raise
                    problems.append(error.problem)
            self._capacity.record_failure(type_name, option.subnet_id)
        tried = f" (no room in any of {len(options)} subnets)" if len(options) > 1 else ""
        raise ProviderError(f"{problems[-1]}{tried}. {CAPACITY_FIX}")

    async def terminate(self, instance_id: str) -> None:
        listed = await self._list(instance_id)
        await self._terminate_machines(self._inventory.of(instance_id), listed)

    async def check(self, needed: Collection[str] = ()) -> None:
        await self._list()
        for name, node_type in self.spec.types.items():
            if self.spec.bounds[name].maximum:
                try:
                    launch = LaunchRequest("check-0", node_type, "check-0")
                    await self._dry_run(await self._launch_options(launch, TRIAL_JOIN_CONFIG))
                except ProviderError as error:
                    raise ProviderError(f"node type {name}: {error}") from None

    async def release(self) -> None:
        await asyncio.sleep(SETTLE_S)
        listed = await self._list()
        for record in self._inventory.records():
            await self._terminate_machines([record], listed)
        self._lister.forget_all()
        await self._clear_account()

    async def close(self) -> None:
        self._api.close()

    async def _clear_account(self) -> None:
        """Record that this AWS account has no machines left. Raise if another may have some.

        STS is asked only if no machine shows the account, as a private VPC may not reach STS.
        """
        if not (recorded := self._locations.recorded()):
            return
        try:
            account = self._account or (await self._api.call("GetCallerIdentity", {}))["Account"]
        except ProviderError as error:
            problem = f"these credentials may be of another: {error}"
            raise self._locations.unchecked_error(recorded[0], problem) from None
        self._locations.clear(_location(account), _ACCOUNT_FIX)

    async def _list(self, instance_id: str = "") -> set[str]:
        """Update the inventory from EC2, and return the EC2 ids of the machines with our tags.

        A machine in a zone that is down is taken to have them still.
        """
        wanted = self._tags(instance_id) if instance_id else {CLUSTER_TAG: self.context.cluster_id}
        reservations, unknown = await self._lister.find(wanted)
        ours: list[tuple[str, Json]] = []
        for reservation in reservations:
            for described in reservation["Instances"]:
                # The tags are checked again here, since a filter reads * and ? as wildcards.
                tags = tags_of(described)
                if wanted.items() <= tags.items() and INSTANCE_TAG in tags:
                    ours.append((reservation["OwnerId"], described))
        self._account = ours[0][0] if ours else ""
        if not all(is_over(described) for _, described in ours):
            self._locations.record(_location(self._account))
        self._inventory.update((described for _, described in ours), time.monotonic(), unknown)
        self._lister.remember(self._inventory.records())
        return {described["InstanceId"] for _, described in ours} | unknown

    async def _terminate_machines(self, records: Iterable[MachineRecord], listed: set[str]) -> None:
        """Terminate machines. Nothing else in this provider does.

        A machine is terminated only if it is in `listed`, and so has our tags now, or if it is too
        new to have been listed.
        """
        for record in records:
            if record.listed and record.ec2_id not in listed:
                # Someone has removed its tag. If the list was only late, a later one brings it
                # back.
                self._inventory.forget(record)
                continue
            if not is_over(record.described):
                await self._api.call("TerminateInstances", {"InstanceIds": [record.ec2_id]})
            record.ended_s = time.monotonic()

    async def _launch_options(
        self, launch: LaunchRequest, join_config: JoinConfig
    ) -> list[_LaunchOption]:
        """Return one way to launch the instance for each subnet, in order of preference."""
        config, setup = split_node_config(launch.node_type.node_config_json)
        machine = await find_machine(self._api, checked(config))
        script = boot_script(launch, join_config, setup, self.spec, HOOKS)
        parameters = run_parameters(
            machine,
            self._tags(launch.instance_id),
            f"roost-{self.spec.name[:100]}-{launch.instance_id}",
            user_data(script, machine.own_user_data),
        )
        subnets = await find_subnets(self._api, machine, self.settings)
        return [_LaunchOption(id, in_subnet(machine, parameters, id)) for id in subnets]

    async def _run_instance(self, instance_id: str, option: _LaunchOption) -> None:
        """Launch a machine in one subnet, idempotently.

        Every autoscaler derives the same client tokens, and takes the first that is not spent.
        """
        for spent in range(MAX_SPENT_TOKENS):
            key = f"{self.context.cluster_id}/{instance_id}/{option.subnet_id}/{spent}"
            token = {"ClientToken": hashlib.sha256(key.encode()).hexdigest()}
            try:
                answer = await self._api.call("RunInstances", option.parameters | token)
            except CloudError as error:
                if error.kind is not ErrorKind.ALREADY_USED:
                    raise
                # The token's machine is either terminated, or was launched before a parameter
                # changed.
                await self._list(instance_id)
                if instance_id in self._inventory.chosen():
                    return
                continue
            self._locations.record(_location(answer["OwnerId"]))
            described = answer["Instances"][0]
            if not is_over(described) and not self._inventory.was_ended(described["InstanceId"]):
                self._inventory.add(instance_id, described, time.monotonic(), option.subnet_id)
                self._lister.remember(self._inventory.records())
                return
        raise ProviderError(
            f"{MAX_SPENT_TOKENS} instances named {instance_id} have come and gone. Check that no "
            "other cluster has the same ROOST_CLUSTER_ID"
        )

    async def _dry_run(self, options: list[_LaunchOption]) -> None:
        """Raise if EC2 would refuse the launch. A lack of capacity is accepted, as it may pass."""
        for option in options:
            try:
                await self._api.call("RunInstances", option.parameters | {"DryRun": True})
            except CloudError as error:
                if error.kind is ErrorKind.DRY_RUN_PASSED:
                    return
                if error.kind is not ErrorKind.NO_CAPACITY:
                    raise

    async def _read_console(self, record: MachineRecord) -> None:
        """Try once to learn from a machine's console why it powered itself off.

        Failure is ignored, as EC2 may not have the output yet, or may refuse it.
        """
        record.console = ""
        # Only Nitro machines give the latest output.
        for latest in (True, False):
            parameters = {"InstanceId": record.ec2_id, "Latest": latest}
            with contextlib.suppress(ProviderError, TimeoutError):
                async with asyncio.timeout(_CONSOLE_TIMEOUT_S):
                    answer = await self._api.call("GetConsoleOutput", parameters, retry=False)
                record.console = answer.get("Output") or ""
                return

    def _tags(self, instance_id: str) -> dict[str, str]:
        return {CLUSTER_TAG: self.context.cluster_id, INSTANCE_TAG: instance_id}


def _location(account: str) -> str:
    return f"AWS account {account}"
