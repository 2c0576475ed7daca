"""Finds what is left of a run's work once it has all ended. Only this module looks inside a raylet.

It searches all that a node refers to for the id of any object, task or actor. So it knows no table
by name, and a table that is added later is searched too. It does not look inside closures, futures
or coroutines.
"""

import gc
import os
from collections import deque

from roost.protocol.blob_files import DISK

_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
# What stands between a node's name and the rest of an id.
_IN_EVERY_ID = ":1/"


def leftover(cluster):
    """Return a sentence on the first thing that is found to be left, or "" if nothing is."""
    state = cluster.gcs.state
    at_gcs = {
        "leases": state.leases,
        "backlogs": state.backlogs,
        "actors": state.actors.live,
        "groups": state.groups.live,
        "backups": cluster.gcs.backups,
    }
    for kind, records in at_gcs.items():
        if records:
            return f"the GCS still has {kind}: {list(records)}"
    if len(state.jobs.live) > sum(not driver.loop.is_killed for driver in cluster.drivers):
        return f"the GCS still has the jobs {list(state.jobs.live)}"
    if cluster.starting or len(state.nodes.live) != len(cluster.machines):
        return f"the GCS has the nodes {list(state.nodes.live)}"
    for levels in cluster.gcs.task_levels.values():
        unfinished = [counts for counts in levels.counts if counts.unfinished or counts.running]
        if unfinished and levels.node_id in state.nodes.live:
            return f"the records of {levels.node_id} still count {unfinished}"
    for machine in cluster.machines:
        if machine.node is None or machine.node_id not in state.nodes.live:
            return f"{machine} has not joined"
        if found := _left_on(machine):
            return f"{machine} still has {found}"
    return ""


def _left_on(machine):
    # Small values share a file, which stays until it is full.
    if files := [name for name in os.listdir(machine.folder / DISK) if name.isalnum()]:
        return f"the blobs {sorted(files)}"
    if used_bytes := machine.node.blobs.object_store._used_bytes:
        return f"{used_bytes} bytes counted in its store"
    return _find_id(machine.node)


def _find_id(node):
    """Return an id that a node refers to, with the classes that lead to it, or ""."""
    holders = {id(node): None}
    found = [node]
    for holder in found:
        inside = gc.get_referents(holder)
        if isinstance(holder, dict):
            # The collector is not shown keys that are all strings.
            inside += holder
        for each in inside:
            kind = type(each)
            if kind is str:
                if each.partition(_IN_EVERY_ID)[2]:
                    return f"{each} in {_path(holder, holders)}"
            elif _is_searched(kind) and id(each) not in holders:
                holders[id(each)] = holder
                found.append(each)
    return ""


def _is_searched(kind, known={}):  # noqa: B006
    if (searched := known.get(kind)) is None:
        searched = issubclass(kind, _CONTAINERS) or kind.__module__.startswith("roost_raylet.")
        known[kind] = searched
    return searched


def _path(holder, holders):
    """Return the attributes that lead from the node to one of the objects that were searched."""
    steps = []
    while (parent := holders[id(holder)]) is not None:
        attributes = parent if isinstance(parent, dict) else getattr(parent, "__dict__", {})
        name = next((key for key, value in attributes.items() if value is holder), None)
        steps.append(name if isinstance(name, str) else type(holder).__name__)
        holder = parent
    return ".".join(reversed(steps))
