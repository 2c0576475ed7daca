"""Answers calls for the leader, and keeps those that must wait for an actor or a group.

A waiting call is tried again whenever an event concerns its subject.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog

from roost.core.decide import Decision, refusal_of
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.views.answers import StateReader, awaited
from roost.core.views.descriptions import subject_of
from roost.internal.calls_pb2 import Answer, Call, Refusal
from roost.rpc.leader_client import MAX_OPEN_CALLS

log = structlog.get_logger()


@dataclass(eq=False)
class Caller:
    """The sender of calls: a raylet's stream, or one request to the public API."""

    send: Callable[[Answer], None]
    gone: bool = False
    # The subject of each of its waiting calls, by the call's number.
    awaited: dict[int, str] = field(default_factory=dict)


class OpenCall(NamedTuple):
    """A call that has not been answered yet, with its sender."""

    call: Call
    caller: Caller

    def reply(self, answer: Answer) -> None:
        answer.number = self.call.number
        self.caller.send(answer)

    def reply_fault(self) -> None:
        """Refuse the call because of a fault in the GCS itself."""
        message = "the GCS could not answer: see its log"
        self.reply(Answer(refusal=Refusal(code=RefusalCode.INTERNAL, message=message)))


class WaitingCalls:
    """The calls that cannot be answered yet, by the id of what they wait for."""

    def __init__(self) -> None:
        self._by_subject: dict[str, list[OpenCall]] = {}

    def answer(self, reader: StateReader, calls: Sequence[OpenCall], decision: Decision) -> None:
        """Answer a turn's calls, and the waiting ones that its events concern."""
        woken: list[OpenCall] = []
        if self._by_subject:
            for event in decision.events:
                woken += self._by_subject.pop(subject_of(event), ())
        for position, each in enumerate(calls):
            if refusal := decision.refusals.get(position):
                each.reply(Answer(refusal=refusal))
            else:
                self._answer_or_keep(reader, each)
        for each in woken:
            each.caller.awaited.pop(each.call.number, None)
            self._answer_or_keep(reader, each)

    def forget(self, caller: Caller) -> None:
        """Drop a caller's waiting calls, and keep none of those that are still on their way."""
        caller.gone = True
        for subject in set(caller.awaited.values()):
            if others := [w for w in self._by_subject.pop(subject, ()) if w.caller is not caller]:
                self._by_subject[subject] = others

    def _answer_or_keep(self, reader: StateReader, each: OpenCall) -> None:
        """Reply to a call if the state has its answer, and otherwise keep it under its subject."""
        call, caller = each
        try:
            answer = reader.answer(call)
        except (Refused, InvalidInput) as error:
            answer = Answer(refusal=refusal_of(error))
        except Exception:
            # If this stopped the leader, the raylet would repeat the call and stop each new one.
            log.exception("cannot answer a call", kind=call.WhichOneof("kind"))
            each.reply_fault()
            return
        if answer is not None:
            each.reply(answer)
        elif len(caller.awaited) >= MAX_OPEN_CALLS:
            message = f"this node already waits on {MAX_OPEN_CALLS:,} calls"
            each.reply(
                Answer(refusal=Refusal(code=RefusalCode.RESOURCE_EXHAUSTED, message=message))
            )
        elif not caller.gone:
            caller.awaited[call.number] = awaited(call)
            self._by_subject.setdefault(awaited(call), []).append(each)
