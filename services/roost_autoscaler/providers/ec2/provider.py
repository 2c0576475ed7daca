"""Nodes as EC2 instances."""

import asyncio
import contextlib
import hashlib
import math
import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import structlog

from roost.config.launcher.aws import give_up_after_s, split_node_config
from roost.core.autoscale.reconcile import Sighting
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import TOKEN
from roost_autoscaler.providers.ec2.api import PAGE_SIZE, Ec2Api, Json, filters
from roost_autoscaler.providers.ec2.errors import CAPACITY_FIX, Ec2Error, ErrorKind
from roost_autoscaler.providers.ec2.inventory import (
    LIST_LAG_S,
    Inventory,
    MachineRecord,
    is_over,
    tags_of,
)
from roost_autoscaler.providers.ec2.lookups import find_machine, find_subnets
from roost_autoscaler.providers.ec2.request import (
    CLUSTER_TAG,
    INSTANCE_TAG,
    checked,
    in_subnet,
    run_parameters,
)
from roost_autoscaler.providers.ec2.user_data import PowerOffTimeouts, last_words, user_data
from roost_autoscaler.providers.interface import (
    LaunchRequest,
    Provider,
    ProviderContext,
    ProviderError,
)
from roost_autoscaler.providers.join_config import JoinConfig, invite
from roost_autoscaler.providers.places import Places

# However often the log wakes the autoscaler.
LIST_GAP_S = 1.0
# For a launch from the cluster's last moments to be listed.
SETTLE_S = 3.0
# For this long, a subnet that had no room for a type is its last choice.
SOLD_OUT_S = 300.0
# An instance id comes round again only if the cluster lost its log, or its machine went unseen.
MAX_SPENT_TOKENS = 10

_CONSOLE_TIMEOUT_S = 5.0
_ACCOUNT_FIX = "Set AWS_PROFILE, or the key variables, to credentials of that account"
# A cluster that is only being checked has no head yet.
_NO_INVITATION = JoinConfig("head:1", {TOKEN.file: b"none"})

log = structlog.get_logger()


class _Order(NamedTuple):
    """One way to launch an instance."""

    subnet_id: str
    parameters: Json


