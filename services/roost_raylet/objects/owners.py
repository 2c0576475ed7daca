"""Knows which node owns each object that this node refers to, and each blob that it stores.

That is the creator which the id names, unless a node that was leaving has *moved* the id to
another. A move is remembered only while this node has the object or blob. Whoever meets the id
later is told by the creator while that lives, and otherwise searches (`owner_search`). This is a
state machine. It tells the object table and `blobs` when the owner of an id has changed or is lost.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from roost import protocol as p
from roost.protocol import Message, NodeRef, ObjectId
from roost_raylet.objects.owner_search import NO_OWNER, OwnerFinder, Search
from roost_raylet.ports import SLICE, Loop, Network


class OwnerListener(Protocol):
    """What follows the owners of ids. It is given objects and blobs alike, and picks its own."""

    def on_owner_changed(self, ids: Sequence[ObjectId]) -> None:
        """Called when another node owns these ids, and has yet to hear that this one has them."""

    def on_owner_lost(self, ids: Sequence[ObjectId], death: str) -> None:
        """Called when no live node owns these ids. `death` is empty if they were only freed."""


class Owners:
    """The owner of every id that this node has, and the searches for those that it lacks."""

    def __init__(self, peers: Network, loop: Loop) -> None:
        self.listeners: list[OwnerListener] = []
        # Called with the moved ids whose owner has died. It may make this node the owner of some.
        self.on_orphaned: Callable[[list[ObjectId]], None] = lambda ids: None
        self.finder = OwnerFinder(peers)
        # The owner of each id that has moved, which may be this node, or else NO_OWNER.
        self.moved: dict[ObjectId, NodeRef] = {}
        # True once this node has moved an id away. From then on, an id of its own that it lacks may
        # be alive elsewhere.
        self.has_handed_over = False
        self._peers = peers
        self._loop = loop
        self._own_prefix = f"{peers.me}/"
        # The ids that other nodes own, by owner.
        self._by_owner: dict[NodeRef, dict[ObjectId, None]] = {}
        # By creator: how many of the moved ids this node owns, and how many other nodes do.
        self._owned_counts: Counter[NodeRef] = Counter()
        self._foreign_counts: Counter[NodeRef] = Counter()
        self._searches: dict[ObjectId, Search] = {}
        # The searches that start in the next turn, by creator and by the death that caused them.
        self._gathering: dict[tuple[NodeRef, str], Search] = {}
        self._search_waiters: defaultdict[Search, list[Callable[[], None]]] = defaultdict(list)

    def owner_of(self, key: ObjectId) -> NodeRef:
        """Return the owner of an id, or NO_OWNER while it is looked for and once it is lost."""
        return self.moved[key] if key in self.moved else p.owner_of(key)

    def owns(self, key: ObjectId) -> bool:
        if key in self.moved:
            return self.moved[key] == self._peers.me
        return key.startswith(self._own_prefix)

    def creators(self, only_owned: bool) -> list[NodeRef]:
        """Return the creators of the moved ids that this node has, or only of those it owns."""
        return sorted({*self._owned_counts, *(() if only_owned else self._foreign_counts)})

    def send(self, key: ObjectId, message: Message) -> None:
        """Send a message to an id's owner. Without one it is dropped, as listeners start afresh."""
        if owner := self.owner_of(key):
            self._peers.send(owner, message)

    def add(self, key: ObjectId) -> NodeRef:
        """Start to follow an id that this node does not own, and return its owner if known."""
        creator = p.owner_of(key)
        death = self._peers.death_of(creator)
        if death or creator == self._peers.me:
            self._search(key, death or "")
            return NO_OWNER
        self._by_owner.setdefault(creator, {})[key] = None
        return creator

    def remove(self, key: ObjectId) -> NodeRef:
        """Forget an id, and return the owner that it had."""
        if key in self.moved:
            owner = self.moved.pop(key)
            if owner:
                self._count(key, owner, -1)
            elif search := self._searches.pop(key, None):
                search.ids.pop(key, None)
                self._wake(search)
        else:
            owner = p.owner_of(key)
        if (ids := self._by_owner.get(owner)) is not None:
            ids.pop(key, None)
            if not ids:
                del self._by_owner[owner]
        return owner

    def set_owner(self, key: ObjectId, owner: NodeRef) -> None:
        """Record that an id has moved to a live node, which may be this one."""
        self.remove(key)
        self.moved[key] = owner
        self._count(key, owner, 1)
        if owner != self._peers.me:
            self._by_owner.setdefault(owner, {})[key] = None

    def hand_over(self, ids: list[ObjectId], receiver: NodeRef) -> None:
        """Record that this node has moved some ids to another."""
        self.has_handed_over = True
        self._set_owners(ids, receiver)

    def sync(
        self, ids: Sequence[ObjectId], then: Callable[[], None], lead: NodeRef = NO_OWNER
    ) -> None:
        """Call `then` once the owners of these ids have handled all that this node has sent them.

        A node that turns out not to own an id says so ahead of its answer, and one that dies gives
        none. Either way this goes on with the next owner. `lead` is a node that may know that one.
        """
        again = partial(self.sync, ids, then, lead)
        if self._searches:
            searches = {self._searches[key]: None for key in ids if key in self._searches}
            if searches:
                self._search_waiters[next(iter(searches))].append(again)
                for search in searches:
                    self.finder.add_leads(search, [lead] if lead else [])
                return
        owners = [self.owner_of(key) for key in ids]
        unanswered = dict.fromkeys(node for node in owners if node and node != self._peers.me)

        def on_answer(node: NodeRef, _: p.Ack | None) -> None:
            del unanswered[node]
            if self._peers.death_of(node):
                # The slices of `on_death` may not have come to these ids yet.
                self._replace_dead_owner(node, ids)
            if unanswered:
                return
            if self.moved and owners != [self.owner_of(key) for key in ids]:
                again()
            else:
                then()

        if not unanswered:
            then()
        for node in list(unanswered):
            self._peers.request(node, p.Ping(), partial(on_answer, node))

    def find_owner(self, question: p.FindOwner, reply: Callable[[p.Answer], None]) -> None:
        """Answer another node's search."""
        me, moved = self._peers.me, self.moved
        leads = {moved.get(key, NO_OWNER) for key in question.ids} - {me, NO_OWNER}
        reply(p.OwnerFound([key for key in question.ids if moved.get(key) == me], sorted(leads)))

    def on_moved(self, node: NodeRef, moved: p.Moved) -> list[ObjectId]:
        """Follow the ids that a node says it does not own, and return those that this was news for.

        The rest are gone from here, or this node has turned to another owner since.
        """
        followed = self._by_owner.get(node, {})
        ids = [key for key in moved.ids if key in followed]
        self._follow(ids, moved.owner)
        return ids

    def on_death(self, node: NodeRef, detail: str) -> None:
        """Search for all that a dead node owned, as it may have moved some of it first."""
        ids = list(self._by_owner.get(node, ()))
        self._loop.in_slices(ids, partial(self._replace_dead_owner, node))

    def _replace_dead_owner(self, dead: NodeRef, ids: Sequence[ObjectId]) -> None:
        """Take over, or search for, those of these ids that are still taken to be a dead node's."""
        followed = self._by_owner.get(dead, {})
        self.on_orphaned([key for key in ids if key in followed and key in self.moved])
        death = self._peers.death_of(dead) or ""
        for key in ids:
            if key in followed:
                self._search(key, death)

    def _follow(self, ids: list[ObjectId], owner: NodeRef) -> None:
        """Turn to the node that is said to own these ids. If it cannot own them, search."""
        death = self._peers.death_of(owner)
        if death or owner in (NO_OWNER, self._peers.me):
            for key in ids:
                self._search(key, death or "")
            return
        self._set_owners(ids, owner)
        for listener in self.listeners:
            listener.on_owner_changed(ids)

    def _set_owners(self, ids: list[ObjectId], owner: NodeRef) -> None:
        for key in ids:
            self.set_owner(key, owner)
        for creator in dict.fromkeys(map(p.owner_of, ids)):
            self.finder.remember(creator, owner)

    def _search(self, key: ObjectId, death: str) -> None:
        """Look for an id's owner, together with the other ids of its creator in this turn."""
        self.remove(key)
        creator = p.owner_of(key)
        search = self._gathering.get((creator, death))
        if search is None or len(search.ids) >= SLICE:
            search = Search(creator, {}, lambda *found: self._on_result(new, death, *found))
            new = self._gathering[creator, death] = search
            self._loop.soon(self._start, search)
        search.ids[key] = None
        self.moved[key], self._searches[key] = NO_OWNER, search

    def _start(self, search: Search) -> None:
        self._gathering.clear()
        self.finder.start(search)

    def _on_result(self, search: Search, death: str, ids: list[ObjectId], owner: NodeRef) -> None:
        for key in ids:
            del self._searches[key]
        if owner:
            self._follow(ids, owner)
        else:
            for listener in self.listeners:
                listener.on_owner_lost(ids, death)
        self._wake(search)

    def _wake(self, search: Search) -> None:
        """Have those who wait for a search look again, as it has fewer ids."""
        for waiter in self._search_waiters.pop(search, ()):
            self._loop.soon(waiter)

    def _count(self, key: ObjectId, owner: NodeRef, change: int) -> None:
        counts = self._owned_counts if owner == self._peers.me else self._foreign_counts
        creator = p.owner_of(key)
        counts[creator] += change
        if not counts[creator]:
            del counts[creator]
