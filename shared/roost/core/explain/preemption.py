"""Words the reasons that preemption gives. `explainer` calls it."""

from roost.core.explain.asks import needs
from roost.core.explain.cause_words import cause_words
from roost.core.explain.holders import lease_title, tally
from roost.core.feasibility.evidence import BlockedGuarantee
from roost.core.model.phrases import duration, listed, sentence
from roost.core.model.quantities import format_amounts
from roost.core.model.reasons import Wording
from roost.core.state.cluster import State
from roost.core.state.demands import Demand, Group
from roost.core.state.victims import Victim, running_within, victim_with
from roost.internal.causes_pb2 import Cause


def after_giving_way(cause: Cause, now: Wording | None) -> Wording:
    """Say what work gave way to, and why it waits `now`. With no such words, its group leaves."""
    if now is None:
        return Wording(
            f"Its group is giving way, as {cause_words(cause.behind)}.",
            "Wait for the group to be placed again.",
        )
    return Wording(f"{sentence(cause_words(cause))} {now.detail}", now.fix)


def victims_leaving(state: State, demand: Demand, now_ms: int) -> Wording:
    """Word PREEMPTING: which work leaves on the demand's nominated nodes, and by when."""
    places = (place for each in state.nominations[demand.id] for place in each.places)
    nodes = [state.nodes.live[id] for id in dict.fromkeys(place.node_id for place in places)]
    there = {id for node in nodes for id in (*node.leases, *(key.group_id for key in node.bundles))}
    warned = {
        id: preemption
        for id, preemption in state.preemptions.items()
        if id in state.preemptible
        and (id in there or preemption.cause.behind.subject.id == demand.id)
    }
    where = listed([node.title for node in nodes])
    if not warned:
        return Wording(f"{needs(demand.ask)} Work has been stopped for it, and is leaving {where}.")
    victims = tally(_title(state, victim_with(state, id)) for id in warned)
    left_ms = max(each.deadline_ms for each in warned.values()) - now_ms
    return Wording(
        f"{needs(demand.ask)} It gets room on {where} within {duration(max(left_ms, 1000))}, as "
        f"preemptible work is leaving: {victims}."
    )


def guarantee_blocked(state: State, blocked: BlockedGuarantee, busy: Wording) -> Wording:
    """Word GUARANTEE_BLOCKED: the guarantee, and the borrowed work that may not be stopped."""
    guaranteed = format_amounts(state.spec.queue(blocked.queue).guaranteed.items())
    queues = listed(sorted({each.share_key.queue for each in blocked.blockers}))
    # A preemptible group or job is kept by the work in it that has opted out.
    titles = []
    for each in blocked.blockers:
        within = running_within(state, each) if each.id in state.preemptible else ()
        titles += [x.title for x in within if not x.preemptible] or [_title(state, each)]
    return Wording(
        f"{needs(blocked.ask)} Queue {blocked.queue} is guaranteed {guaranteed}, but that is lent "
        f"to work that may not be stopped: {tally(titles)}.",
        f"{busy.fix} To keep this from happening, make that work preemptible, or set a limit on "
        f"queue {queues}.",
    )


def _title(state: State, victim: Victim) -> str:
    title = victim.title if isinstance(victim, Group) else lease_title(state, victim)
    return f"{title} of queue {victim.share_key.queue}" if state.spec.queues else title
