"""Puts in words why a node stays or is leaving, for `roost why NODE`."""

from typing import assert_never

from roost.core.consolidation.stays import Stay, StayCode
from roost.core.consolidation.survey import Survey
from roost.core.consolidation.work import Mobility, live_demand, mobility, work_on
from roost.core.explain.cause_words import cause_words
from roost.core.explain.holders import lease_title, tally
from roost.core.model.phrases import counted, duration, listed, sentence
from roost.core.model.quantities import ONE
from roost.core.model.reasons import Wording
from roost.core.model.spec import MICROS
from roost.core.schedule.drains import hosts_of
from roost.core.state.cluster import State
from roost.core.state.demands import Group
from roost.core.state.nodes import Node
from roost.core.state.victims import Victim
from roost.core.views.lookup import Subject, SubjectKind
from roost.v1.status_pb2 import NodeReason

_MAX_WORK_IDS = 100
_WHY_NOT = {
    Mobility.NOT_PREEMPTIBLE: "{} may not be stopped",
    Mobility.PINNED: "{} asked for particular nodes, or to be spread",
    Mobility.CAPPED: "a job's cap or a queue's limit would keep {} from starting elsewhere",
}


def node_reasons(state: State, subject: Subject | None, now_ms: int) -> list[NodeReason]:
    """Return the reasons of a subject that is a live node, and nothing for any other."""
    is_node = subject is not None and subject.kind is SubjectKind.NODE
    if not (subject and is_node and (node := state.nodes.live.get(subject.ids[0]))):
        return []
    shown = []
    for stay in Survey(state, now_ms).reasons(node):
        words = _wording(state, node, stay, now_ms)
        demands = [*stay.demands, *(live_demand(state, each) for each in stay.work)]
        ids = list(dict.fromkeys(each.id for each in demands))[:_MAX_WORK_IDS]
        detail = sentence(words.detail)
        shown.append(
            NodeReason(id=node.id, reason=stay.code, detail=detail, fix=words.fix, work_ids=ids)
        )
    return shown


def _wording(state: State, node: Node, stay: Stay, now_ms: int) -> Wording:
    name, settings = node.info.node_type, state.spec.consolidation
    titles, left = tally(each.title for each in stay.demands), duration(stay.until_ms - now_ms)
    match stay.code:
        case StayCode.NOT_LAUNCHED:
            if node.info.head:
                return Wording("it is the head, which runs the cluster's services")
            fix = f"`roost drain {node.id}` takes it out of the cluster."
            return Wording("it was joined by hand, and Roost ends only nodes that it launched", fix)
        case StayCode.MIN_WORKERS:
            workers = counted(state.spec.bounds[name].minimum, "worker")
            fix = "Lower its minimum in the cluster file."
            return Wording(f"node type {name} keeps at least {workers}", fix)
        case StayCode.REQUESTED:
            fix = "Lower the request, or end its job."
            return Wording("a call of request_resources needs its capacity", fix)
        case StayCode.CONSOLIDATION_OFF:
            fix = "Turn consolidation on in the cluster file."
            return Wording("it has work, and consolidation is off", fix)
        case StayCode.HOME_OF_WORK:
            heartbeat = state.leader_local.nodes.get(node.id)
            other = (
                heartbeat and heartbeat.obstacle
            ) or "calls that were made there are unfinished"
            return Wording(f"work that was started from it needs it: {titles}" if titles else other)
        case StayCode.UNMOVABLE_WORK:
            return _unmovable(state, stay)
        case StayCode.WORK_WAITS:
            return Wording(f"work waits that could use it: {titles}")
        case StayCode.RECEIVING:
            return Wording("work is being moved to it from other nodes")
        case StayCode.TOO_RECENT:
            what = "its work has changed, or a move was called off,"
            what = what if node.moves_called_off else "its work has changed"
            return Wording(f"{what} too recently, so it is left alone for {left} more")
        case StayCode.NO_ROOM:
            return Wording(
                f"its work fits nowhere else: the other nodes have no room for {titles}, and the "
                "caps or failing launches allow no replacement",
                "A replacement starts first, so max_workers must have room for one more node.",
            )
        case StayCode.SMALL_SAVING:
            least = f"{settings.min_saving * 100 / ONE:g}%"
            if stay.cost_after < stay.cost:
                fix = "Lower consolidation.min_saving."
                return Wording(f"{_saving(state, stay)}, and a move must save {least}", fix)
            if not stay.cost:
                return Wording("it costs nothing, so a move would save nothing")
            return Wording("its work fits only on new or idle nodes that cost at least as much")
        case StayCode.MOVE_BUDGET:
            most = counted(settings.max_nodes, "node")
            fix = "Wait, or raise consolidation.max_nodes."
            return Wording(f"it could be emptied, but at most {most} may be at once", fix)
        case StayCode.LAUNCH_RATE:
            fix = "Wait, or raise upscaling_speed."
            return Wording("its replacements would pass the limit on launches under way", fix)
        case StayCode.IDLE:
            return Wording(f"it is idle, and leaves in {left} unless it gets work")
        case StayCode.MOVE_DUE:
            return Wording(f"it is about to be emptied: {_saving(state, stay)}")
        case StayCode.MOVING:
            return Wording(_moving(state, node))
        case StayCode.DRAINING:
            cause = next(host.cause for host in hosts_of(state, node) if host.drain)
            return Wording(f"it is draining, as {cause_words(cause)}{_awaited(state, node)}")
        case _:
            assert_never(stay.code)


def _unmovable(state: State, stay: Stay) -> Wording:
    titles: dict[Mobility, list[str]] = {}
    for work in stay.work:
        titles.setdefault(mobility(state, work), []).append(_title(state, work))
    clauses = [_WHY_NOT[kind].format(tally(each)) for kind, each in titles.items()]
    fix = "Give it preemptible=True, if it can be stopped and started again."
    detail = f"it has work that cannot move: {'; '.join(clauses)}"
    return Wording(detail, fix if Mobility.NOT_PREEMPTIBLE in titles else "")


def _saving(state: State, stay: Stay) -> str:
    part = f"{(stay.cost - stay.cost_after) * 100 // stay.cost}%"
    if not state.spec.is_priced:
        return f"moving its work would save {part} of its size"
    saved = (stay.cost - stay.cost_after) / MICROS
    return f"moving its work would save {part} of its price, or ${saved:,.2f} an hour"


def _moving(state: State, node: Node) -> str:
    move = state.move_of(node)
    if move and (starting := [id for id in move.instance_ids if not state.target_node(id)]):
        return f"it will be emptied to save money, after the start of {listed(starting)}"
    return f"it is being emptied, as its work costs less on other nodes{_awaited(state, node)}"


def _awaited(state: State, node: Node) -> str:
    titles = [_title(state, each) for each in work_on(state, [node])]
    return f". It still has {tally(titles)}" if titles else ""


def _title(state: State, work: Victim) -> str:
    return work.title if isinstance(work, Group) else lease_title(state, work)
