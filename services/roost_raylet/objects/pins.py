"""Keeps the references that a message carries, until its receiver has borrowed them.

Otherwise the sender's Unborrow could reach an owner before the receiver's Borrow does, and the
object would be freed between the two. This is a state machine, and part of the object table.
"""

import itertools
from collections.abc import Callable, Iterable

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId
from roost_raylet.objects.owners import Owners
from roost_raylet.ports import Network

ChangeRefs = Callable[[Iterable[ObjectId]], None]


class Pins:
    """This node's pins, and its answers to those of other nodes."""

    def __init__(
        self, peers: Network, owners: Owners, add_refs: ChangeRefs, remove_refs: ChangeRefs
    ) -> None:
        self._peers = peers
        self._owners = owners
        self._add_refs = add_refs
        self._remove_refs = remove_refs
        # By number: the node that was sent these references, until it answers with Unpin.
        self._pins: dict[int, tuple[NodeRef, tuple[ObjectId, ...]]] = {}
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._pins)

    def pin(self, node: NodeRef, refs: tuple[ObjectId, ...]) -> None:
        """Keep references that a node has been sent, until it has borrowed them."""
        if not self._peers.death_of(node):
            self._add_refs(refs)
            number = next(self._numbers)
            self._pins[number] = node, refs
            self._peers.send(node, p.Pinned(number, refs))

    def on_pinned(self, node: NodeRef, pinned: p.Pinned) -> None:
        """Send Unpin once the owners have handled the Borrows that the pinned message caused."""
        # A Borrow for the sender itself is ahead of the Unpin on the same link.
        owner_of = self._owners.owner_of
        others = [ref for ref in pinned.refs if owner_of(ref) not in (node, self._peers.me)]
        unpin = p.Unpin(pinned.number)
        if others and node != self._peers.me:
            self._owners.sync(others, lambda: self._peers.send(node, unpin), lead=node)
        else:
            self._peers.send(node, unpin)

    def unpin(self, number: int) -> None:
        self._remove_refs(self._pins.pop(number)[1])

    def on_death(self, node: NodeRef) -> None:
        for number in [n for n, (receiver, _) in self._pins.items() if receiver == node]:
            self.unpin(number)
