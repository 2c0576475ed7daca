"""Handles the messages of one driver or worker, at its home raylet.

It passes each message to the part of the node that acts on it, answers the process's questions, and
keeps the process's references to objects, which are removed when it ends. This is the per-task
path.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import structlog
from msgspec.structs import replace

from roost import protocol as p
from roost.core.model.errors import RefusalCode, Refused
from roost.internal.calls_pb2 import Answer, Call
from roost.internal.reports_pb2 import HostedLease
from roost.protocol import Failure, Message, NodeRef, ObjectId, Value
from roost.rpc.leader_client import LeaderClient
from roost_raylet.background import Background, called_back
from roost_raylet.clients.actor_watches import ActorWatches
from roost_raylet.clients.kv import KvStore
from roost_raylet.clients.object_questions import ObjectQuestions
from roost_raylet.gcs.metrics_sender import MetricsSender
from roost_raylet.gcs.reporter import Reporter
from roost_raylet.gcs.waits import GcsWaits
from roost_raylet.home.actor_calls import ActorCalls
from roost_raylet.home.backlogs import Backlogs
from roost_raylet.home.creations import Creations
from roost_raylet.home.faults import fault
from roost_raylet.home.generators import Stream
from roost_raylet.home.orphans import Submitter
from roost_raylet.home.task_state import PendingTask, TaskState
from roost_raylet.home.tasks import Tasks
from roost_raylet.links.client_links import Link
from roost_raylet.objects.actor_backups import ActorBackups
from roost_raylet.objects.blobs import Blobs
from roost_raylet.objects.losses import Losses
from roost_raylet.objects.small_values import send_ready
from roost_raylet.objects.table import ObjectTable
from roost_raylet.reasons.why import WhyResolver
from roost_raylet.reasons.worker_waits import WorkerWait, WorkerWaits

log = structlog.get_logger()


@dataclass(frozen=True)
class HomeParts:
    """The parts of a node that serve its drivers and workers."""

    me: NodeRef
    labels: dict[str, str]
    leader: LeaderClient
    reporter: Reporter
    background: Background
    blobs: Blobs
    objects: ObjectTable
    losses: Losses
    tasks: Tasks
    backlogs: Backlogs
    actor_calls: ActorCalls
    creations: Creations
    actor_backups: ActorBackups
    why: WhyResolver
    worker_waits: WorkerWaits
    object_questions: ObjectQuestions
    gcs_waits: GcsWaits
    kv: KvStore
    cluster_id: str
    metrics: MetricsSender


class Client:
    """One attached process. It takes over the reading of the process's link."""

    def __init__(self, home: HomeParts, link: Link, job: p.JobInfo) -> None:
        self.link = link
        self.job = job
        # True once a driver has asked the GCS to end its job, as it does unless it is killed.
        self.has_ended_job = False
        self._home = home
        self._prefix = home.background.new_id()
        # The objects that the process refers to. Each counts once in the object table.
        self._refs: dict[ObjectId, None] = {}
        # For each object whose value is a blob that the process has been told of: that blob, and
        # whether the process counts on a copy on this node.
        self._blobs: dict[ObjectId, tuple[ObjectId, bool]] = {}
        home.losses.watchers[self._on_values_lost] = None
        home.losses.small_watchers[self._on_small_values_lost] = None
        self._wait: WorkerWait | None = None
        self._actor_watches: ActorWatches | None = None
        self._submitter = Submitter(home.tasks, home.objects)
        # The handler for each type of message. `Drivers` and a worker's host add their own.
        self.handlers: dict[type, Callable[[Any], object]] = {
            p.Submit: self._submit,
            p.CreateActor: self._create_actor,
            p.Put: self._put,
            p.WatchGroup: self._watch_group,
            p.AbandonBlob: lambda message: home.blobs.abandon(message.blob),
            p.BlobUnreadable: lambda message: home.blobs.verify(message.blob),
            p.AddRef: self._add_ref,
            p.RemoveRefs: self._remove_refs,
            p.Watch: self._watch,
            p.Yielded: self._yielded,
            p.ItemsRead: self._items_read,
            p.Cancel: home.tasks.cancel,
            p.MetricsChanged: lambda message: home.metrics.add(self._prefix, message.data),
            p.AskQuestion: self._on_question,
        }
        link.on_messages, link.must_wait = self._on_messages, self._must_wait

    def welcome(self, variables: dict[str, str]) -> None:
        home, folder = self._home, str(self._home.blobs.folder)
        self.link.send(p.Welcome(self.job, home.me, self._prefix, folder, home.labels, variables))

    def show_waits_in(self, status: Callable[[], HostedLease | None]) -> None:
        """Report what a worker waits for, in the status of the lease that it runs under."""
        self._wait = WorkerWait(self._home.worker_waits, self._prefix, status)
        self.handlers[p.Stalled] = self._wait.on_stalled

    def leave(self, gave_way: bool = False) -> None:
        """Clean up after a process that has ended: its orphans, its references and its drafts."""
        self._submitter.on_gone(gave_way)
        self._home.losses.watchers.pop(self._on_values_lost, None)
        self._home.losses.small_watchers.pop(self._on_small_values_lost, None)
        referenced, self._refs = list(self._refs), {}
        self._home.background.in_slices(referenced, self._home.objects.remove_refs)
        self._home.blobs.remove_drafts(self._prefix)
        self._home.metrics.on_process_ended(self._prefix)
        self.handlers.clear()
        if self._actor_watches:
            self._actor_watches.stop()
            self._actor_watches = None
        if self._wait:
            self._wait.leave()
            self._wait = None

    def _on_messages(self, messages: list[Message]) -> None:
        """Handle a batch of messages in order. A fault in one handler does not stop the rest."""
        for message in messages:
            if (kind := type(message)) is p.Finished:
                self._submitter.on_finished()
            elif kind is p.ActorConstructed:
                self._submitter.is_actor = True
            try:
                self.handlers[kind](message)
            except Exception as error:
                if self.link.closed:
                    return
                log.exception("cannot handle a process's message", kind=kind.__name__)
                self._report_fault(message, error)

    def _report_fault(self, message: Message, error: Exception) -> None:
        """Pass an error to whoever would wait for the effect of a message that was not handled."""
        if isinstance(message, p.AskQuestion):
            self.link.send(p.Reply(message.number, _refused(error)))
        elif isinstance(message, p.Submit):
            task, failure = message.task, fault(Failure.REFUSED, error)
            self._home.tasks.give_up(task.id, failure)
            ids = task.result_ids()
            if p.stream_id(task.id) in self._refs:
                ids.append(p.stream_id(task.id))
            self._fail_objects(ids, failure)
        elif isinstance(message, p.CreateActor):
            self._fail_objects([message.actor], fault(Failure.ACTOR_DIED, error))
        elif isinstance(message, p.Put | p.WatchGroup):
            self._fail_objects([message.id], fault(Failure.OBJECT_LOST, error))
        elif not isinstance(
            message, p.RemoveRefs | p.AbandonBlob | p.Stalled | p.MetricsChanged | p.DriverOutput
        ):
            # Who waits on this message is not known, so the link ends, which wakes them all.
            self.link.send(p.Goodbye(fault(Failure.REFUSED, error).data.decode()))
            self.link.close()

    def _fail_objects(self, ids: list[ObjectId], failure: Value) -> None:
        """Fail objects that this process made, creating those that do not exist yet."""
        objects = self._home.objects
        for object_id in ids:
            self._refs[object_id] = None
            if not objects.is_referenced(object_id):
                objects.create(object_id)
            objects.fulfil(object_id, failure)

    def _must_wait(self, messages: list[Message]) -> bool:
        """True if the process sends values faster than the disk, or their owner, takes them.

        Only the first result is looked at. A large one spans reads and so comes first, and small
        ones are sampled at each read.
        """
        objects = self._home.objects
        if self._home.blobs.object_store.is_behind:
            return True
        for message in messages:
            if type(message) is p.Finished or type(message) is p.Yielded:
                return objects.is_congested(p.owner_of(message.task))
        return False

    def _submit(self, submit: p.Submit) -> None:
        task = submit.task
        caller = self._prefix + task.concurrency_group
        pending = PendingTask(task, self.job, caller, self._home.background.now_us())
        for result_id in task.result_ids():
            self._refs[result_id] = None
        if task.yields and task.yields.returns is p.Returns.STREAMING:
            self._refs[p.stream_id(task.id)] = None
        if task.actor:
            self._home.actor_calls.submit(pending)
        else:
            self._home.backlogs.submit(pending)
        if pending.state is not TaskState.FINISHED:
            self._submitter.add(pending)

    def _yielded(self, item: p.Yielded) -> None:
        """Pass a generator's item on to its owner."""
        if item.value.blob:
            self._home.blobs.adopt(item.value.blob)
        owner = p.owner_of(item.task)
        self._home.objects.send(owner, item, item.value.refs)
        if self._home.objects.is_dead(owner):
            # An actor outlives its caller's node, and would yield for ever.
            self.link.send(p.Cancel(item.task, force=False, recursive=False))

    def _items_read(self, read: p.ItemsRead) -> None:
        if isinstance(stream := self._home.objects.producer_of(p.stream_id(read.task)), Stream):
            stream.read(read.count)

    def _create_actor(self, request: p.CreateActor) -> None:
        self._refs[request.actor] = None
        self._home.creations.create_actor(request, self.job)

    def _watch_group(self, request: p.WatchGroup) -> None:
        self._refs[request.id] = None
        self._home.creations.watch_group(request, self.job)

    def _put(self, put: p.Put) -> None:
        self._refs[put.id] = None
        if put.value.blob:
            self._home.blobs.adopt(put.value.blob)
        self._home.objects.create(put.id)
        self._home.objects.fulfil(put.id, put.value)

    def _add_ref(self, message: p.AddRef) -> None:
        self._refs[message.id] = None
        self._home.objects.add_refs([message.id])

    def _remove_refs(self, message: p.RemoveRefs) -> None:
        # A call that Ctrl-C cut short may have made a reference that was never sent.
        referenced = []
        for object_id in message.ids:
            if object_id in self._refs:
                del self._refs[object_id]
                referenced.append(object_id)
                if self._blobs:
                    self._blobs.pop(object_id, None)
        if self._wait:
            self._wait.unwatch(referenced)
        self._home.objects.remove_refs(referenced)

    def _watch(self, watch: p.Watch) -> None:
        """Send the process each object's value when it has one."""
        on_ready = self._fetch if watch.fetch else self._send_value
        if self._wait:
            self._wait.watch(watch.ids)
        if (lost := self._home.objects.lost) and (ids := [key for key in watch.ids if key in lost]):
            self.link.send(p.ValuesLost(ids))
        for object_id in watch.ids:
            try:
                self._home.objects.when_ready(object_id, on_ready)
            except Exception as error:
                self._send_fault(object_id, error)

    def _on_values_lost(self, lost: list[ObjectId]) -> None:
        """Take lost values back from the process, and send it the new ones when they come."""
        if ids := [object_id for object_id in lost if object_id in self._refs]:
            self.link.send(p.ValuesLost(ids))
        for object_id in ids:
            if told := self._blobs.pop(object_id, None):
                on_ready = self._fetch if told[1] else self._send_value
                self._home.objects.when_ready(object_id, on_ready)
                if self._wait:
                    self._wait.watch([object_id])

    def _on_small_values_lost(self, lost: list[ObjectId]) -> None:
        """Send the next value of each, as no record says whether the process had the last."""
        self._watch(p.Watch([key for key in lost if key in self._refs], fetch=True))

    def _send_value(self, object_id: ObjectId, value: Value) -> None:
        try:
            if self._wait:
                self._wait.unwatch([object_id])
            if value.blob and object_id in self._refs:
                local = self._home.blobs.local_value(value)
                is_fetched = local is not None or self._blobs.get(object_id) == (value.blob, True)
                self._blobs[object_id] = value.blob, is_fetched
                value = local or self._elsewhere(value)
            send_ready(self.link, object_id, value)
        except Exception as error:
            self._send_fault(object_id, error)

    def _send_fault(self, object_id: ObjectId, error: Exception) -> None:
        log.error("cannot send an object to a process", exc_info=error)
        self.link.send(p.Ready(object_id, fault(Failure.OBJECT_LOST, error)))

    def _fetch(self, object_id: ObjectId, value: Value) -> None:
        """Send the process a value, after copying its blob to this node if it is elsewhere."""
        if not value.blob or self._home.blobs.has(value.blob):
            self._send_value(object_id, value)
        elif object_id in self._refs:
            self._blobs[object_id] = value.blob, True
            # The process learns at once that the object has a value, as the copy may take long.
            self.link.send(p.Ready(object_id, self._elsewhere(value)))
            self._home.background.spawn(self._copy_and_send(object_id, value))

    def _elsewhere(self, value: Value) -> Value:
        """Return a value whose blob is not stored here, even if it was written here."""
        return replace(value, node="") if value.node == self._home.me else value

    async def _copy_and_send(self, object_id: ObjectId, value: Value) -> None:
        try:
            fetched = await self._home.blobs.fetch(value)
            # If the value was lost meanwhile, the process gets the new one and not this failure.
            if self._blobs.get(object_id) != (value.blob, True):
                return
            if fetched.failure:
                self._send_value(object_id, fetched)
            else:
                # The copy may have been dropped since it arrived, as at its owner's death.
                self._fetch(object_id, value)
        except Exception as error:
            self._send_fault(object_id, error)

    def _on_question(self, asked: p.AskQuestion) -> None:
        """Answer a question: in this turn if its order matters, and otherwise in the background."""
        home, question = self._home, asked.question
        if isinstance(question, p.Ping):
            self.link.send(p.Reply(asked.number, p.Ack()))
        elif isinstance(question, p.AllocateBlob):
            self.link.send(p.Reply(asked.number, home.blobs.allocate(question)))
        elif isinstance(question, p.AwaitFreed):
            reply = partial(self.link.send, p.Reply(asked.number, p.Ack()))
            home.object_questions.freeing.when_freed(question.id, reply)
        elif isinstance(question, p.CallGcs):
            # Queued here and now, so that one process's calls take effect in its order.
            call = _complete_call(question.call, home)
            self.has_ended_job |= call.end_job.id == self.job.id
            home.leader.call(call).add_done_callback(partial(self._pass_on, asked.number))
        else:
            home.background.spawn(self._reply(asked))

    async def _reply(self, asked: p.AskQuestion) -> None:
        try:
            answer = await self._answer(asked.question)
        except Exception as error:
            answer = _refused(error)
            if not isinstance(error, Refused):
                log.exception("cannot answer a process", kind=type(asked.question).__name__)
        self.link.send(p.Reply(asked.number, answer))

    async def _answer(self, question: p.Question[p.Answer]) -> p.Answer:
        home = self._home
        if isinstance(question, p.KillActor):
            return await called_back(partial(home.actor_calls.kill, question))
        if isinstance(question, p.ForceCancel):
            return await called_back(partial(home.tasks.force_cancel, question))
        if isinstance(question, p.AwaitStreamCapacity):
            with self._wait.paused(question) if self._wait else contextlib.nullcontext():
                return await called_back(partial(home.tasks.await_stream_capacity, question))
        if isinstance(question, p.WhyObject | p.WhyActor | p.WhyGroup):
            return await home.why.answer(question)
        if isinstance(question, p.RelayCall):
            return await _relay(home.leader, question)
        if isinstance(question, p.GetClusterId):
            return p.ClusterId(home.cluster_id)
        if isinstance(question, p.KvQuestion):
            return await home.kv.ask_head(question)
        if isinstance(question, p.WatchActor) and question.actor in self._refs:
            self._actor_watches = self._actor_watches or ActorWatches(
                home.gcs_waits,
                home.objects,
                home.background,
                self.link.send,
                lambda actor: actor in self._refs,
            )
            return await self._actor_watches.start(question.actor)
        if isinstance(question, p.DescribeObjects):
            return await home.object_questions.describe(question)
        if isinstance(question, p.FreeObjects):
            return await home.object_questions.free(question)
        if isinstance(question, p.ListReruns):
            return home.object_questions.list_reruns(self.job.id)
        if isinstance(question, p.MeasureSpill):
            return await home.object_questions.measure_spill(question)
        raise Refused(RefusalCode.UNIMPLEMENTED, "only a raylet may ask that")

    def _pass_on(self, number: int, call: asyncio.Future[Answer]) -> None:
        """Reply to a CallGcs with the GCS's answer."""
        answer: p.GcsAnswer | p.Refusal
        try:
            answer = p.GcsAnswer(call.result().SerializeToString())
        except asyncio.CancelledError:
            answer = p.Refusal("the raylet gave up its call to the GCS")
        except Exception as error:
            answer = _refused(error)
        self.link.send(p.Reply(number, answer))


async def _relay(leader: LeaderClient, call: p.RelayCall) -> p.RelayedReply:
    try:
        return p.RelayedReply(await leader.call_method(call.path, call.request, call.timeout_s))
    except Refused as refusal:
        return p.RelayedReply(b"", refusal.code, str(refusal))


def _refused(error: Exception) -> p.Refusal:
    if isinstance(error, Refused):
        return p.Refusal(str(error) or error.code)
    return p.Refusal(fault(Failure.REFUSED, error).data.decode())


def _complete_call(serialised: bytes, home: HomeParts) -> Call:
    """Parse a process's call to the GCS, and add what only its home knows."""
    call = Call.FromString(serialised)
    if call.HasField("create_group"):
        call.create_group.submitted_us = home.background.now_us()
        home.reporter.order_after_backlogs(call)
    elif call.remove_group:
        for backlog in home.backlogs:
            if backlog.task_class.bundle.group_id == call.remove_group:
                call.unfinished_tasks[backlog.id] = backlog.wanted
    elif call.HasField("end_job"):
        for backlog in home.backlogs:
            if backlog.job.id == call.end_job.id:
                call.unfinished_tasks[backlog.id] = backlog.wanted
    return call