class Ec2Provider(Provider):
    """A client token holds only within a zone, so it prevents most duplicates and not all.

    Two autoscalers, or one that restarts, may each succeed in a different subnet before EC2 lists
    either machine. Whoever then lists both ends the younger.
    """

    poll_s = 5.0
    list_lag_s = LIST_LAG_S

    def __init__(self, site: ProviderContext, spec: ClusterSpec) -> None:
        super().__init__(site, spec)
        self._api = Ec2Api(self.settings.get("region"))
        self._inventory = Inventory()
        self._places = Places(site)
        # Whose machines were listed last.
        self._account = ""
        self._list_at_s = 0.0
        # By node type and subnet.
        self._sold_out_s: dict[tuple[str, str], float] = {}

    async def instances(self) -> dict[str, Sighting]:
        await asyncio.sleep(self._list_at_s - time.monotonic())
        self._list_at_s = time.monotonic() + LIST_GAP_S
        listed = await self._list()
        for record in self._inventory.duplicates():
            log.warning("launched twice", instance=record.instance_id, ending=record.ec2_id)
            try:
                await self._end([record], listed)
            except ProviderError as error:
                log.warning("cannot end a duplicate", ec2_id=record.ec2_id, error=str(error))
        chosen = self._inventory.chosen()
        unread = [each for each in chosen.values() if each.powered_off and each.last_words is None]
        await asyncio.gather(*map(self._read_console, unread))
        return {id: record.sighting for id, record in self._inventory.chosen().items()}

    async def launch(self, launch: LaunchRequest) -> None:
        id, type_name = launch.instance_id, launch.node_type.name
        if id in self._inventory.chosen():
            return
        orders = await self._orders(launch, await invite(self.site.state_dir))
        orders.sort(key=lambda order: self._last_sold_out_s(type_name, order.subnet_id))
        # What is left of this instance are machines that EC2 accepted and then had no room for.
        late = {each.subnet_id: each for each in self._inventory.of(id)}
        causes = []
        for order in orders:
            if record := late.get(order.subnet_id):
                causes.append(record.sighting.detail)
            else:
                try:
                    await self._run(id, order)
                    return
                except Ec2Error as error:
                    # After any other error, the next subnet would fail too or make a duplicate.
                    if error.kind is not ErrorKind.NO_CAPACITY or len(orders) == 1:
                        raise
                    causes.append(error.cause)
            self._sold_out_s[type_name, order.subnet_id] = time.monotonic()
        tried = f" (no room in any of {len(orders)} subnets)" * (len(orders) > 1)
        raise ProviderError(f"{causes[-1]}{tried}. {CAPACITY_FIX}")

    async def terminate(self, instance_id: str) -> None:
        listed = await self._list(instance_id)
        await self._end(self._inventory.of(instance_id), listed)

    async def check(self, needed: Collection[str] = ()) -> None:
        await self._list()
        for name, node_type in self.spec.types.items():
            if self.spec.bounds[name].maximum:
                try:
                    launch = LaunchRequest("check-0", node_type, "check-0")
                    await self._dry_run(await self._orders(launch, _NO_INVITATION))
                except ProviderError as error:
                    raise ProviderError(f"node type {name}: {error}") from None

    async def release(self) -> None:
        await asyncio.sleep(SETTLE_S)
        listed = await self._list()
        for record in self._inventory.records():
            await self._end([record], listed)
        await self._check_off_account()

    async def close(self) -> None:
        self._api.close()

    async def _check_off_account(self) -> None:
        """STS is asked only if no machine shows the account, as a private VPC may not reach it."""
        if not (noted := self._places.noted()):
            return
        try:
            account = self._account or (await self._api.call("GetCallerIdentity", {}))["Account"]
        except ProviderError as error:
            cause = f"these credentials may be of another: {error}"
            raise self._places.unseen(noted[0], cause) from None
        self._places.check_off(_place(account), _ACCOUNT_FIX)

    async def _list(self, instance_id: str = "") -> set[str]:
        """Bring the inventory up to date. Returns EC2's ids of those seen to have our tags."""
        wanted = self._tags(instance_id) if instance_id else {CLUSTER_TAG: self.site.cluster_id}
        parameters = filters({f"tag:{key}": value for key, value in wanted.items()})
        reservations = await self._api.every(
            "DescribeInstances", "Reservations", parameters | {"MaxResults": PAGE_SIZE}
        )
        ours = [
            (reservation["OwnerId"], described)
            for reservation in reservations
            for described in reservation["Instances"]
            # Checked again here, since a filter reads * and ? as wildcards.
            if wanted.items() <= (tags := tags_of(described)).items() and INSTANCE_TAG in tags
        ]
        self._account = ours[0][0] if ours else ""
        if not all(is_over(described) for _, described in ours):
            self._places.note(_place(self._account))
        self._inventory.update((described for _, described in ours), time.monotonic())
        return {described["InstanceId"] for _, described in ours}

    async def _end(self, records: Iterable[MachineRecord], listed: set[str]) -> None:
        """The one place that terminates: what has our tags now, or has just been given them."""
        for record in records:
            if record.listed and record.ec2_id not in listed:
                # Someone took its tag off. If the list was only late, a later one brings it back.
                self._inventory.forget(record)
                continue
            if not is_over(record.described):
                await self._api.call("TerminateInstances", {"InstanceIds": [record.ec2_id]})
            record.ended_s = time.monotonic()

    async def _orders(self, launch: LaunchRequest, invitation: JoinConfig) -> list[_Order]:
        config, setup = split_node_config(launch.node_type.node_config_json)
        machine = await find_machine(self._api, checked(config))
        patience = PowerOffTimeouts(
            math.ceil(self.spec.launch_timeout_ms / 1000), give_up_after_s(self.settings)
        )
        parameters = run_parameters(
            machine,
            self._tags(launch.instance_id),
            f"roost-{self.spec.name[:100]}-{launch.instance_id}",
            user_data(launch, invitation, setup, patience, machine.own_user_data),
        )
        subnets = await find_subnets(self._api, machine, self.settings)
        return [_Order(id, in_subnet(machine, parameters, id)) for id in subnets]

    async def _run(self, instance_id: str, order: _Order) -> None:
        """Every autoscaler derives the same tokens, and takes the first that is not spent."""
        for spent in range(MAX_SPENT_TOKENS):
            key = f"{self.site.cluster_id}/{instance_id}/{order.subnet_id}/{spent}"
            token = {"ClientToken": hashlib.sha256(key.encode()).hexdigest()}
            try:
                answer = await self._api.call("RunInstances", order.parameters | token)
            except Ec2Error as error:
                if error.kind is not ErrorKind.TOKEN_SPENT:
                    raise
                # Its machine is either over, or was launched before some parameter changed.
                await self._list(instance_id)
                if instance_id in self._inventory.chosen():
                    return
                continue
            self._places.note(_place(answer["OwnerId"]))
            described = answer["Instances"][0]
            if not is_over(described) and not self._inventory.was_ended(described["InstanceId"]):
                self._inventory.add(instance_id, described, time.monotonic(), order.subnet_id)
                return
        raise ProviderError(
            f"{MAX_SPENT_TOKENS} instances named {instance_id} have come and gone. Check that no "
            "other cluster has the same ROOST_CLUSTER_ID"
        )

    async def _dry_run(self, orders: list[_Order]) -> None:
        """A lack of room passes, as it may be over by the time of a launch."""
        for order in orders:
            try:
                await self._api.call("RunInstances", order.parameters | {"DryRun": True})
            except Ec2Error as error:
                if error.kind is ErrorKind.DRY_RUN_PASSED:
                    return
                if error.kind is not ErrorKind.NO_CAPACITY:
                    raise

    async def _read_console(self, record: MachineRecord) -> None:
        """Read once, and in no way needed: EC2 may not have the output yet, or may refuse it."""
        record.last_words = ""
        # Only Nitro machines give the latest output.
        for latest in (True, False):
            parameters = {"InstanceId": record.ec2_id, "Latest": latest}
            with contextlib.suppress(ProviderError, TimeoutError):
                async with asyncio.timeout(_CONSOLE_TIMEOUT_S):
                    answer = await self._api.call("GetConsoleOutput", parameters, retry=False)
                record.last_words = last_words(answer.get("Output") or "")
                return

    def _last_sold_out_s(self, type_name: str, subnet_id: str) -> float:
        """The same for all that have had room lately, so that those keep their order."""
        at_s = self._sold_out_s.get((type_name, subnet_id), -math.inf)
        return at_s if time.monotonic() < at_s + SOLD_OUT_S else -math.inf

    def _tags(self, instance_id: str) -> dict[str, str]:
        return {CLUSTER_TAG: self.site.cluster_id, INSTANCE_TAG: instance_id}


def _place(account: str) -> str:
    return f"AWS account {account}"
