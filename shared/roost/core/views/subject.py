"""Works out which work a user means by the id or name that they ask `why` about."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial

from roost.core.model.errors import RefusalCode, Refused
from roost.core.model.names import is_called
from roost.core.model.states import ActorState
from roost.core.state.cluster import State
from roost.core.state.demands import Actor, Backlog, Demand, Job
from roost.core.state.submitted_jobs import whole_job
from roost.internal.reports_pb2 import TaskWait
from roost.v1.status_pb2 import Waiting


class WhySubject:
    """What a query stands for: demands and jobs with that id or name, their work, and tasks.

    `waiting` and `waits` are searched first, as they are few. Raises `Refused` if nothing at all is
    known by the query.
    """

    def __init__(
        self, state: State, query: str, waiting: Sequence[Demand], waits: Sequence[TaskWait]
    ) -> None:
        self._state, self._query = state, query
        self._is_named = cache(partial(is_called, query=query))
        callers = (actor for wait in waits if (actor := state.actors.live.get(wait.id)))
        found = self._matches([*waiting, *callers, *state.jobs.live.values()])
        if demand := state.demand(query):
            found.append(demand)
        if not found and not any(self._is_named(wait.name) for wait in waits):
            found = self._search_everything()
        # A backlog that is found by a function's name stands only for that function's tasks.
        self._ids = {
            whole_job(state, each).id if isinstance(each, Job) else each.id
            for each in found
            if not (isinstance(each, Backlog) and self._has_named_tasks(each))
            if not (isinstance(each, Actor) and self._is_found_by_call(each))
        }

    def concerns(self, demand: Demand) -> bool:
        """True if some of a demand's entries may be about the subject."""
        return self._has_id(demand.id, demand.creator_id) or self._has_named_tasks(demand)

    def covers(self, entry: Waiting | TaskWait) -> bool:
        """True if this entry is about the subject."""
        demand = self._state.demand(entry.id)
        job_ids = (entry.job_id, demand.creator_id if demand and entry.name == demand.name else "")
        return self._has_id(entry.id, *job_ids) or self._is_named(entry.name)

    def _has_id(self, *ids: str) -> bool:
        """True if the subject has one of these ids, or is the submitted job that one is in."""
        jobs = (job for id in ids if (job := self._state.jobs.get(id)) and job.spec.parent_id)
        whole_jobs = (whole_job(self._state, job).id for job in jobs)
        return not (self._ids.isdisjoint(ids) and self._ids.isdisjoint(whole_jobs))

    def _matches(self, demands: Iterable[Demand]) -> list[Demand]:
        return [each for each in demands if each.id == self._query or self._has_named_tasks(each)]

    def _has_named_tasks(self, demand: Demand) -> bool:
        """True if the query names the demand, or a function or method that it queues or runs."""
        if isinstance(demand, Actor) and self._means_actor(demand):
            return True
        return any(map(self._is_named, self._names(demand)))

    def _is_found_by_call(self, actor: Actor) -> bool:
        """True if the query names one of an actor's calls, and not the actor itself."""
        return self._has_named_tasks(actor) and not self._means_actor(actor)

    def _means_actor(self, actor: Actor) -> bool:
        """True if the query names the actor or its class.

        `Class.method` counts too while the actor is not running, as its calls have its reason.
        """
        class_name = actor.spec.class_name
        if actor.state is not ActorState.ALIVE and self._query.startswith(f"{class_name}."):
            return True
        return self._is_named(actor.name) or self._query == class_name

    def _names(self, demand: Demand) -> Iterator[str]:
        """Yield its own name, and those of the functions or methods that it queues or runs."""
        yield demand.name
        if isinstance(demand, Backlog):
            yield from (name for name, _ in demand.functions)
        if isinstance(demand, Backlog | Actor):
            state = self._state
            for id in demand.leases:
                yield state.leader_local.of(state.leases[id]).task_name
                if id in state.awaited:
                    yield state.awaited[id].task_name

    def _search_everything(self) -> list[Demand]:
        """Look at running and ended work too, and last at the starts of ids."""
        state, query = self._state, self._query
        known: list[Demand] = [*state.backlogs.values(), *state.floors.values()]
        for table in (state.jobs, state.actors, state.groups):
            known += [*table.live.values(), *table.past.values()]
        found = self._matches(known) or [each for each in known if each.id.startswith(query)]
        if not found:
            raise Refused(
                RefusalCode.NOT_FOUND, f"no task, actor, job or group is known as {query!r}"
            )
        return found
