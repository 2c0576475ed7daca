"""Knows which nodes store each blob that this node owns, and has them drop it when it is freed.

One copy is the *primary*, at first the one on the node that wrote it. If that node dies, the owner
makes the next copy the primary. When the owner changes, each node with a copy reports that to the
new one. This is a state machine, and `blobs` has the files.
"""

from collections.abc import Callable, Sequence

from roost import protocol as p
from roost.protocol import NodeRef, ObjectId, Value
from roost_raylet.objects.owner_search import NO_OWNER
from roost_raylet.objects.owners import Owners
from roost_raylet.ports import Loop, Network


class CopyTracker:
    """The copies of the blobs that this node owns."""

    def __init__(
        self, peers: Network, owners: Owners, loop: Loop, is_stored_here: Callable[[ObjectId], bool]
    ) -> None:
        self._peers = peers
        self._owners = owners
        self._loop = loop
        self.is_stored_here = is_stored_here
        # Called with the blobs that have lost their last copy, and the cause.
        self.on_lost: Callable[[list[ObjectId], str], None] = lambda blobs, cause: None
        # For each blob, the nodes that store it.
        self._copies: dict[ObjectId, list[NodeRef]] = {}
        # For a blob with no copy left: what took the last one.
        self._losses: dict[ObjectId, str] = {}

    def tracks(self, blob: ObjectId) -> bool:
        return blob in self._copies

    def own(self, value: Value) -> None:
        """Start tracking the copies of a blob whose object this node owns."""
        self._copies[value.blob] = [value.node]

    def take_ownership(self, blob: ObjectId, nodes: Sequence[NodeRef]) -> None:
        """Start tracking a blob that has moved here. Other nodes with copies report them later."""
        peers = self._peers
        self._owners.set_owner(blob, peers.me)
        known = [*self._copies.get(blob, ()), *nodes]
        if self.is_stored_here(blob):
            known.append(peers.me)
        self._copies[blob] = list(dict.fromkeys(known))
        for node in nodes:
            if death := peers.death_of(node):
                self._loop.soon(self._forget_copies, node, [blob], death)

    def copies_of(self, blob: ObjectId) -> list[NodeRef]:
        """Return the nodes that store a blob which this node owns."""
        return list(self._copies[blob])

    def let_go(self, blob: ObjectId, receiver: NodeRef) -> list[NodeRef]:
        """Stop tracking a blob that another node has taken over, and return where it is stored."""
        self._losses.pop(blob, None)
        self._owners.remove(blob)
        if self.is_stored_here(blob):
            self._owners.set_owner(blob, receiver)
            self._peers.send(receiver, p.BlobCopied(blob))
        return self._copies.pop(blob, [])

    def free(self, value: Value) -> None:
        """Tell every node that stores a blob to drop it."""
        self._losses.pop(value.blob, None)
        if value.blob in self._copies:
            self._owners.remove(value.blob)
        for node in self._copies.pop(value.blob, [value.node]):
            self._peers.send(node, p.DropCopy(value.blob))

    def find_copies(
        self, question: p.FindCopies, reply: Callable[[p.BlobCopies | p.Refusal], None]
    ) -> None:
        """Answer a reader that did not find a blob where it looked."""
        blob = question.blob
        if blob in self._owners.moved:
            # A node that lost its copy during the move has told only the blob's earlier owner.
            for node in self._copies.get(blob, ()):
                self._peers.send(node, p.CheckCopy(blob))
        if blob not in self._copies and self._owners.has_handed_over:
            reply(p.Refusal("it may have moved"))
        else:
            reply(p.BlobCopies(tuple(self._copies.get(blob, ())), self._losses.get(blob, "")))

    def on_copied(self, node: NodeRef, copied: p.BlobCopied) -> None:
        """Record a new copy, as its owner. A copy of a blob that was freed meanwhile is dropped."""
        if (copies := self._copies.get(copied.blob)) is None:
            if self._owners.has_handed_over:
                self._peers.send(node, p.Moved([copied.blob], NO_OWNER))
            else:
                self._peers.send(node, p.DropCopy(copied.blob))
            return
        if not copies:
            self._peers.send(node, p.MakePrimaryCopy(copied.blob))
        if node not in copies:
            copies.append(node)

    def on_death(self, node: NodeRef, detail: str) -> None:
        self._forget_copies(node, list(self._copies), detail)

    def on_check_copy(self, owner: NodeRef, check: p.CheckCopy) -> None:
        if not self.is_stored_here(check.blob):
            self._peers.send(owner, p.CopyLost(check.blob, was_checked=True))

    def on_copy_lost(self, node: NodeRef, lost: p.CopyLost) -> None:
        cause = f"its file was removed or damaged in the folder of node {p.id_of(node)}"
        if lost.was_checked:
            cause = f"node {p.id_of(node)} lost it while its owner handed it over"
        self._forget_copies(node, [lost.blob], cause)

    def _forget_copies(self, node: NodeRef, blobs: list[ObjectId], cause: str) -> None:
        """Forget one node's copies of blobs that this one owns, and report those with no other."""
        lost = []
        for blob in blobs:
            if node in (copies := self._copies.get(blob, [])):
                copies.remove(node)
                # The owner is not told when a leaving node hands the primary copy on, so that node
                # may have had it.
                if copies:
                    self._peers.send(copies[0], p.MakePrimaryCopy(blob))
                else:
                    self._losses[blob] = cause
                    lost.append(blob)
        if lost:
            self.on_lost(lost, cause)
