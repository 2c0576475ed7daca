"""Answers calls and questions from the state. The GCS leader is the caller.

It reads only between turns, when all that the state reflects is in the log, so no answer can tell
of something that a change of leader would undo.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import TypeVar

from roost.core.explain.explainer import Explainer
from roost.core.feasibility.call_cycles import call_cycles
from roost.core.feasibility.evidence import ReasonsById
from roost.core.feasibility.reasons import loop_reasons, wait_reasons
from roost.core.feasibility.task_waits import reason_of_task
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.model.phrases import listed
from roost.core.model.spec import NO_FILE
from roost.core.model.states import ActorState
from roost.core.schedule.making_room import actors_to_stop
from roost.core.state.cluster import State, Table
from roost.core.state.demands import Actor, Demand, Floor, Group, Job
from roost.core.state.nodes import Node
from roost.core.state.submitted_jobs import credit_to_whole_jobs, whole_job
from roost.core.views import status as views
from roost.core.views.subject import WhySubject
from roost.core.views.waiting_list import ReportedWait, reported_waits, waiting_list
from roost.internal.calls_pb2 import ActorIds, Answer, Call, Drains, Name, Names, NodeTypes
from roost.internal.reports_pb2 import TaskWait
from roost.v1.control_plane_pb2 import GetStatusResponse
from roost.v1.status_pb2 import Waiting

D = TypeVar("D", bound=Demand)


class StateReader:
    """Answers from one state, and works out its reasons at most once.

    It is valid until the state next changes. Its methods raise `Refused` or `InvalidInput`.
    """

    def __init__(self, state: State, now_ms: int) -> None:
        self.state, self.now_ms = state, now_ms

    def answer(self, call: Call) -> Answer | None:
        """Return the answer to a call that `decide` has accepted, or None if it must wait.

        For one that waits, ask again after an event about `awaited(call)`.
        """
        state = self.state
        match kind := call.WhichOneof("kind"):
            case "start_job" | "end_job":
                job = _get(state.jobs, getattr(call, kind).id, Job)
                return Answer(job=views.job(job, self.now_ms))
            case "kill_actor":
                return self._actor(call.kill_actor.id)
            case "create_actor" | "schedule_actor" | "unschedule_actor":
                return Answer()
            case "wait_actor":
                actor = _get(state.actors, call.wait_actor.id, Actor)
                is_newer = actor.incarnation > call.wait_actor.after_incarnation
                is_due = actor.state is ActorState.DEAD or (
                    actor.state is ActorState.ALIVE and is_newer
                )
                if call.wait_actor.HasField("or_restarts"):
                    is_due |= actor.restarts + actor.preemptions >= call.wait_actor.or_restarts
                return self._actor(actor.id) if is_due else None
            case "find_actor":
                answer = self._actor(self._named(Actor, call.find_actor))
                answer.actor.spec.CopyFrom(state.actors[answer.actor.actor.id].spec)
                return answer
            case "create_group":
                return self._group(call.create_group.id)
            case "remove_group" | "get_group":
                return self._group(getattr(call, kind))
            case "find_group":
                return self._group(self._named(Group, call.find_group))
            case "wait_group":
                waits = _get(state.groups, call.wait_group, Group).unmet
                return None if waits else self._group(call.wait_group)
            case "list_nodes":
                nodes = [*state.nodes.live.values(), *state.nodes.past.values()]
                return Answer(
                    status=GetStatusResponse(nodes=[views.node(n, self.now_ms) for n in nodes])
                )
            case "list_owners":
                owners = [
                    views.node(node, self.now_ms)
                    for node in state.nodes.live.values()
                    if state.leader_local.may_own_objects_of(node.id, call.list_owners)
                ]
                return Answer(status=GetStatusResponse(nodes=owners))
            case "list_homes":
                homes = [
                    each for each in state.nodes.live.values() if each.info.head or each.drivers
                ]
                return Answer(
                    status=GetStatusResponse(nodes=[views.node(n, self.now_ms) for n in homes])
                )
            case "wait_job":
                return None if call.wait_job in state.jobs.live else Answer()
            case "list_actors":
                return self._actors(call.list_actors)
            case "list_node_types":
                return Answer(node_types=self._node_types())
            case "list_drains":
                return Answer(drains=self._drains())
            case "actors_to_stop":
                asked = call.actors_to_stop
                ids = actors_to_stop(
                    state,
                    asked.waiting_ids,
                    asked.stoppable_ids,
                    asked.draining_node_ids,
                    self.now_ms,
                )
                return Answer(actor_ids=ActorIds(ids=ids))
            case "list_groups":
                groups = [*state.groups.live.values(), *state.groups.past.values()]
                return Answer(status=GetStatusResponse(groups=map(views.group, groups)))
            case "why":
                demand = state.demand(call.why)
                waiting = self._why([demand]) if demand else []
                return Answer(status=GetStatusResponse(waiting=waiting))
            case "why_task":
                return self._why_task(call.why_task)
            case "drain_node":
                node = views.node(self.find_node(call.drain_node.id), self.now_ms)
                return Answer(status=GetStatusResponse(nodes=[node]))
            case "list_named_actors":
                names = [key for key in state.names if key[0] == Actor.kind]
                return Answer(names=Names(names=[Name(namespace=s, name=n) for _, s, n in names]))
            case "request_resources" | "apply_spec" | "adopt_actors" | "delete_job":
                return Answer()
        raise Refused(RefusalCode.UNIMPLEMENTED, "this GCS does not know that call")

    def status(self) -> GetStatusResponse:
        return views.status(self.state, self.now_ms)

    def why(self, query: str, is_known: bool = False) -> list[Waiting]:
        """Return the waits of all that a query may mean, or of everything if it is empty.

        Raises `Refused` if no work is known by it, unless the caller has found what it means.
        """
        state, waits = self.state, reported_waits(self.state)
        waiting = (demand.id for queue in state.queues.values() for demand in queue)
        preparing = (state.leases[id].demand_id for id in state.preparing)
        demands = views.unserved(state, {*waiting, *preparing, *state.floors, *self._loop_reasons})
        if not query:
            return self._why(demands, waits)
        try:
            subject = WhySubject(state, query, demands, [wait for wait, _ in waits])
        except Refused:
            if is_known:
                return []
            raise
        demands = [demand for demand in demands if subject.concerns(demand)]
        waits = [each for each in waits if subject.covers(each.wait)]
        return [entry for entry in self._why(demands, waits) if subject.covers(entry)]

    def why_not_started(self, jobs: Iterable[Job]) -> list[Waiting]:
        """Return the waits of these jobs' own commands."""
        preparing = self.state.preparing
        waiting = (job for job in jobs if job.unmet or any(id in preparing for id in job.leases))
        demands = list[Demand](waiting)
        return self._why(demands) if demands else []

    def find_job(self, query: str) -> Job:
        """Return the job that a user means by an id or a name.

        A submitted job's driver stands for that job. A detached actor's name does not name a job.
        """
        state = self.state

        def meant(job: Job) -> Job | None:
            whole, is_actor = whole_job(state, job), job.name == query and state.actors.get(job.id)
            return None if is_actor or whole.deleted else whole

        return _one(state.jobs, query, Job, meant)

    def find_group(self, query: str) -> Group:
        return _one(self.state.groups, query, Group)

    def find_node(self, query: str) -> Node:
        """Return the node that a user means by its id, the start of that, or its instance's id."""
        nodes = self.state.nodes
        if not query:
            raise InvalidInput("name a node by its id")
        for table in (nodes.live.values(), nodes.past.values()):
            found = [node for node in table if query in (node.id, node.info.instance_id)]
            found = found or [node for node in table if node.id.startswith(query)]
            if len(found) > 1:
                ids = listed([node.id for node in found], last=" or ")
                raise InvalidInput(f"{query!r} could be more than one node: {ids}")
            if found:
                return found[0]
        raise Refused(
            RefusalCode.NOT_FOUND, f"there is no node {query!r}; `roost status` lists them"
        )

    @cached_property
    def _reasons(self) -> ReasonsById:
        return wait_reasons(self.state, self.now_ms)

    @cached_property
    def _loop_reasons(self) -> ReasonsById:
        return loop_reasons(self.state)

    def _reasons_for(self, demands: Iterable[Demand | None]) -> ReasonsById:
        """Return reasons that cover these demands. Nothing is planned if all of them run."""
        waiting = (each.unmet or isinstance(each, Floor) for each in demands if each)
        return self._reasons if self.state.preparing or any(waiting) else self._loop_reasons

    def _why(self, demands: list[Demand], waits: Sequence[ReportedWait] = ()) -> list[Waiting]:
        awaited_demands = (self.state.demand(wait.demand_id) for wait, _ in waits)
        reasons = self._reasons_for([*demands, *awaited_demands])
        waiting = waiting_list(self.state, demands, waits, reasons, self.now_ms)
        credit_to_whole_jobs(self.state, waiting)
        return waiting

    def _why_task(self, wait: TaskWait) -> Answer:
        state = self.state
        reasons = self._reasons_for([state.demand(wait.demand_id)]) if wait.demand_id else {}
        cycles = call_cycles(state) if wait.lease_id else {}
        reason = reason_of_task(state, wait, reasons, cycles)
        return Answer(reason=Explainer(state, self.now_ms).explain(reason) if reason else None)

    def _actor(self, id: str) -> Answer:
        actor = _get(self.state.actors, id, Actor)
        node = self.state.nodes.live.get(actor.node_id)
        answer = Answer()
        info = answer.actor
        views.show_actor(actor, info.actor)
        info.incarnation, info.failure = actor.incarnation, actor.failure
        if actor.cause:
            info.cause_code = actor.cause.code
        info.node_address = node.info.address if node else ""
        return answer

    def _actors(self, id: str) -> Answer:
        """Return the actor with this id, if there is one, or all actors if it is empty."""
        table, answer = self.state.actors, Answer()
        found = [table.get(id)] if id else [*table.live.values(), *table.past.values()]
        for actor in filter(None, found):
            views.show_actor(actor, shown := answer.status.actors.add())
            shown.pid = views.pid_of(self.state, actor)
        return answer

    def _node_types(self) -> NodeTypes:
        spec = self.state.spec
        if spec == NO_FILE:
            return NodeTypes()
        types = [views.node_type(self.state, each) for each in spec.node_types]
        return NodeTypes(types=types, head_type=spec.head_type, max_workers=spec.max_workers)

    def _drains(self) -> Drains:
        drains, offset_ms = Drains(), self.state.clock_offset_ms
        for node in self.state.nodes.live.values():
            if node.drain:
                deadline_ms = node.drain.deadline_ms
                drains.deadlines_ms[node.id] = 0 if deadline_ms is None else deadline_ms + offset_ms
                if node.drain.idle:
                    drains.optional_ids.append(node.id)
        return drains

    def _group(self, id: str) -> Answer:
        answer = Answer()
        views.show_group(_get(self.state.groups, id, Group), answer.group)
        return answer

    def _named(self, kind: type[Demand], name: Name) -> str:
        id = self.state.names.get((kind.kind, name.namespace, name.name))
        if id is None:
            raise Refused(
                RefusalCode.NOT_FOUND, f"no {kind.kind} is named {name.name!r} in this namespace"
            )
        return id


