"""What is known of the cluster's machines. EC2's own list runs late, and keeps the dead."""

from collections.abc import Iterable
from dataclasses import dataclass

from roost.core.autoscale.reconcile import Presence, Sighting
from roost_autoscaler.providers.ec2.api import Json
from roost_autoscaler.providers.ec2.request import INSTANCE_TAG

# How long EC2's list is doubted when it lacks a machine, or shows one that was ended as alive.
LIST_LAG_S = 300.0

_BY_EC2 = "Server."
_SOLD_OUT = "Server.InsufficientInstanceCapacity"
_POWERED_OFF = "Client.InstanceInitiatedShutdown"
_FIXES = {
    "Client.VolumeLimitExceeded": "Raise the account's EBS quota, or ask for smaller volumes",
    "Client.InternalError": "Check that the head's credentials may use the volumes' KMS key",
    "Client.InvalidKMSKey.InvalidState": "Let the head's credentials use the volumes' KMS key",
    "Client.InvalidSnapshot.NotFound": "Correct the snapshot in node_config.BlockDeviceMappings",
}


def tags_of(described: Json) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in described.get("Tags", [])}


def is_over(described: Json) -> bool:
    """Whether it is past billing, and can never run again."""
    return described["State"]["Name"] in ("shutting-down", "terminated")


@dataclass
class MachineRecord:
    """One of EC2's machines. An instance has several if it was launched again, or twice."""

    instance_id: str
    described: Json
    # As it was asked for, since a terminated machine is described without one.
    subnet_id: str
    seen_s: float
    # Until then, only the answer to its launch tells of it.
    listed: bool = False
    ended_s: float | None = None
    # None until its console has been asked.
    last_words: str | None = None

    @property
    def ec2_id(self) -> str:
        return str(self.described["InstanceId"])

    @property
    def is_up(self) -> bool:
        return self.described["State"]["Name"] in ("pending", "running")

    @property
    def sold_out(self) -> bool:
        """EC2 accepted the launch, and found only afterwards that it had no room."""
        return is_over(self.described) and self._reason_code == _SOLD_OUT

    @property
    def powered_off(self) -> bool:
        return not self.is_up and self._reason_code == _POWERED_OFF

    @property
    def sighting(self) -> Sighting:
        state = self.described["State"]["Name"]
        if self.is_up:
            doing = ", and is booting or running its set-up commands" * (state == "running")
            return Sighting(Presence.UP, f"{self.ec2_id} is {state}{doing}")
        if self.powered_off:
            why = self.last_words or "a set-up command failed, or the raylet exited"
            return Sighting(
                Presence.EXITED,
                f"{self.ec2_id} powered itself off: {why}. For its output, "
                f"run `aws ec2 get-console-output --instance-id {self.ec2_id}`",
            )
        reason = self.described.get("StateReason", {}).get("Message") or "EC2 gives no reason"
        fix = f". {_FIXES[self._reason_code]}" if self._reason_code in _FIXES else ""
        detail = f"{self.ec2_id} is {state}: {reason.rstrip('.')}{fix}"
        return Sighting(Presence.EXITED, detail, evicted=self._reason_code.startswith(_BY_EC2))

    @property
    def _reason_code(self) -> str:
        return str(self.described.get("StateReason", {}).get("Code", ""))


class Inventory:
    """A terminated machine counts only if it was known alive, and until it is ended here too.

    Any other has been dealt with, by an earlier autoscaler or by an earlier cluster of this tag.
    """

    def __init__(self) -> None:
        self._records: dict[str, MachineRecord] = {}

    def add(self, instance_id: str, described: Json, now_s: float, subnet_id: str) -> None:
        record = MachineRecord(instance_id, described, subnet_id, now_s)
        self._records.setdefault(record.ec2_id, record).subnet_id = subnet_id

    def update(self, listed: Iterable[Json], now_s: float) -> None:
        for described in listed:
            ec2_id = described["InstanceId"]
            if ec2_id not in self._records and not is_over(described):
                subnet_id = described.get("SubnetId", "")
                self.add(tags_of(described)[INSTANCE_TAG], described, now_s, subnet_id)
            if record := self._records.get(ec2_id):
                record.seen_s, record.listed = now_s, True
                # A late list may still show as running what an earlier one showed as over.
                if is_over(described) or not is_over(record.described):
                    record.described = described
        self._records = {
            ec2_id: record
            for ec2_id, record in self._records.items()
            if now_s - (record.seen_s if record.ended_s is None else record.ended_s) < LIST_LAG_S
        }

    def forget(self, record: MachineRecord) -> None:
        self._records.pop(record.ec2_id, None)

    def records(self) -> list[MachineRecord]:
        """Those not yet ended: first the ones that are up, by age, on which autoscalers agree."""
        records = (record for record in self._records.values() if record.ended_s is None)
        return sorted(records, key=lambda r: (not r.is_up, r.described["LaunchTime"], r.ec2_id))

    def of(self, instance_id: str) -> list[MachineRecord]:
        return [record for record in self.records() if record.instance_id == instance_id]

    def chosen(self) -> dict[str, MachineRecord]:
        """The machine that stands for each instance.

        One that was sold out stands for none, so that its instance is launched in another subnet.
        """
        return {each.instance_id: each for each in reversed(self.records()) if not each.sold_out}

    def duplicates(self) -> list[MachineRecord]:
        chosen = self.chosen()
        alive = (record for record in self.records() if not is_over(record.described))
        return [record for record in alive if chosen[record.instance_id] is not record]

    def was_ended(self, ec2_id: str) -> bool:
        return ec2_id in self._records and self._records[ec2_id].ended_s is not None
