"""A brute-force bill, which reads each moment's status and shares no code with `Meter`."""

from collections import Counter

from roost.core.views.status import status
from tests.support.sample_history import START_MS, cluster_of

HOUR_S = 3600
DOLLAR_A_SECOND = {"price": HOUR_S}
_TOO_SMALL = 1e-10


def priced_cluster(**types):
    """Return a virtual cluster whose log starts at START_MS."""
    cluster = cluster_of(**types)
    for batch in cluster.log:
        batch.time_ms = START_MS
    return cluster


def sums_of(bill):
    """Return a bill with the keys that `per_second` has."""
    sums = Counter()
    for (payer, _, _), spend in bill.lines.items():
        name = (payer.id or payer.name) if payer else "idle"
        for measure in ("cost", "gpu_hours", "node_hours"):
            sums[name, measure] += getattr(spend, measure)
    return _without_dust(sums)


def per_second(state, log):
    """Return what one second of a state adds, by payer and measure."""
    shown, sums = status(state, state.time_ms), Counter()

    def charge(payer, share, gpus, node_type):
        price = (node_type.price_micros or 0) / 1e6 if node_type else 0
        for measure, rate in (("cost", share * price), ("gpu_hours", gpus), ("node_hours", share)):
            sums[payer, measure] += rate / HOUR_S

    nodes = {node.id: node for node in shown.nodes if node.state != "DEAD"}
    types = {
        node.id: state.spec.types[state.spec.head_type] for node in nodes.values() if node.head
    }
    for instance in state.instances.live.values():
        if instance.node_id in nodes:
            types[instance.node_id] = instance.node_type
        elif instance.state == "LAUNCHING" or state.head():
            charge("idle", 1, instance.node_type.resources.get("GPU", 0) / 1e4, instance.node_type)
    for node in nodes.values():
        held = {}
        for holder in node.holders:
            held.setdefault(_payer(state, holder, log), Counter()).update(dict(holder.resources))
        shares = {
            payer: max((amount / node.total[name] for name, amount in amounts.items()), default=0)
            for payer, amounts in held.items()
        }
        if node.instance_id and not any(shares.values()):
            name = types[node.id].name
            of_type = [x for x in state.instances.live.values() if x.node_type.name == name]
            minimum = state.spec.bounds[name].minimum if name in state.spec.types else 0
            if sum(each.state != "STOPPING" for each in of_type) > minimum:
                leases = (state.leases[id] for id in state.nodes.live[node.id].leases)
                ids = {each.demand_id for each in leases if not each.allocation.amounts}
                shares |= {_payer(state, each, log): 1 for each in node.holders if each.id in ids}
        charge("idle", 1, node.total.get("GPU", 0), types.get(node.id))
        for payer, share in shares.items():
            share /= max(sum(shares.values()), 1)
            charge(payer, share, held[payer]["GPU"], types.get(node.id))
            charge("idle", -share, -held[payer]["GPU"], types.get(node.id))
    return _without_dust(sums)


def _payer(state, holder, log):
    # The status does not say whose a revoked lease is, once its backlog has ended.
    backlogs = (event.backlog_changed for batch in log for event in batch.events)
    job_id = holder.job_id
    if not job_id and holder.kind == "task":
        job_id = next(each.task_class.job_id for each in backlogs if each.id == holder.id)
    if actor := state.actors.get(job_id):
        return actor.name.partition("#")[0]
    if job := state.jobs.get(job_id):
        parent = state.jobs.get(job.spec.parent_id)
        return parent.id if parent and parent.spec.command else job.id
    return holder.name.partition("#")[0] or f"group {holder.id[:8]}"


def _without_dust(sums):
    return {key: number for key, number in sums.items() if abs(number) > _TOO_SMALL}
