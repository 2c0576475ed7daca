"""The page and the JSON of `roost why --ray`."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding

from roost.core.model.quantities import to_number, to_numbers
from roost.ray_cluster.findings import Diagnosis, RayDemand, RayFinding, RayPlacement
from roost.ray_cluster.view import waiting_of
from roost.rpc.as_json import to_json
from roost_cli.output.display import MAX_ROWS, table, text
from roost_cli.pages.status_page import waiting_entry

_ID_CHARS = 12


def diagnosis_json(diagnosis: Diagnosis, address: str, version: str) -> dict[str, Any]:
    """Return the diagnosis as `why --ray --json` prints it."""
    waiting = [
        to_json(waiting_of(subject, finding, diagnosis.time_ms))
        | {"assignment": [_placement_json(placement) for placement in finding.assignment]}
        for subject, finding in diagnosis.entries
    ]
    about = {"address": address, "ray_version": version}
    return {
        "waiting": waiting,
        **about,
        "unseen": diagnosis.unseen,
        "mismatches": diagnosis.mismatches,
    }


def _placement_json(placement: RayPlacement) -> dict[str, Any]:
    return {
        "bundle": placement.bundle,
        "count": placement.times,
        "resources": to_numbers(placement.shape.amounts),
        "node_id": placement.node_id,
        "devices": [
            {"resource": resource, "index": device, "amount": to_number(units)}
            for resource, device, units in placement.shares
        ],
    }


def diagnosis_page(diagnosis: Diagnosis, title: str, nothing: str) -> Iterator[RenderableType]:
    """Yield the page. `nothing` is the line to show if no work waits."""
    yield text(title, "dim")
    if not diagnosis.entries:
        yield from ("", text(nothing))
    for subject, finding in _folded(diagnosis.entries):
        entry = waiting_of(subject, finding, diagnosis.time_ms)
        entry.id = entry.id[:_ID_CHARS]
        yield from ("", waiting_entry(entry, timed=bool(entry.waiting_s)))
        if finding.assignment:
            yield from ("", Padding(_assignment(finding.assignment[:MAX_ROWS]), (0, 0, 0, 7)))
        if (more := len(finding.assignment) - MAX_ROWS) > 0:
            yield Padding(text(f"and {more:,} more: see --json", "dim"), (0, 0, 0, 7))
    yield from ("", text("Not seen:", "dim"))
    for line in diagnosis.unseen:
        yield Padding(text(line, "dim"), (0, 0, 0, 2))


def _folded(entries: Sequence[tuple[RayDemand, RayFinding]]) -> list[tuple[RayDemand, RayFinding]]:
    """Merge the entries that wait alike, such as many actors, under the first one's id."""
    folded: dict[object, tuple[RayDemand, RayFinding]] = {}
    for subject, finding in entries:
        key = subject.kind, subject.name, finding._replace(times=0)
        first, so_far = folded.get(key, (subject, finding._replace(times=0)))
        folded[key] = first, so_far._replace(times=so_far.times + finding.times)
    return list(folded.values())


def _assignment(placements: Sequence[RayPlacement]) -> RenderableType:
    """Return a table of where the work would fit, without the columns that would be empty."""
    rows = [
        [
            "" if placement.bundle is None else str(placement.bundle),
            f"{placement.times:,} x {placement.shape}"
            if placement.times > 1
            else str(placement.shape),
            placement.node,
            placement.devices,
        ]
        for placement in placements
    ]
    headings = "BUNDLE", "NEEDS", "FITS ON", "DEVICES"
    used = [column for column in range(len(headings)) if any(row[column] for row in rows)]
    kept = [[row[column] for column in used] for row in rows]
    return table([headings[column] for column in used], kept, free=headings[1:])
