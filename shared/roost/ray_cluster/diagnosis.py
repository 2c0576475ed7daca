"""Runs Roost's scheduler and reasons on one reading of Ray, and compares that with what Ray did.

Work that Roost would place, or launch a node for, may be a miss of Ray's, or Ray may be about to
act. So one reading gives only suspicions, and a miss takes a second that shows the same.
"""

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from roost.core.explain.asks import needs
from roost.core.explain.explainer import Explainer
from roost.core.explain.inside_group import waiting_for_group
from roost.core.feasibility.evidence import WaitReason
from roost.core.feasibility.reasons import forecast_reasons, wait_reasons
from roost.core.fit.resources import copies
from roost.core.model.phrases import listed, sentence
from roost.core.model.quantities import DEVICE_RESOURCES
from roost.core.model.reasons import Outlook, ReasonCode, Wording
from roost.core.model.shapes import Shape
from roost.core.plan.problem import new_nodes
from roost.core.schedule.scheduler import schedule
from roost.core.state.demands import Ask, Backlog, BundleKey, Demand, Floor, Group
from roost.internal.events_pb2 import BacklogChanged, Event
from roost.ray_cluster import misses
from roost.ray_cluster.findings import Diagnosis, RayCode, RayDemand, RayFinding, RayPlacement
from roost.ray_cluster.requests import plain_name
from roost.ray_cluster.waiting import WaitingWork

# Ray's autoscaler runs every 5 s, so one that is silent for this long has stopped.
AUTOSCALER_TIMEOUT_S = 15.0
# The scheduler grants one lease at a time, so a backlog is tried only this far.
_MAX_TRIED = 5000
_NO_FILE = "Give --cluster FILE to learn whether a node type or a cap is in the way."
_RUN_INSIDE = "Run this command on the head, from where the raylets can be reached."
_NO_REPORT = (
    "What Ray's autoscaler is launching: it publishes no state. It may be off, have crashed at "
    "its start, or be the first version (v1), which `ray status` can show."
)


def diagnose(
    waiting: WaitingWork,
    earlier: Diagnosis | None = None,
    autoscaler_ran: bool = True,
) -> Diagnosis:
    """Say why each thing in a reading waits. Nothing is a miss unless `earlier` suspected it.

    `autoscaler_ran` is False if Ray's autoscaler should have run since then, and has not. This
    changes the model's state, in which it places whatever fits.
    """
    return _Diagnoser(waiting, earlier, autoscaler_ran).diagnosis()