def awaited(call: Call) -> str:
    """Return the id of the group, job or actor that a call waits for."""
    return call.wait_group or call.wait_job or call.wait_actor.id


def _get(table: Table[D], id: str, kind: type[D]) -> D:
    found = table.get(id)
    if found is None:
        raise Refused(RefusalCode.NOT_FOUND, f"there is no {kind.kind} {id!r}")
    return found


def _one(
    table: Table[D], query: str, kind: type[D], meant: Callable[[D], D | None] = lambda each: each
) -> D:
    """Return the one record that a user means. `meant` maps a match to what it stands for.

    A whole name goes before the start of an id, and then a live record before an ended one.
    """
    if not query:
        raise InvalidInput(f"name a {kind.kind} by its id")
    if exact := table.get(query):
        return meant(exact) or exact
    both = (table.live.values(), table.past.values())
    named = ([each for each in records if each.name == query] for records in both)
    started = ([each for each in records if each.id.startswith(query)] for records in both)
    for matches in chain(named, started):
        found = {each.id: each for each in map(meant, matches) if each}
        if len(found) > 1:
            ids = listed(list(found), last=" or ")
            raise InvalidInput(f"{query!r} could be more than one {kind.kind}: {ids}")
        if found:
            return found.popitem()[1]
    return _get(table, query, kind)
