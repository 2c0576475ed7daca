"""Deadlocks that no resource would end: an actor waits, in the end, for a call to itself.

Every such call has been pushed, so the GCS sees no demand that waits.
"""

import asyncio
import contextlib

from roost.core.reasons import Code
from roost.sdk import protocol as p
from roost.sdk.protocol import NodeRef, Reason
from roost_raylet.links.peers import NodeGone, Peers

_MAX_ASKED = 64
_PATIENCE_S = 5.0
_FIX = (
    "an actor runs one call at a time: call its own method directly, return the reference "
    "in place of getting it, or make the actor async or raise its max_concurrency"
)

# Each runner on the way, with the name of what it runs.
Path = list[tuple[str, str]]


async def find_call_cycle(peers: Peers, node: NodeRef, runner: str) -> Reason | None:
    """Whether this actor is stalled on a cycle, or behind one."""
    with contextlib.suppress(NodeGone, TimeoutError):
        async with asyncio.timeout(_PATIENCE_S):
            path = await _search(peers, node, runner, [], set())
            # The hosts answer at different moments, so one search may join waits that never met.
            if path and path == await _search(peers, node, runner, [], set()):
                return _reason(path)
    return None


async def _search(peers: Peers, node: NodeRef, runner: str, path: Path, asked: set[str]) -> Path:
    """The way to a runner that is already on it, or nothing."""
    if runner in dict(path):
        return [*path, (runner, dict(path)[runner])]
    if runner in asked or len(asked) >= _MAX_ASKED:
        return []
    asked.add(runner)
    answer = await peers.ask(node, p.FindStall(runner))
    for trace in answer.traces:
        here = [*path, (runner, answer.data.decode())]
        for following, host in sorted(trace.runners.items()):
            if found := await _search(peers, host, following, here, asked):
                return found
    return []


def _reason(path: Path) -> Reason:
    first, *between, last = (name for _, name in path)
    steps = "".join(f"{name}(), which waits for " for name in between)
    detail = (
        f"{first}() waits with no timeout for {steps}work that cannot finish until {last}() returns"
    )
    return Reason(Code.DEADLOCK.value, Code.DEADLOCK.outlook.value, detail, _FIX)
