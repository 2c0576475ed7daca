"""Gathers the stacks of this node's workers, commands and drivers, when the GCS asks.

A process is first asked for its own, which needs no privilege and shows its coroutines. One that
does not answer, and any child, is read from outside.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import PurePath

from roost import protocol as p
from roost.core.model.names import is_called
from roost.core.model.states import DemandKind
from roost.internal.raylet_pb2 import NodeStacksRequest
from roost.protocol.wire import printable
from roost.v1.stacks_pb2 import GetStacksResponse, ProcessStacks, Stack, StackFrame
from roost_raylet.clients.client import Client
from roost_raylet.clients.drivers import Drivers
from roost_raylet.host.lease import LocalLease
from roost_raylet.host.leases import Host
from roost_raylet.host.worker_lease import WorkerLease
from roost_raylet.inspection.outside_stacks import StacksUnreadable, read_stacks
from roost_raylet.machine.process_table import ProcessTable

_ASK_TIMEOUT_S = 1.0
_READS_AT_ONCE = 4
_MAX_CHILDREN = 32
_CHILD = "child"

# An entry of the answer, and the process's link if it has one.
_Target = tuple[ProcessStacks, Client | None]


class NodeStacks:
    """Answers the GCS's requests for stacks. It leaves every process as it was."""

    def __init__(self, host: Host, drivers: Drivers) -> None:
        self._host, self._drivers = host, drivers
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[p.OwnStacks]] = {}
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    async def gather(self, request: NodeStacksRequest) -> GetStacksResponse:
        """Return the stacks that can be had within the request's time. The rest get an error."""
        deadline_s = asyncio.get_running_loop().time() + request.timeout_s
        await asyncio.to_thread((table := ProcessTable()).refresh)
        reply = GetStacksResponse()
        targets = list(self._targets(request, table, reply))
        await asyncio.gather(*(self._fill(*each, deadline_s) for each in targets))
        reply.processes.extend(shown for shown, _ in targets)
        return reply

    def _targets(
        self, request: NodeStacksRequest, table: ProcessTable, reply: GetStacksResponse
    ) -> Iterator[_Target]:
        """Yield the processes that are asked for and still run, and count those left out."""
        # A submitted command, or one of its children, is often a driver too.
        driver_pids = set()
        for job_id, shown in sorted(request.drivers.items()):
            if client := self._drivers.client(job_id):
                shown.pid, shown.hostname = client.link.local_pid, client.job.options.hostname
                driver_pids.add(shown.pid)
                yield shown, client
        for lease in self._host.leases:
            if lease.notice.id not in request.leases or not (lease.pid and _runs(lease, request)):
                continue
            shown = request.leases[lease.notice.id]
            shown.pid = lease.pid
            worker = lease.worker if isinstance(lease, WorkerLease) else None
            if shown.kind == DemandKind.TASK:
                shown.name = lease.describe().task_name
            if lease.pid not in driver_pids:
                yield shown, worker.client if worker else None
            tree = table.tree(lease.pid)
            children = [(x, parent) for parent in tree for x in table.children.get(parent, ())]
            reply.omitted += len(children[_MAX_CHILDREN:])
            for pid, parent_pid in children[:_MAX_CHILDREN]:
                if pid not in driver_pids:
                    child = ProcessStacks(kind=_CHILD, pid=pid, parent_pid=parent_pid, id=shown.id)
                    child.node_id, child.hostname = shown.node_id, shown.hostname
                    child.job_id = shown.job_id
                    yield child, None

    async def _fill(self, shown: ProcessStacks, client: Client | None, deadline_s: float) -> None:
        """Fill in one process's stacks, or else why there are none."""
        try:
            async with asyncio.timeout_at(deadline_s):
                program = await asyncio.to_thread(_look_at, shown) if shown.pid else ""
                if client and not shown.stopped and (own := await self._ask(client)):
                    shown.pid = shown.pid or own.pid
                    shown.threads.extend(map(_to_proto, own.threads))
                    shown.coroutines.extend(map(_to_proto, own.coroutines))
                elif not shown.pid:
                    shown.error = (
                        "it did not answer, and is not on a node's machine: it may be away, or "
                        "in a call that keeps the GIL. Run `py-spy dump` on its own machine"
                    )
                elif not (client or program.startswith("python")):
                    shown.error = f"it runs {program}, and not Python"
                else:
                    async with self._reads:
                        shown.threads.extend(map(_to_proto, await read_stacks(shown.pid)))
        except StacksUnreadable as error:
            shown.error = str(error)
        except TimeoutError:
            shown.error = "its stacks were not read in time"

    async def _ask(self, client: Client) -> p.OwnStacks | None:
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        client.handlers[p.OwnStacks] = self._on_answer
        client.link.send(p.AskStacks(number))
        try:
            await asyncio.wait([answer], timeout=_ASK_TIMEOUT_S)
        finally:
            self._asked.pop(number, None)
        return answer.result() if answer.done() else None

    def _on_answer(self, own: p.OwnStacks) -> None:
        if answer := self._asked.pop(own.number, None):
            answer.set_result(own)


def _runs(lease: LocalLease, request: NodeStacksRequest) -> bool:
    """True if a lease runs the task or function that is asked for, or else any work."""
    tasks = [x.task for x in lease.unfinished.values()] if isinstance(lease, WorkerLease) else []
    if lease.notice.kind == DemandKind.TASK:
        # The others are only queued.
        del tasks[1:]
    elif not (request.task_id or request.function):
        return True
    return any(
        p.hex_of(task.id).startswith(request.task_id)
        and (not request.function or is_called(task.name, request.function))
        for task in tasks
    )


def _look_at(shown: ProcessStacks) -> str:
    """Note whether a process is stopped, and return its program's name. A child is named by that.

    Its arguments are left out, as they may be secret.
    """
    import psutil

    try:
        process = psutil.Process(shown.pid)
        status, program = process.status(), process.name()
        with contextlib.suppress(psutil.AccessDenied, psutil.ZombieProcess):
            program = PurePath(process.exe()).name or program
    except psutil.Error:
        raise StacksUnreadable("it has ended") from None
    shown.stopped = status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    if shown.kind == _CHILD:
        shown.name = printable(program)
    if status == psutil.STATUS_ZOMBIE:
        raise StacksUnreadable("it has ended")
    return printable(program)


def _to_proto(stack: p.CallStack) -> Stack:
    return Stack(
        name=stack.name,
        count=stack.count,
        omitted_frames=stack.omitted_frames,
        holds_gil=stack.holds_gil,
        frames=[
            StackFrame(function=function, file=file, line=line, internal=is_own)
            for function, file, line, is_own in stack.frames
        ],
    )
