"""The JSON of `roost simulate`. Times are seconds from the start of the run."""

from roost.core.bill.spend import Spend
from roost.simulation.outcome import NeverRan, Outcome, WaitSummary, WorkRun


def answer(outcome: Outcome, real: Outcome | None) -> dict[str, object]:
    whole = _totals(outcome) | {
        "paced": outcome.paced,
        "preemptions": outcome.preemptions().total(),
        "runs": list(map(_run, outcome.runs)),
    }
    return whole | {"real": _totals(real)} if real else whole


def _totals(outcome: Outcome) -> dict[str, object]:
    """Return what is known of a real run too."""
    bill = outcome.bill
    return {
        "end_s": _seconds(outcome.end_ms),
        **_spend(bill.total),
        "idle": bill.idle.cost,
        "jobs": [{"name": payer.name, **_spend(spend)} for payer, spend in bill.by_job().items()],
        "use": outcome.use(),
        "waits": _waits(outcome.waits()),
        "waits_by_queue": {name: _waits(each) for name, each in outcome.waits_by_queue().items()},
        "never_ran": list(map(_never_ran, outcome.never_ran)),
        "nodes_emptied": sum(node.emptied for node in outcome.nodes),
        "nodes": [
            {
                "id": node.id,
                "type": node.node_type,
                "joined_s": _seconds(node.joined_ms),
                "left_s": _seconds(node.left_ms),
            }
            for node in outcome.nodes
        ],
    }


def _spend(spend: Spend) -> dict[str, object]:
    return {
        "cost": spend.cost,
        "gpu_hours": spend.gpu_hours,
        "node_hours": spend.node_hours,
        "unpriced_node_hours": spend.unpriced_node_hours,
    }


def _waits(waits: WaitSummary) -> dict[str, object]:
    return {
        "started": waits.started,
        "mean_s": waits.mean_ms / 1000,
        "p95_s": _seconds(waits.p95_ms),
        "longest_s": _seconds(waits.longest_ms),
    }


def _run(run: WorkRun) -> dict[str, object]:
    devices: dict[str, list[int]] = {}
    for resource, index in run.devices:
        devices.setdefault(resource, []).append(index)
    return {
        "demand": run.demand,
        **({} if run.bundle is None else {"copy": run.copy, "bundle": run.bundle}),
        "node": run.node_id,
        "devices": devices,
        "start_s": _seconds(run.start_ms),
        "end_s": _seconds(run.end_ms),
        "wait_s": _seconds(run.start_ms - run.arrived_ms),
        **({"preempted": True} if run.preempted else {}),
    }


def _never_ran(never: NeverRan) -> dict[str, object]:
    return {
        "demand": never.demand,
        "count": never.times,
        "withdrawn_s": _seconds(never.withdrawn_ms),
        "reason": never.reason.code,
        "outlook": never.reason.outlook,
        "detail": never.reason.detail,
        "fix": never.reason.fix,
    }


def _seconds(time_ms: int | None) -> float | None:
    if time_ms is None:
        return None
    return time_ms / 1000 if time_ms % 1000 else time_ms // 1000
