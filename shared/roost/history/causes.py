"""Roost's own words for why something ended.

A cause is a chain of clauses, and may go on with a traceback, an installer's log, a command or a
provider's error. An export keeps the chain only as far as each clause is one of these, so wording
that is missing here is left out, and never leaks.
"""

import re

from roost.core.model.reasons import ReasonCode

LEFT_OUT = "(left out of the export)"

_NODE = r"(?:the head|node [\w.:-]+)"
_GROUP = r"group [^\n]{1,200}"
_EXIT = (
    r"(?:exited with code \d+|was killed by (?:SIG[A-Z0-9]+|signal \d+)"
    r"(?:, which Roost did not send)?|was killed (?:by the kernel )?for lack of memory)"
)
_CLAUSES = (
    # Jobs, actors and tasks.
    r"it was (?:cancelled|killed|removed|idle|preempted|drained on request)",
    r"it was killed by kill\((?:no_restart=False)?\)",
    r"it called (?:exit_actor|sys\.exit)\(\)",
    r"no handle to it was left",
    r"its (?:driver left|job ended|tasks are done|home gave it up|process is gone|lease ended)",
    r"its (?:process|worker) could not start",
    r"its folder cannot be used",
    r"its (?:runtime environment could not be set up|class and arguments are lost)",
    rf"its (?:command|worker \(pid \d+ on node \w+\)) {_EXIT}",
    r"a likely cause is lack of memory",
    r"it held [\d,]+ MiB, and its node used [\d,]+ of [\d,]+ MiB, which is over \w+=[\d.]+\. "
    r"Use less, or ask for `memory` so that less runs at once",
    r"it can never run|(?:it is pinned, and )?its node can never hold it",
    "|".join(ReasonCode),
    r"it needs [\w.]+ of \S+, and the max_resources of its job allow [\w.]+",
    # Groups.
    rf"{_GROUP} was removed",
    rf"(?:{_GROUP} let go of its bundles, as )?it and {_GROUP} blocked each other",
    # Nodes and instances.
    rf"(?:its owner was lost, as |it is pinned, and )?{_NODE} is "
    r"(?:gone|leaving|in use|not in the cluster)",
    rf"{_NODE} was (?:preempted|stopped|drained, and the deadline passed)",
    rf"it goes with (?:{_NODE}|[\w.-]+)",
    r"it sent no report for \d+ s",
    r"it is (?:unreachable|cut off)",
    rf"(?:{_NODE} cannot reach it|it cannot reach {_NODE}) at (?:[\w.:\[\]-]+|its address)",
    rf"{_NODE} was lost, as it is (?:unreachable|cut off)",
    r"its raylet (?:shut down|exited(?: on signal \d+| with status \d+)?)",
    r"its launch (?:failed|was cancelled, as nothing needs it)",
    r"[\w.-]+ did not join in \d+ (?:s|min)",
    r"the provider (?:no longer lists it|did not answer in \d+ s)",
    r"cannot list instances|it exited|waiting work names it|max_workers was lowered",
    r"node type \S+ (?:was removed|is suspended|has changed)",
    r"the cluster (?:file allows it|no longer knows this node|does not expect instance [\w.-]+)",
    r"the cluster was shut down",
)
_KNOWN = re.compile("|".join(_CLAUSES))


def own_words(cause: str) -> str:
    clauses = cause.split(": ") if cause else []
    for index, clause in enumerate(clauses):
        if not _KNOWN.fullmatch(clause):
            return ": ".join([*clauses[:index], LEFT_OUT])
    return cause
