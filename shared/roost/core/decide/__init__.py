"""`decide`: inputs in, events out. The GCS and the tests run this one function."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from roost.core.decide.calls import on_call
from roost.core.decide.deadlines import on_tick
from roost.core.decide.launches import on_autoscaler_report
from roost.core.decide.node_reports import on_node_report
from roost.core.decide.notices import notices_for
from roost.core.decide.review import review
from roost.core.decide.scheduler import schedule
from roost.core.decide.turn import Turn
from roost.core.errors import InvalidInput, Refused
from roost.core.state import State
from roost.internal.calls_pb2 import Call, Refusal
from roost.internal.events_pb2 import Event
from roost.internal.notices_pb2 import NodeBatch
from roost.internal.reports_pb2 import Report


class Chore(Enum):
    # Check the deadlines. Due a few times a second.
    TICK = auto()
    # Bring the logged reasons up to date. Due soon after any change.
    REVIEW = auto()


Input = Report | Call | Chore


class Decision(NamedTuple):
    """The state already reflects it.

    `events` and `notices` must be stored in one atomic append before any call is answered or the
    state is read. If that append is refused, the state is wrong and must be folded again.
    """

    events: list[Event]
    notices: dict[str, NodeBatch]
    # The nodes whose streams get no further notice.
    dead: set[str]
    # By the call's position among the inputs.
    refusals: dict[int, Refusal]


def decide(state: State, inputs: Sequence[Input], now_ms: int) -> Decision:
    turn, refusals = Turn(state, now_ms), {}
    for position, each in enumerate(inputs):
        if isinstance(each, Call):
            try:
                on_call(turn, each)
            except (Refused, InvalidInput) as error:
                refusals[position] = refusal_of(error)
        elif isinstance(each, Report):
            if each.HasField("node"):
                on_node_report(turn, each.node)
            elif each.HasField("autoscaler"):
                on_autoscaler_report(turn, each.autoscaler)
    chores = {each for each in inputs if isinstance(each, Chore)}
    if Chore.TICK in chores:
        on_tick(turn)
    schedule(turn)
    if Chore.REVIEW in chores:
        review(turn)
    return Decision(turn.events, *notices_for(state, turn.events), refusals)


def refusal_of(error: Refused | InvalidInput) -> Refusal:
    code = error.code if isinstance(error, Refused) else "INVALID_ARGUMENT"
    return Refusal(code=code, message=str(error))
