"""The record of a proof that some demand can never run.

`feasibility.impossible` makes verdicts. The state caches them, because each takes many plans to
find, and the fold drops them when the cluster file or a node that no launch could replace changes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from roost.core.fit.resources import FreeResources
from roost.core.model.reasons import ReasonCode, Wording
from roost.core.model.spec_changes import SpecChanges


class EmptyNode(NamedTuple):
    """A node type, or a node that belongs to none, as it is with nothing on it."""

    name: str
    resources: FreeResources
    # False for a node type that is suspended or capped at zero.
    usable: bool = True


@dataclass(slots=True)
class Verdict:
    """Why a demand would not fit even an empty cluster that has grown to its caps."""

    # NO_NODE_TYPE, MAX_WORKERS or SUSPENDED.
    code: ReasonCode
    # The smallest change to the cluster file under which it fits. None for NO_NODE_TYPE.
    changes: SpecChanges | None
    # The nodes that it was tried on besides those of the node types, with equal ones together.
    fixed_nodes: list[list[EmptyNode]]
    # A cache that only `explain` fills and reads: the fix can take many more plans to find.
    wording: Wording | None = None