class _Diagnoser:
    """One diagnosis. Building it runs Roost's scheduler on a state made from the reading."""

    def __init__(
        self, waiting: WaitingWork, earlier: Diagnosis | None, autoscaler_ran: bool
    ) -> None:
        reading = waiting.reading
        self.reading, self.earlier, self.autoscaler_ran = reading, earlier, autoscaler_ran
        self.model, self.state, self.waiting = waiting.model, waiting.state, waiting
        self.scaling = reading.status.scaling if reading.status.HasField("scaling") else None
        self.suspicions: dict[Hashable, int] = {}
        self.awaits_autoscaler = False
        self._findings_by_ask: dict[Hashable, RayFinding] = {}
        self.demands = {id: d for id in self.waiting.subjects if (d := self.state.demand(id))}
        # These three are as they were before the scheduler ran.
        self.asks = {id: d.ask for id, d in self.demands.items() if not isinstance(d, Floor)}
        self.unplaced = {id: d.unplaced for id, d in self.demands.items() if isinstance(d, Group)}
        self.counts = {id: demand.unmet for id, demand in self.demands.items()}
        self._schedule()
        self.reasons = wait_reasons(self.state, reading.time_ms)
        self._explainer = Explainer(self.state, reading.time_ms)

    def _schedule(self) -> None:
        """Run the scheduler, with each large backlog cut down to _MAX_TRIED meanwhile."""
        large = [
            d for d in self.demands.values() if isinstance(d, Backlog) and d.unmet > _MAX_TRIED
        ]
        for backlog in large:
            self._set_wanted(backlog, _MAX_TRIED)
        schedule(self.model.turn)
        for backlog in (each for each in large if each.unmet):
            self._set_wanted(backlog, self.counts[backlog.id])

    def _set_wanted(self, backlog: Backlog, leases: int) -> None:
        changed = BacklogChanged(id=backlog.id, name=backlog.name, wanted=leases)
        self.model.turn.emit(Event(backlog_changed=changed))

    def diagnosis(self) -> Diagnosis:
        """Judge all that waits, and return the findings in order of outlook."""
        found: dict[str, list[RayFinding]] = {}
        # Groups come first, so each is judged before the work inside it.
        for id, demand in self.demands.items():
            found[id] = self._behind_group(demand, found) or self._findings(demand)
        entries = [(self.waiting.subjects[id], each) for id in found for each in found[id]]
        entries += [(each[0], self._once_it_lasts(*each)) for each in self.waiting.settled]
        entries += [(each[0], self._uncounted(*each)) for each in self.waiting.uncounted]
        order = list(Outlook)
        entries.sort(key=lambda entry: order.index(entry[1].outlook))
        return Diagnosis(
            self.reading.time_ms,
            entries,
            self._unseen(),
            self.model.mismatches,
            self.suspicions,
            self.awaits_autoscaler,
        )

    def _behind_group(self, demand: Demand, found: dict[str, list[RayFinding]]) -> list[RayFinding]:
        """Return the one finding of work whose bundle is not placed yet, and otherwise none."""
        ask = self.asks.get(demand.id)
        if not isinstance(ask, Ask) or not ask.bundle or ask.bundle.group_id not in found:
            return []
        group = self.state.groups.live[ask.bundle.group_id]
        if set(group.named(ask.bundle.position)).isdisjoint(self.unplaced[group.id]):
            return []
        cause = found[group.id][0]
        words = waiting_for_group(group, cause.code, cause.wording)
        return [
            RayFinding(ReasonCode.WAITING_FOR_GROUP, cause.outlook, self.counts[demand.id], words)
        ]

    def _findings(self, demand: Demand) -> list[RayFinding]:
        """Return a finding for the part of a demand that fits, and one for each of its reasons."""
        subject, findings = self.waiting.subjects[demand.id], []
        if placements := self._placements(demand):
            findings.append(self._fits(subject, demand, placements))
        for reason in self.reasons.get(demand.id, ()):
            # Thousands of equal actors may wait, and each judgement looks at every node.
            alike = self.asks.get(demand.id), reason.code, subject.unmodelled, subject.infeasible
            if alike not in self._findings_by_ask:
                self._findings_by_ask[alike] = self._for_ray(subject, demand, reason)
            findings.append(self._findings_by_ask[alike]._replace(times=reason.times))
        return findings

    def _for_ray(self, subject: RayDemand, demand: Demand, reason: WaitReason) -> RayFinding:
        """Correct the core's reason where it assumes Roost's autoscaler or full knowledge."""
        finding = RayFinding(
            reason.code, reason.outlook, reason.times, self._explainer.wording(reason)
        )
        in_bundle = self._is_in_bundle(demand)
        if finding.code in (ReasonCode.PLANNING, ReasonCode.RATE_LIMITED):
            finding = self._needs_launch(subject, demand, finding)
        elif finding.code in (ReasonCode.BUSY, ReasonCode.NO_NODE_TYPE) and not in_bundle:
            finding = self._does_not_fit(subject, demand, finding)
        elif finding.code is ReasonCode.DEADLOCK:
            fix = "Remove one of those groups and create it again: in Ray, none lets go by itself."
            finding = finding._replace(wording=finding.wording._replace(fix=fix))
        if reason.outlook is Outlook.NEVER and self._may_be_launched_for(subject, demand):
            finding = finding.adding(
                f"Yet Ray is launching {listed(self.reading.launching)}, and has not called this "
                "infeasible: check that the file is the one that it runs on."
            )
        is_full = finding.code in (ReasonCode.BUSY, ReasonCode.BUNDLE_FULL)
        if is_full and self._rests_on_a_guess(demand):
            finding = finding.adding("Some devices' shares are worked out from sums alone.")
        if subject.unmodelled and finding.outlook is not Outlook.COMING:
            finding = finding.adding(f"It also has {subject.unmodelled}, which this leaves out.")
        return finding

    def _once_it_lasts(self, subject: RayDemand, finding: RayFinding) -> RayFinding:
        """Return the finding, or STARTING for an odd one that only one reading has shown.

        Replies that were given moments apart can disagree about what has just come or gone.
        """
        is_odd = finding.code in (RayCode.CANNOT_TELL, ReasonCode.PREPARING_ENV)
        if is_odd and not self._still_waits(subject, ("odd", subject.id), 1):
            return RayFinding.of(
                ReasonCode.STARTING, finding.times, Wording("Ray has just taken it up.")
            )
        return finding

    def _uncounted(self, subject: RayDemand, shape: Shape, times: int) -> RayFinding:
        """Judge work that waits for a node, and that Ray does not count as demand.

        Ray's list of tasks lags by a second or so, so this too takes two readings.
        """
        needed = needs(Ask(shape, shape))
        if not self._persists(("uncounted", subject.id, subject.since_ms), times):
            return RayFinding.of(
                ReasonCode.STARTING, times, Wording(f"{needed} Ray is placing it.")
            )
        words = Wording(
            f"{needed} Ray has it waiting for a node, and does not count it as demand. That is so "
            "for work that a node affinity ties to a full node, and while a worker starts.",
            "If it has a NodeAffinitySchedulingStrategy, free that node or make it soft. If not, "
            "see the runtime_env_setup logs.",
        )
        return RayFinding.of(RayCode.CANNOT_TELL, times, words)

    def _placements(self, demand: Demand) -> tuple[RayPlacement, ...]:
        """Return where Roost's scheduler has put the demand."""
        state, title = self.state, self.model.node_title
        if isinstance(demand, Group):
            return tuple(
                RayPlacement(r.node_id, title(r.node_id), demand.bundles[i], r.allocation.shares, i)
                for i in self.unplaced[demand.id]
                if (r := demand.placed.get(i))
            )
        leasing = state.lease_demand(demand.id)
        placements = Counter(
            RayPlacement(
                lease.node_id,
                title(lease.node_id),
                demand.ask.shapes[0],
                lease.allocation.shares,
                lease.bundle.position if lease.bundle else None,
            )
            for lease in (state.leases[id] for id in sorted(leasing.leases if leasing else ()))
        )
        return tuple(placement._replace(times=times) for placement, times in placements.items())

    def _fits(
        self, subject: RayDemand, demand: Demand, placements: tuple[RayPlacement, ...]
    ) -> RayFinding:
        """Judge work that Roost's scheduler has placed, and that waits in Ray."""
        ask, times = self.asks[demand.id], self.counts[demand.id] - demand.unmet
        where = misses.nodes_of(placements)
        # Tasks that flow through a node change what is free there, or how many wait.
        free = () if isinstance(demand, Group) else tuple(map(self._free, placements))
        if not self._still_waits(subject, ("placement", demand.id, free), self.counts[demand.id]):
            words = Wording(f"{needs(ask)} It fits on {where}, and Ray may be about to place it.")
            return RayFinding.of(ReasonCode.STARTING, times, words)
        if subject.unmodelled:
            detail = f"{needs(ask)} That is free on {where}, but it also has {subject.unmodelled}."
            fix = "Check whether that rules those nodes out."
            return RayFinding.of(RayCode.CANNOT_TELL, times, Wording(detail, fix))
        if any(
            placement.shares and self._is_guessed(demand, placement) for placement in placements
        ):
            seen = all(
                bytes.fromhex(placement.node_id) in self.reading.workers for placement in placements
            )
            words = Wording(
                f"{needs(ask)} By the sums it fits on {where}. Which devices are free there could "
                "not be seen, and most likely what is free is split over several.",
                "Add a node, or end some work there." if seen else _RUN_INSIDE,
            )
            return RayFinding.of(RayCode.CANNOT_TELL, times, words)
        if isinstance(ask, Ask):
            words = misses.missed_lease(self.state, ask, placements)
        else:
            words = misses.missed_group(self.state.groups.live[demand.id], ask, placements)
        return RayFinding.of(RayCode.RAY_MISSED_PLACEMENT, times, words)._replace(
            assignment=placements
        )

    def _needs_launch(self, subject: RayDemand, demand: Demand, finding: RayFinding) -> RayFinding:
        """Judge work that Roost's autoscaler would launch for, and Ray's has not."""
        launch = self._launches.get(demand.id, Counter())
        if self.reading.launching or not launch or not self._autoscaler_has_seen(subject, demand):
            return finding
        needed = f"{needs(demand.ask)} That takes {misses.more_nodes(launch)},"
        if not self.state.spec.autoscaling:
            detail = f"{needed} which the file asks for and which has not joined."
            words = Wording(detail, "See why that node's pod or machine has not started.")
            return RayFinding.of(RayCode.NEEDS_NODE, finding.times, words)
        if self.scaling is not None and not self.autoscaler_ran:
            detail = f"{needed} and Ray's autoscaler has stopped reporting."
            words = Wording(detail, f"See {misses.AUTOSCALER_LOG}.")
            return RayFinding.of(ReasonCode.AUTOSCALER_DOWN, finding.times, words)
        if misses.fits_by_sums(self.state, demand):
            why = misses.MISCOUNT
        elif self.scaling is None:
            detail = f"{needed} and whether Ray is launching one cannot be seen."
            words = Wording(detail, f"See `ray status`, and {misses.AUTOSCALER_LOG}.")
            return RayFinding.of(RayCode.NEEDS_NODE, finding.times, words)
        elif subject.infeasible:
            why = "Ray's autoscaler calls it infeasible: it missed that, or runs on another file."
        else:
            why = "Ray's autoscaler has seen it, and launches nothing."
        words = misses.missed_launch(self.state, demand, launch, why)
        return RayFinding.of(RayCode.RAY_MISSED_LAUNCH, finding.times, words)

    def _does_not_fit(self, subject: RayDemand, demand: Demand, finding: RayFinding) -> RayFinding:
        """Judge work that fits no running node.

        With no cluster file the core knows no node types, so this goes by what Ray's autoscaler
        reports.
        """
        if self.state.knows_node_types:
            return finding
        detail, fix = finding.wording
        may_launch = not (isinstance(demand, Floor) or subject.infeasible)
        if may_launch and misses.fits_by_sums(self.state, demand):
            if self._still_waits(subject, ("sums", demand.ask), self.counts[demand.id]):
                scales = self.scaling is not None
                detail, fix = misses.stuck_by_sums(self.state, demand.ask, finding.wording, scales)
            return finding._replace(wording=Wording(detail, f"{fix} {_NO_FILE}"))
        failures = list(self.model.failures())
        if self.reading.launching and not subject.infeasible:
            detail += f" Ray is launching {listed(self.reading.launching)}, perhaps for it."
            return RayFinding.of(ReasonCode.NODE_LAUNCHING, finding.times, Wording(detail))
        if failures and not subject.infeasible:
            last = failures[-1]
            detail += " " + sentence(f"a launch of {last.node_type} failed: {last.error}")
            words = Wording(detail, "Mend what the provider reports.")
            return RayFinding.of(ReasonCode.LAUNCH_FAILING, finding.times, words)
        if subject.infeasible:
            detail += (
                " Ray's autoscaler launches nothing for it: no type suits, or a cap is reached."
            )
        elif may_launch and self.scaling is not None:
            if (
                not self._autoscaler_has_seen(subject, demand)
                and finding.code is not ReasonCode.BUSY
            ):
                detail += " Ray's autoscaler has yet to look at it."
                return RayFinding.of(ReasonCode.PLANNING, finding.times, Wording(detail))
            if not self.autoscaler_ran:
                detail += " Ray's autoscaler has stopped reporting."
                words = Wording(detail, f"See {misses.AUTOSCALER_LOG}.")
                return RayFinding.of(ReasonCode.AUTOSCALER_DOWN, finding.times, words)
        finding = finding._replace(wording=Wording(detail, f"{fix} {_NO_FILE}"))
        if finding.code is ReasonCode.BUSY or (
            subject.infeasible and self._has_impossible_shape(demand)
        ):
            return finding
        outlook = Outlook.NEVER if subject.infeasible else Outlook.STUCK
        return finding._replace(code=RayCode.NEEDS_NODE, outlook=outlook)

    def _persists(self, suspicion: Hashable, count: int) -> bool:
        """Note the suspicion. True if the earlier reading had it too, and no fewer wait now."""
        self.suspicions[suspicion] = count
        before = self.earlier.suspicions.get(suspicion) if self.earlier else None
        return before is not None and count >= before

    def _still_waits(self, subject: RayDemand, suspicion: Hashable, count: int) -> bool:
        """True if the suspicion persists, and is about the same work as in the earlier reading.

        A steady stream looks the same on each reading, but its oldest task is a new one.
        """
        is_new = self.earlier is not None and subject.since_ms > self.earlier.time_ms
        return self._persists(suspicion, count) and not is_new

    def _autoscaler_has_seen(self, subject: RayDemand, demand: Demand) -> bool:
        """True if Ray's autoscaler was given time to launch for the demand since the last reading.

        It also sets `awaits_autoscaler`, so that the caller gives it that time before the next.
        """
        self.awaits_autoscaler = self.scaling is not None
        return self._still_waits(subject, ("launch", demand.ask), 1)

    def _may_be_launched_for(self, subject: RayDemand, demand: Demand) -> bool:
        """True if Ray is launching nodes that may be for this, whatever the cluster file says."""
        by_the_file = self.state.knows_node_types and not self._is_in_bundle(demand)
        return by_the_file and bool(self.reading.launching) and not subject.infeasible

    def _free(self, placement: RayPlacement) -> Hashable:
        """Return what is free on the placement's node, to compare between readings.

        Only the resources that it asks for count, since other work comes and goes beside what is
        stuck.
        """
        names = dict(placement.shape.amounts)
        available = self.model.nodes[placement.node_id].available.items()
        return placement.node_id, frozenset(p for p in available if plain_name(p[0])[0] in names)

    def _is_in_bundle(self, demand: Demand) -> bool:
        return isinstance(ask := self.asks.get(demand.id), Ask) and ask.bundle is not None

    def _is_guessed(self, demand: Demand, placement: RayPlacement) -> bool:
        """True if the devices of that node or bundle were shared out by a guess."""
        ask, bundle = self.asks[demand.id], None
        if isinstance(ask, Ask) and ask.bundle and placement.bundle is not None:
            bundle = BundleKey(ask.bundle.group_id, placement.bundle)
        return (placement.node_id, bundle) in self.model.guessed

    def _rests_on_a_guess(self, demand: Demand) -> bool:
        """True if it needs devices, and some that it could use were shared out by a guess."""
        ask = self.asks[demand.id]
        group_id = ask.bundle.group_id if isinstance(ask, Ask) and ask.bundle else None
        uses_devices = any(n in DEVICE_RESOURCES for shape in ask.shapes for n, _ in shape.amounts)
        guessed_in = {bundle.group_id if bundle else None for _, bundle in self.model.guessed}
        return uses_devices and group_id in guessed_in

    def _has_impossible_shape(self, demand: Demand) -> bool:
        """True if it asks for a shape that no running node could hold, even when empty."""
        shapes = [s for s, _ in demand.shapes] if isinstance(demand, Floor) else demand.ask.shapes
        nodes = self.state.nodes.live.values()
        return any(not any(copies(node.empty, shape) for node in nodes) for shape in set(shapes))

    @cached_property
    def _launches(self) -> dict[str, Counter[str]]:
        """By demand id, the new nodes that Roost's planner would launch for it and its equals."""
        forecast = forecast_reasons(self.state, self.reading.time_ms)[0]
        planned_nodes = forecast.now.plan.planned_nodes
        if any(forecast.now.plan.unassigned):
            planned_nodes = planned_nodes + forecast.after_leaving.plan.planned_nodes
        launches: dict[str, Counter[str]] = {}
        for request_index, queue in enumerate(forecast.queues):
            launch = new_nodes(
                nodes
                for nodes in planned_nodes
                if any(each.request_index == request_index for each in nodes.assignments)
            )
            if launch:
                for demand in queue.demands:
                    launches[demand.id] = launch
        return launches

    def _unseen(self) -> list[str]:
        """Return sentences on what this diagnosis could not see."""
        unseen, nodes = list(self.reading.unseen), self.state.nodes.live
        if guessed := sorted({nodes[id].title for id, _ in self.model.guessed}):
            unseen.append(
                f"The share of each device on {listed(guessed)}. Only a running worker shows its "
                "device, so the rest is packed as tightly as the sums allow."
            )
        if not self.state.knows_node_types:
            unseen.append("Node types and caps, which Ray does not report: give --cluster FILE.")
        if self.scaling is None:
            unseen.append(_NO_REPORT)
        elif self.scaling.starting:
            unseen.append("For how long nodes have been starting: their times count from now.")
        unseen.append("Work that waits for its arguments, or in an actor's queue of calls.")
        return unseen
