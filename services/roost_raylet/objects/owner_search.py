"""Finds the node that owns an object or a blob, once the node that its id names does not.

An id names its creator, and nothing records where each object went when that node left. So a
search asks the nodes that may know, its *leads*: those that lately owned something of that creator,
the sender of the reference, whom those name in turn, and last the nodes that the GCS lists for that
creator. This is a state machine, and `owners` and `blobs` start its searches.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId
from roost_raylet.ports import Network

# In place of an owner that is being looked for, or that was not found.
NO_OWNER: NodeRef = ""

_MAX_CREATORS_REMEMBERED = 1000
_MAX_OWNERS_REMEMBERED = 4
_MAX_ROUNDS = 16


@dataclass(eq=False)
class Search:
    """One search for the owners of some ids that name the same creator."""

    creator: NodeRef
    # The ids that have not been found yet.
    ids: dict[ObjectId, None]
    # Gets some of the ids with their owner, or with NO_OWNER if no live node owns them.
    then: Callable[[list[ObjectId], NodeRef], None]
    leads: dict[NodeRef, None] = field(default_factory=dict)
    rounds: int = 0
    # How many leads the earlier rounds had.
    earlier_leads: int = 0
    # The rest is about the present round.
    asked: set[NodeRef] = field(default_factory=set)
    has_asked_gcs: bool = False
    unanswered: int = 0


class OwnerFinder:
    """Runs searches, and remembers a few owners for each of the latest creators."""

    def __init__(self, peers: Network) -> None:
        self._peers = peers
        self._recent_owners: OrderedDict[NodeRef, list[NodeRef]] = OrderedDict()

    def remember(self, creator: NodeRef, owner: NodeRef) -> None:
        """Have later searches for that creator's ids try this owner before they ask the GCS."""
        others = [node for node in self._recent_owners.pop(creator, ()) if node != owner]
        self._recent_owners[creator] = [owner, *others][:_MAX_OWNERS_REMEMBERED]
        if len(self._recent_owners) > _MAX_CREATORS_REMEMBERED:
            self._recent_owners.popitem(last=False)

    def find(self, object_id: ObjectId, then: Callable[[NodeRef], None]) -> None:
        """Call `then` with the other node that owns one id, or with NO_OWNER."""
        self.start(Search(p.owner_of(object_id), {object_id: None}, lambda _, owner: then(owner)))

    def start(self, search: Search) -> None:
        """Begin a round of a search, in which each lead is asked once."""
        search.rounds += 1
        search.asked, search.has_asked_gcs = set(), False
        recent = self._recent_owners.get(search.creator, ())
        self.add_leads(search, [*search.leads, *recent, search.creator])
        self._advance(search)

    def add_leads(self, search: Search, nodes: Iterable[NodeRef]) -> None:
        """Have a search ask these nodes too, even while it waits for the GCS, which may be away."""
        peers = self._peers
        for node in nodes:
            if node in search.asked or node == peers.me or peers.death_of(node):
                continue
            search.leads[node] = None
            if search.rounds and search.ids:
                search.asked.add(node)
                search.unanswered += 1
                question = p.FindOwner(list(search.ids))
                peers.request(node, question, partial(self._on_answer, search, node))

    def _on_answer(self, search: Search, node: NodeRef, answer: p.OwnerFound | None) -> None:
        if answer:
            if found := [key for key in answer.owned if key in search.ids]:
                self.remember(search.creator, node)
                self._conclude(search, found, node)
            for lead in answer.leads:
                if search.ids and self._peers.death_of(lead):
                    # That node takes over the values that it has once it knows of the death, which
                    # is then before the next round asks it.
                    self._peers.announce_death(node, lead)
        self._on_leads(search, answer.leads if answer else [])

    def _on_leads(self, search: Search, leads: list[NodeRef]) -> None:
        search.unanswered -= 1
        self.add_leads(search, leads)
        self._advance(search)

    def _advance(self, search: Search) -> None:
        """Take a search's next step, if every node that it asked has answered."""
        if search.unanswered or not search.ids:
            return
        if not search.has_asked_gcs:
            search.has_asked_gcs = True
            search.unanswered += 1
            self._peers.list_owners(search.creator, partial(self._on_leads, search))
        elif len(search.leads) > search.earlier_leads and search.rounds < _MAX_ROUNDS:
            # An object may have moved from a node that was asked late to one that was asked early,
            # or that the GCS did not list yet. So only a round with no new lead is the last.
            search.earlier_leads = len(search.leads)
            self.start(search)
        else:
            self._conclude(search, list(search.ids), NO_OWNER)

    def _conclude(self, search: Search, ids: list[ObjectId], owner: NodeRef) -> None:
        for key in ids:
            del search.ids[key]
        search.then(ids, owner)
