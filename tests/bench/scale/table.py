"""The figures of a run and of one at a tenth of its size, beside their targets, as Markdown."""

from statistics import median

from tests.bench.scale.workload import BUNDLES

PLACEMENTS_PER_S = 5000
WHY_S = 0.1
COST_RATIO = 2
SERVICES = ("GCS", "Redis", "autoscaler")
# The phases that place something, and how many placements each operation is.
_PLACING = {
    "actor": ("Actors placed a second", 1),
    "task lease": ("Task leases placed a second, in a burst", 1),
    "lease in churn": ("Task leases placed a second, each after one is given back", 1),
    "group": (f"Bundles placed a second, in groups of {BUNDLES}", BUNDLES),
}


def markdown(tenth, full):
    head = ["Measure", f"{tenth.size.nodes:,} nodes", f"{full.size.nodes:,} nodes"]
    lines = [[*head, "Ratio", "Target", "Holds"], ["---"] * 6]
    for (what, small, *_), (_, large, form, target, holds) in zip(
        _rows(tenth, tenth), _rows(full, tenth), strict=True
    ):
        ratio = f"{large / small:.1f}" if small else ""
        verdict = ("yes" if holds else "**no**") if target else ""
        lines.append([what, format(small, form), format(large, form), ratio, target, verdict])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _rows(figures, tenth):
    """Yield each row as its title, figure, format, target, and whether the target holds."""
    for name, (what, each) in _PLACING.items():
        rate = each * figures.phases[name].operations / figures.phases[name].wall_s
        yield what, rate, ",.0f", f"at least {PLACEMENTS_PER_S:,}", rate >= PLACEMENTS_PER_S
        per_cpu_s = each * 1e6 / max(_cost_us(figures, name, ["GCS"]), 1)
        yield "… for each CPU second of the GCS", per_cpu_s, ",.0f", "", None
    for question, took_s in figures.answers_s.items():
        target = f"at most {1000 * WHY_S:.0f}" if question.startswith("why") else ""
        for which, seconds in (("median", median(took_s)), ("worst", max(took_s))):
            yield f"{question}: {which}, ms", 1000 * seconds, ",.0f", target, seconds <= WHY_S
    for name in figures.phases:
        cost, target = _cost_us(figures, name, SERVICES), f"ratio at most {COST_RATIO}"
        holds = cost <= COST_RATIO * _cost_us(tenth, name, SERVICES)
        yield f"CPU of all services for each {name}, µs", cost, ",.0f", target, holds
        for service in SERVICES:
            yield f"… {service}", _cost_us(figures, name, [service]), ",.0f", "", None
    idle = figures.phases["heartbeat"]
    for service in SERVICES:
        share = 100 * idle.cpu_s[service] / idle.wall_s
        yield f"{service} with only heartbeats, % of a core", share, ".0f", "", None
    growth = figures.size.nodes / tenth.size.nodes
    for service in SERVICES:
        yield f"{service}'s memory, MiB", figures.memory_bytes[service] / 2**20, ",.0f", "", None
        size, target = _added_bytes(figures, service), f"ratio at most {growth:g}"
        holds = size <= growth * _added_bytes(tenth, service)
        yield "… more than with no node", size / 2**20, ",.0f", target, holds
    for name, phase in figures.phases.items():
        what = f"Longest wait for the leader, {name} phase, ms"
        yield what, 1000 * phase.longest_wait_s, ",.0f", "", None
    for what, seconds in figures.recoveries_s.items():
        yield f"From {what}, s", seconds, ".1f", "", None
    yield "Live nodes called dead", figures.false_deaths, "d", "0", not figures.false_deaths


def _added_bytes(figures, service):
    return figures.memory_bytes[service] - figures.empty_bytes[service]


def _cost_us(figures, name, services):
    phase = figures.phases[name]
    return 1e6 * sum(phase.cpu_s[service] for service in services) / max(phase.operations, 1)
