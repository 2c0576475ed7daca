"""Works out the bill while it folds the log, for `roost cost` and for simulated runs.

Between two batches nothing changes, so each line of the bill grows at a fixed rate. After a batch
only the machines that its events touched are split among their holders again.

Time is the log's dates and not the steady clock, which stands still while the head's machine is
down. A provider goes on charging then.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from roost.core.bill.payers import Payer, payer_of
from roost.core.bill.spend import NOTHING, WHOLE_NODE, Bill, BillLine, Spend
from roost.core.fold import apply_batch
from roost.core.model.causes import has_code
from roost.core.model.event_kinds import for_every_kind
from roost.core.model.quantities import GPU
from roost.core.model.states import InstanceState
from roost.core.state.cluster import State
from roost.core.state.demands import BundleKey, ShareKey
from roost.core.state.nodes import Instance, Node
from roost.internal import events_pb2 as events
from roost.internal import types_pb2 as types
from roost.internal.causes_pb2 import Cause

# The type of a node that was neither launched nor is the head. Nothing says what it costs.
JOINED_BY_HAND = "(joined by hand)"

_Amounts = tuple[tuple[str, int], ...]
# A payer, and the queue that its work is in. Idle has neither.
_Holder = tuple[Payer | None, str]
# What each holder has on one node, by resource.
_Held = dict[_Holder, dict[str, int]]
_Rates = list[tuple[BillLine, Spend]]
# Counts the leases that ask for no resources, in a holder's sums. No resource has this name.
_EMPTY_LEASES = ""


class _Holding(NamedTuple):
    """What one bundle, or one lease outside bundles, takes from its node."""

    node_id: str
    holder: _Holder
    amounts: _Amounts


class _Machine(NamedTuple):
    """Names what is paid for: an instance, or else a node that has none."""

    instance_id: str
    node_id: str = ""

    @classmethod
    def of(cls, node: Node) -> "_Machine":
        return cls(node.info.instance_id) if node.info.instance_id else cls("", node.id)


class Meter:
    """The bill from a date onwards, which by default is that of the state's last batch.

    Each later batch must go through `apply`, or through `note` if the caller folds the state.
    """

    def __init__(self, state: State, since_ms: int | None = None) -> None:
        self.state = state
        # By lease id or bundle, and summed by node id.
        self._holdings: dict[int | BundleKey, _Holding] = {}
        self._held: dict[str, _Held] = {}
        self._machine_rates: dict[_Machine, _Rates] = {}
        # A line's sum at any date is its rate times that date, plus its base.
        self._rates: dict[BillLine, Spend] = {}
        self._bases: dict[BillLine, Spend] = {}
        self._touched: dict[_Machine, None] = {}
        self._has_head = False
        # The instances on which no work holds anything, though some runs.
        self._kept_up: dict[_Machine, None] = {}
        for lease in state.leases.values():
            self._lease_changed(lease)
        for node in state.nodes.live.values():
            for bundle in node.bundles:
                self._reserve(bundle)
        self._touch_all()
        self._split_touched(state.date_ms if since_ms is None else since_ms)

    def apply(self, batch: events.Batch) -> None:
        """Fold the next batch of the log, and charge for what it changes from its date."""
        apply_batch(self.state, batch)
        self.note(batch)

    def note(self, batch: events.Batch) -> None:
        """Charge for the batch that was last applied to the state."""
        for event in batch.events:
            if handler := _HANDLERS.get(kind := event.WhichOneof("kind") or ""):
                handler(self, getattr(event, kind))
        self._split_touched(batch.time_ms)

    def bill(self, until_ms: int) -> Bill:
        """Return the bill up to a date, which must not be before the last batch's."""
        lines = dict(self._bases)
        for line, rate in self._rates.items():
            lines[line] = lines[line].plus(rate, until_ms)
        return Bill(lines)

    def _touch_all(self, _: object = None) -> None:
        self._has_head = self.state.head() is not None
        self._touched.update(dict.fromkeys(map(_Machine, self.state.instances.live)))
        self._touched.update(dict.fromkeys(map(_Machine.of, self.state.nodes.live.values())))

    def _instance_changed(self, event: Any) -> None:
        self._touched[_Machine(event.id)] = None
        # Its type may have passed its minimum, in either direction.
        self._touched.update(self._kept_up)

    def _node_changed(self, event: Any) -> None:
        node = self.state.nodes[event.id]
        self._touched[_Machine.of(node)] = None
        if node.info.head:
            self._touch_all()

    def _lease_changed(self, event: Any) -> None:
        # A lease outlives its demand, so its payer is looked up only once.
        before, lease = self._release(event.id), self.state.leases.get(event.id)
        if lease and not lease.bundle:
            holder = before.holder if before else self._holder(lease.demand_id, lease.share_key)
            amounts = lease.amounts_in_use if lease.allocation.amounts else ((_EMPTY_LEASES, 1),)
            self._hold(lease.id, _Holding(lease.node_id, holder, amounts))

    def _group_placed(self, event: events.GroupPlaced) -> None:
        for placed in event.bundles:
            self._reserve(BundleKey(event.id, placed.index))

    def _bundle_freed(self, bundle: types.BundleRef) -> None:
        self._release(BundleKey(bundle.group_id, bundle.index))

    def _reserve(self, bundle: BundleKey) -> None:
        self._release(bundle)
        group = self.state.groups[bundle.group_id]
        # The batch that placed it may have freed it too.
        if reserved := group.placed.get(bundle.position):
            holder = self._holder(group.id, group.share_key)
            self._hold(bundle, _Holding(reserved.node_id, holder, reserved.allocation.amounts))

    def _holder(self, demand_id: str, key: ShareKey) -> _Holder:
        return payer_of(self.state, demand_id, key.job_id), key.queue

    def _hold(self, key: int | BundleKey, holding: _Holding) -> None:
        self._holdings[key] = holding
        self._count(holding, 1)

    def _release(self, key: int | BundleKey) -> _Holding | None:
        if holding := self._holdings.pop(key, None):
            self._count(holding, -1)
        return holding

    def _count(self, holding: _Holding, times: int) -> None:
        """Add a holding to its holder's sums on its node, or with a `times` of -1 take it out."""
        node_id, holder, amounts = holding
        held = self._held.setdefault(node_id, {})
        sums = held.setdefault(holder, {})
        for name, units in amounts:
            sums[name] = sums.get(name, 0) + units * times
        if not any(sums.values()):
            del held[holder]
        if not held:
            del self._held[node_id]
        self._touched[_Machine.of(self.state.nodes[node_id])] = None

    def _split_touched(self, date_ms: int) -> None:
        """Replace the rates of each machine that was touched, from a date onwards."""
        for machine in self._touched:
            before, rates = self._machine_rates.pop(machine, []), self._rates_of(machine)
            if rates:
                self._machine_rates[machine] = rates
            if rates != before:
                self._change_rates(before, -1, date_ms)
                self._change_rates(rates, 1, date_ms)
        self._touched.clear()

    def _change_rates(self, rates: _Rates, times: int, date_ms: int) -> None:
        for line, rate in rates:
            self._bases[line] = self._bases.get(line, NOTHING).plus(rate, -times * date_ms)
            if (after := self._rates.pop(line, NOTHING).plus(rate, times)) != NOTHING:
                self._rates[line] = after

    def _rates_of(self, machine: _Machine) -> _Rates:
        """Return what a machine adds to each line in a millisecond: nothing, once it has ended."""
        state = self.state
        self._kept_up.pop(machine, None)
        if instance := state.instances.live.get(machine.instance_id):
            if self._ended_unseen(instance):
                return []
            node = state.nodes.get(instance.node_id)
            offer = node.empty.amounts if node else instance.node_type.resources
            name, price = instance.node_type.name, instance.node_type.price_micros
        elif node := state.nodes.live.get(machine.node_id):
            offer, name, price = node.empty.amounts, JOINED_BY_HAND, None
            if node.info.head:
                name = state.spec.head_type
                price = state.spec.types[name].price_micros
        else:
            return []
        held = self._held.get(node.id, {}) if node else {}
        shares = _dominant_shares(offer, held)
        if instance and held and not any(shares):
            self._kept_up[machine] = None
            if self._is_beyond_minimum(name):
                shares = [WHOLE_NODE] * len(held)
        return [
            (
                BillLine(*holder, name),
                Spend(share * (price or 0), gpus, share, share * (price is None)),
            )
            for holder, share, gpus in _split(offer, held, shares)
        ]

    def _is_beyond_minimum(self, name: str) -> bool:
        """True if a type has more instances than its minimum, so that an unused one would leave."""
        bounds = self.state.spec.bounds.get(name)
        staying = (
            each
            for each in self.state.instances.live.values()
            if each.node_type.name == name and each.state is not InstanceState.STOPPING
        )
        return any(islice(staying, bounds.minimum if bounds else 0, None))

    def _ended_unseen(self, instance: Instance) -> bool:
        """True if an instance was stopped with the cluster.

        No autoscaler is left to see it end, so that is logged only when the cluster is resumed.
        """
        if instance.state is not InstanceState.STOPPING:
            return False
        cause = instance.cause
        if cause and has_code(cause, Cause.GOES_WITH_INSTANCE):
            cause = cause.behind
        return has_code(cause, Cause.CLUSTER_SHUT_DOWN) or not self._has_head


