"""The GCS leader's decisions, as pure functions: inputs in, events and notices out.

`decide` takes one turn's calls, reports and tick. `review` then looks at all that still waits. Both
apply their events to the state as they go, and leave it to the caller to store them. The
simulator runs the same two functions.

`calls`, `node_reports`, `autoscaler_reports` and `deadlines` each handle one kind of input, helped
by `malformed`, `demand_limits`, `cut_offs` and `job_tries`. `reason_log` logs the reasons that
have changed, and `notices` works out what the events mean for each raylet.
"""

from collections.abc import Sequence
from typing import NamedTuple

from roost.core.consolidation.moves import check_before_stops, follow_moves
from roost.core.decide.autoscaler_reports import on_autoscaler_report
from roost.core.decide.calls import RefusedWithCause, on_call
from roost.core.decide.cut_offs import end_cut_off_nodes
from roost.core.decide.deadlines import on_tick
from roost.core.decide.job_tries import start_tries
from roost.core.decide.malformed import check_report
from roost.core.decide.node_reports import on_node_report
from roost.core.decide.notices import notices_for
from roost.core.decide.reason_log import ReasonLog
from roost.core.explain.cause_words import cause_words
from roost.core.feasibility.reasons import wait_reasons
from roost.core.fold.turn import Turn
from roost.core.model.errors import InvalidInput, RefusalCode, Refused
from roost.core.schedule.pins import follow_pins
from roost.core.schedule.preemptions import stop_due
from roost.core.schedule.review import carry_out, plan_actions
from roost.core.schedule.scheduler import schedule
from roost.core.state.cluster import State
from roost.internal.calls_pb2 import Call, Refusal
from roost.internal.events_pb2 import Event, Subject
from roost.internal.notices_pb2 import NodeBatch
from roost.internal.reports_pb2 import NodeReport, Report


class Tick(NamedTuple):
    """The input that has the deadlines checked. The leader sends one a few times a second."""

    # The nodes whose streams to the leader have closed.
    disconnected: frozenset[str] = frozenset()


class PartialReport(NamedTuple):
    """A node's report that leaves out its drivers, and every backlog but these.

    A simulated head is home to thousands of backlogs, and loses no report, so it sends only those
    that have changed.
    """

    report: NodeReport
    backlog_ids: frozenset[str]


Input = Report | PartialReport | Call | Tick


class Decision(NamedTuple):
    """The outcome of a turn or a review, which the state already reflects.

    `events` and `notices` must be stored in one atomic append before any call is answered or the
    state is read. If that append is refused, the state is wrong and must be folded again.
    """

    events: list[Event]
    notices: dict[str, NodeBatch]
    # The nodes whose streams get no further notice.
    dead: set[str]
    # For each refused call or malformed report, by its position among the inputs.
    refusals: dict[int, Refusal]
    # The first exception that the words of a reason or a refusal raised, for the caller to log.
    wording_fault: Exception | None = None


def decide(state: State, inputs: Sequence[Input], now_ms: int) -> Decision:
    """Take one turn: handle each input in order, and then schedule what waits."""
    turn, refusals, wording_fault = Turn(state, now_ms), {}, None
    for position, each in enumerate(inputs):
        if isinstance(each, Call):
            try:
                on_call(turn, each)
            except RefusedWithCause as error:
                refusals[position], fault = _worded_refusal(error)
                wording_fault = wording_fault or fault
            except (Refused, InvalidInput) as error:
                refusals[position] = refusal_of(error)
        elif isinstance(each, Report):
            try:
                check_report(state, each)
            except InvalidInput as error:
                refusals[position] = refusal_of(error)
                continue
            if each.HasField("node"):
                on_node_report(turn, each.node)
            else:
                on_autoscaler_report(turn, each.autoscaler)
        elif isinstance(each, PartialReport):
            on_node_report(turn, each.report, each.backlog_ids)
    if ticks := [each for each in inputs if isinstance(each, Tick)]:
        on_tick(turn, ticks[-1].disconnected)
        end_cut_off_nodes(turn)
        _end_restart_pauses(turn)
    check_before_stops(turn)
    stop_due(turn)
    start_tries(turn)
    follow_pins(turn)
    schedule(turn)
    follow_moves(turn)
    return Decision(turn.events, *notices_for(state, turn.events), refusals, wording_fault)


def _worded_refusal(error: RefusedWithCause) -> tuple[Refusal, Exception | None]:
    """Return a refusal in its cause's words. If they raise, it names the code, beside the fault."""
    try:
        return Refusal(code=error.code, message=cause_words(error.cause)), None
    except Exception as fault:
        return refusal_of(error), fault


def _end_restart_pauses(turn: Turn) -> None:
    """Queue each actor in a crash loop whose pause before its restart is over."""
    for id in sorted(turn.state.crashing_actors):
        due_ms = turn.state.actors.live[id].restart_at_ms
        if due_ms is not None and due_ms <= turn.now_ms:
            turn.emit(Event(actor_scheduled=Subject(id=id)))


def review(state: State, now_ms: int) -> Decision:
    """Bring the logged reasons up to date, and clear a way for what waits.

    A review is due after any change. It has a batch of its own, because a lease that was granted
    and recalled in one batch would never run a task.

    Everything is worked out before the first event, so a fault in that leaves the state as it was.
    A fault in the words of a reason stops nothing, and is returned as `wording_fault`.
    """
    turn = Turn(state, now_ms)
    turn.trigger_id = "review"
    reasons = wait_reasons(state, turn.now_ms)
    actions = plan_actions(state, reasons, turn.now_ms)
    reason_log = ReasonLog(state, turn.now_ms)
    for event in reason_log.changes(reasons):
        turn.emit(event)
    carry_out(turn, actions)
    if turn.events:
        follow_moves(turn)
    return Decision(turn.events, *notices_for(state, turn.events), {}, reason_log.fault)


def review_is_due(state: State, now_ms: int) -> bool:
    """True if a review is due although no event has come.

    A back-off may have ended, or a demand may have waited long enough for a hold or a yield.
    """
    due_ms = state.leader_local.review_ms
    return bool(state.back_offs) or (due_ms is not None and due_ms <= now_ms)


def refusal_of(error: Refused | InvalidInput) -> Refusal:
    code = error.code if isinstance(error, Refused) else RefusalCode.INVALID_ARGUMENT
    return Refusal(code=code, message=str(error))
