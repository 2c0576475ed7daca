"""Rejects reports that no raylet or autoscaler would send, before any event is emitted for them.

An exception in `decide` would stop one leader after another, as each reads the same report. But a
node whose reports are set aside is soon called dead, so nothing is checked here that a raylet only
passes on from a user's program. `decide` refuses a bad offer or class of task, and says why.
"""

from collections.abc import Iterable

from roost.core.model.errors import InvalidInput
from roost.core.model.quantities import MAX_AMOUNT, ONE
from roost.core.model.shapes import MAX_BUNDLES
from roost.core.state.cluster import State
from roost.internal.reports_pb2 import AutoscalerReport, NodeReport, Report
from roost.internal.types_pb2 import Earmark, NodeInfo

MAX_ID_CHARS = 256
# The most tasks, batches or milliseconds in a field. Sums of them still fit in 64 bits.
MAX_NUMBER = 2**48
_MAX_INFO_BYTES = 2**20


def check_report(state: State, report: Report) -> None:
    """Raise `InvalidInput` if a report is malformed."""
    if report.HasField("node"):
        _check_node_report(state, report.node)
    elif report.HasField("autoscaler"):
        _check_autoscaler_report(state, report.autoscaler)
    else:
        raise InvalidInput("it is from neither a node nor an autoscaler")


def _check_node_report(state: State, report: NodeReport) -> None:
    id = report.info.id
    _check_ids("node", [id])
    if max(report.number, report.applied_sequence, abs(report.preempted_within_ms)) > MAX_NUMBER:
        for name in ("number", "applied_sequence", "preempted_within_ms"):
            _check_number(name, getattr(report, name))
    if id not in state.nodes.live:
        _check_info(report.info)
    for backlog in report.backlogs or ():
        _check_ids("backlog", [backlog.id])
        _check_number("wanted", backlog.wanted)


def _check_info(info: NodeInfo) -> None:
    if info.ByteSize() > _MAX_INFO_BYTES:
        raise InvalidInput(f"the node's description is {info.ByteSize():,} bytes")
    if max(info.resources.values(), default=0) > MAX_AMOUNT * ONE:
        raise InvalidInput(f"the node offers more than {MAX_AMOUNT:.0e} of a resource")


def _check_autoscaler_report(state: State, report: AutoscalerReport) -> None:
    proposal = report.proposal
    _check_number("sequence", proposal.sequence)
    _check_ids("instance", (each.instance_id for each in report.observations))
    _check_ids("replica", (*proposal.cancels, *proposal.drains))
    _check_ids("group", proposal.deferred_groups)
    for move in proposal.moves:
        _check_ids("node", (*move.node_ids, *(each.target_id for each in move.destinations)))
        _check_ids("demand", (each.demand_id for each in move.destinations))
    hosts = (host for launch in proposal.launches for host in launch.hosts)
    for purpose in (*proposal.purposes, *hosts):
        for earmark in purpose.earmarks:
            _check_earmark(state, earmark)


def _check_earmark(state: State, earmark: Earmark) -> None:
    _check_ids("demand", [earmark.demand_id])
    _check_number("an earmark's count", earmark.count)
    # The earmark's demand may have ended, and been forgotten, since the plan was made.
    group = state.groups.live.get(earmark.demand_id)
    bundles = len(group.bundles) if group else MAX_BUNDLES
    if (last := max(earmark.bundles, default=-1)) >= bundles:
        raise InvalidInput(f"it earmarks bundle {last} of {earmark.demand_id}, which has none such")
    if len(set(earmark.bundles)) < len(earmark.bundles):
        raise InvalidInput(f"it earmarks a bundle of {earmark.demand_id} twice")


def _check_ids(kind: str, ids: Iterable[str]) -> None:
    for id in ids:
        if not 0 < len(id) <= MAX_ID_CHARS:
            raise InvalidInput(f"it has a {kind} id of {len(id):,} characters")


def _check_number(name: str, value: int) -> None:
    if abs(value) > MAX_NUMBER:
        raise InvalidInput(f"{name} is {value}")