def _dominant_shares(offer: Mapping[str, int], held: _Held) -> list[int]:
    """Return the largest part that each holder has of any one of a node's resources.

    That is how much of the node it keeps from others.
    """
    return [
        max(
            0 if name == _EMPTY_LEASES else units * WHOLE_NODE // offer[name]
            for name, units in sums.items()
        )
        for sums in held.values()
    ]


def _split(
    offer: Mapping[str, int], held: _Held, shares: list[int]
) -> Iterator[tuple[_Holder, int, int]]:
    """Yield each holder's share of a node and its GPUs there, and last what is left idle.

    Shares that add up to more than the node are scaled down alike.
    """
    claimed = max(sum(shares), WHOLE_NODE)
    idle_share, idle_gpus = WHOLE_NODE, offer.get(GPU, 0)
    for (holder, sums), dominant in zip(held.items(), shares, strict=True):
        share, gpus = dominant * WHOLE_NODE // claimed, sums.get(GPU, 0)
        idle_share, idle_gpus = idle_share - share, idle_gpus - gpus
        yield holder, share, gpus
    yield (None, ""), idle_share, idle_gpus


# By kind of event: what to note once its whole batch has been applied.
_HANDLERS: dict[str, Callable[[Meter, Any], None]] = for_every_kind(
    {
        "spec_applied": Meter._touch_all,
        **dict.fromkeys(["node_joined", "node_died"], Meter._node_changed),
        **dict.fromkeys(["instance_launched", "instance_stopping"], Meter._instance_changed),
        "instance_ended": Meter._instance_changed,
        **dict.fromkeys(["lease_granted", "lease_lent", "lease_ended"], Meter._lease_changed),
        "group_placed": Meter._group_placed,
        "bundle_freed": Meter._bundle_freed,
    },
    ignored="""nominations_set move_planned move_ended preemption_started preemption_called_off
        autoscaler_changed node_refused node_use_changed drain_started drain_called_off
        job_started job_ended floor_set try_started job_requeued job_deleted job_failed
        backlog_changed backlog_ended reason_changed preference_dropped hold_started hold_ended
        work_observed actor_created actor_scheduled actor_started actor_restarting actor_died
        actor_adopted actor_unscheduled group_created group_removed group_yielded lease_recalled
        lease_revoked lease_preparing lease_blocked instance_earmarked instance_stop_failed
        instance_delayed type_backed_off launches_deferred""",
)
