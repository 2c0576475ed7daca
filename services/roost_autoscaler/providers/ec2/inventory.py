"""The EC2 provider's in-memory record of the cluster's machines.

EC2's own list is not enough, as it lags behind launches and keeps terminated machines.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from roost.core.autoscale.reconcile import Presence, Sighting
from roost_autoscaler.providers.cloud.boot_script import BOOTING, ended_itself
from roost_autoscaler.providers.cloud.calls import Json
from roost_autoscaler.providers.ec2.request import INSTANCE_TAG

# How long a record is kept after EC2 last showed its machine, or after it was terminated here.
# Within this time, a list that lacks the machine or shows it alive may only be late.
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
    """True if a machine is no longer billed, and can never run again."""
    return described["State"]["Name"] in ("shutting-down", "terminated")


@dataclass
class MachineRecord:
    """One of EC2's machines. An instance has several if it was launched again, or twice."""

    instance_id: str
    described: Json
    # The subnet that was requested. EC2 describes a terminated machine without one.
    subnet_id: str
    seen_s: float
    # False until EC2's list has shown the machine, which is then known only from its launch.
    listed: bool = False
    # When this provider terminated the machine, or accepted that it is terminated.
    ended_s: float | None = None
    # The console's output, if the machine powered itself off. None until that has been read.
    console: str | None = None

    @property
    def ec2_id(self) -> str:
        return str(self.described["InstanceId"])

    @property
    def zone(self) -> str:
        return str(self.described.get("Placement", {}).get("AvailabilityZone", ""))

    @property
    def is_up(self) -> bool:
        return self.described["State"]["Name"] in ("pending", "running")

    @property
    def sold_out(self) -> bool:
        """True if EC2 accepted the launch, and found only afterwards that it had no capacity."""
        return is_over(self.described) and self._reason_code == _SOLD_OUT

    @property
    def powered_off(self) -> bool:
        return not self.is_up and self._reason_code == _POWERED_OFF

    @property
    def sighting(self) -> Sighting:
        """Whether the machine is up, and otherwise why it ended."""
        state = self.described["State"]["Name"]
        if self.is_up:
            doing = f", and {BOOTING}" if state == "running" else ""
            return Sighting(Presence.UP, f"{self.ec2_id} is {state}{doing}")
        if self.powered_off:
            hint = f"For its output, run `aws ec2 get-console-output --instance-id {self.ec2_id}`"
            return ended_itself(self.ec2_id, self.console or "", hint)
        reason = self.described.get("StateReason", {}).get("Message") or "EC2 gives no reason"
        fix = f". {_FIXES[self._reason_code]}" if self._reason_code in _FIXES else ""
        detail = f"{self.ec2_id} is {state}: {reason.rstrip('.')}{fix}"
        return Sighting(Presence.EXITED, detail, evicted=self._reason_code.startswith(_BY_EC2))

    @property
    def _reason_code(self) -> str:
        return str(self.described.get("StateReason", {}).get("Code", ""))


class Inventory:
    """The machines that this provider has launched or seen alive, by EC2's id.

    A terminated machine counts only if it was known alive, and only until it is ended here too. Any
    other was dealt with by an earlier autoscaler, or by an earlier cluster with this tag.
    """

    def __init__(self) -> None:
        self._records: dict[str, MachineRecord] = {}

    def add(self, instance_id: str, described: Json, now_s: float, subnet_id: str) -> None:
        record = MachineRecord(instance_id, described, subnet_id, now_s)
        self._records.setdefault(record.ec2_id, record).subnet_id = subnet_id

    def update(self, listed: Iterable[Json], now_s: float, unknown: Iterable[str] = ()) -> None:
        """Merge in a list from EC2, and drop the records that are older than `LIST_LAG_S`.

        `unknown` are the machines that the list could not cover, whose records are kept.
        """
        for ec2_id in self._records.keys() & unknown:
            self._records[ec2_id].seen_s = now_s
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
        for record in list(self._records.values()):
            since_s = record.seen_s if record.ended_s is None else record.ended_s
            if now_s - since_s >= LIST_LAG_S:
                self.forget(record)

    def forget(self, record: MachineRecord) -> None:
        self._records.pop(record.ec2_id, None)

    def records(self) -> list[MachineRecord]:
        """Return the machines not yet ended here: those that are up first, then oldest first.

        Every autoscaler arrives at the same order, so all choose the same one among duplicates.
        """
        records = (record for record in self._records.values() if record.ended_s is None)
        return sorted(records, key=lambda r: (not r.is_up, r.described["LaunchTime"], r.ec2_id))

    def of(self, instance_id: str) -> list[MachineRecord]:
        return [record for record in self.records() if record.instance_id == instance_id]

    def chosen(self) -> dict[str, MachineRecord]:
        """Return the machine that stands for each instance.

        A machine that was sold out stands for none, so that its instance is launched in another
        subnet.
        """
        return {each.instance_id: each for each in reversed(self.records()) if not each.sold_out}

    def duplicates(self) -> list[MachineRecord]:
        """Return the live machines whose instance has another machine chosen."""
        chosen = self.chosen()
        alive = (record for record in self.records() if not is_over(record.described))
        return [record for record in alive if chosen[record.instance_id] is not record]

    def was_ended(self, ec2_id: str) -> bool:
        return ec2_id in self._records and self._records[ec2_id].ended_s is not None
