"""Who holds what on one Ray node, device by device.

The GCS gives only sums. A raylet adds its workers' devices, which also show those of the bundles
that they are in. Whatever is left is packed as tightly as its sum allows, and marked as a guess.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from roost.core.fit.group_search import Candidate, Placed, search
from roost.core.fit.resources import Allocation, FreeResources, Share, choices
from roost.core.model.errors import InvariantError
from roost.core.model.quantities import DEVICE_RESOURCES, ONE
from roost.core.model.shapes import Shape, Strategy
from roost.core.state.demands import BundleKey
from roost.internal.ray import wire_pb2 as ray
from roost.ray_cluster.requests import Amounts, by_bundle, of_one_lease, plain_name
from roost.system.errors import ClusterError

# Objects use it, and no lease does.
_STORE = "object_store_memory"


class WorkerUse(NamedTuple):
    """`worker` is None for the part of the sums that no worker accounts for."""

    worker: ray.Worker | None
    bundle: BundleKey | None
    allocation: Allocation


class _Inconsistent(Exception):
    """The replies were not given at one moment, and do not add up."""


class Occupancy:
    def __init__(
        self,
        node: ray.Node,
        bundles: Mapping[BundleKey, Shape],
        workers: Sequence[ray.Worker],
        only_workers_hold: bool = False,
    ) -> None:
        self.bundles: dict[BundleKey, Allocation] = {}
        self.uses: list[WorkerUse] = []
        # Where the devices could as well be shared out another way. None is the node itself.
        self.guessed: set[BundleKey | None] = set()
        total, available = by_bundle(node.total), by_bundle(node.available)
        room = FreeResources.of(total[None], {})
        used = {key: _used(total[key], available.get(key, {})) for key in (None, *bundles)}
        for shape in bundles.values():
            used[None].subtract(dict(shape.amounts))
        held = [_use_of(worker) for worker in workers if worker.holds]
        outside = [use for use in held if use.bundle is None]
        if only_workers_hold:
            used[None] &= sum(
                (Counter(dict(u.allocation.amounts)) for u in outside), Counter[str]()
            )
        self._take_known(room, used[None], outside)
        self._reserve(room, bundles, held)
        self._take_rest(room, used[None], None)
        for key, allocation in self.bundles.items():
            inside = FreeResources.within(allocation, {})
            self._take_known(inside, used[key], [use for use in held if use.bundle == key])
            self._take_rest(inside, used[key], key)

    def _take_known(
        self, room: FreeResources, used: Counter[str], uses: Sequence[WorkerUse]
    ) -> None:
        """The sums are the authority: a worker that is blocked in `get` has lent out its CPU."""
        for use in uses:
            amounts = {name: min(units, used[name]) for name, units in use.allocation.amounts}
            whole = {name for name, units in use.allocation.amounts if amounts[name] == units}
            shares = use.allocation.shares
            if all(share.resource in whole and _is_free(room, share) for share in shares):
                taken = Allocation(tuple((n, u) for n, u in amounts.items() if u > 0), shares)
                self._take(room, use._replace(allocation=taken))
                used.subtract(dict(taken.amounts))

    def _take_rest(self, room: FreeResources, used: Counter[str], bundle: BundleKey | None) -> None:
        amounts, shares = {n: min(u, room.free[n]) for n, u in (+used).items()}, []
        for name in amounts.keys() & room.devices.keys():
            left = amounts[name]
            row = sorted((free, device) for device, free in room.devices[name].items() if free)
            if len(row) > 1 and left < room.free[name]:
                self.guessed.add(bundle)
            for free, device in row:
                if taken := min(free, left):
                    shares.append(Share(name, device, taken))
                    left -= taken
        self._take(room, WorkerUse(None, bundle, Allocation(tuple(amounts.items()), tuple(shares))))

    def _take(self, room: FreeResources, use: WorkerUse) -> None:
        if use.allocation.amounts:
            room.take(use.allocation)
            self.uses.append(use)

    def _reserve(
        self, room: FreeResources, bundles: Mapping[BundleKey, Shape], held: list[WorkerUse]
    ) -> None:
        shares: dict[BundleKey, list[Share]] = {key: [] for key in bundles}
        unseen: list[tuple[BundleKey, Shape]] = []
        scratch = room.copy()
        for key, shape in bundles.items():
            inside = [s for use in held if use.bundle == key for s in use.allocation.shares]
            for name, units in shape.amounts:
                if name not in DEVICE_RESOURCES:
                    continue
                piece, pieces = min(units, ONE), max(units // ONE, 1)
                for device in sorted({s.device for s in inside if s.resource == name})[:pieces]:
                    if _is_free(scratch, share := Share(name, device, piece)):
                        scratch.take(Allocation(((name, piece),), (share,)))
                        shares[key].append(share)
                        pieces -= 1
                unseen += [(key, Shape(((name, piece),)))] * pieces
        for key, allocation in self._place_unseen(scratch, unseen):
            shares[key] += allocation.shares
        for key, shape in bundles.items():
            self.bundles[key] = Allocation(shape.amounts, tuple(shares[key]))
            try:
                room.take(self.bundles[key])
            except InvariantError:
                raise _Inconsistent from None

    def _place_unseen(
        self, room: FreeResources, pieces: list[tuple[BundleKey, Shape]]
    ) -> list[tuple[BundleKey, Allocation]]:
        """The pieces of devices that bundles reserve, and that no worker is using."""
        if not pieces:
            return []
        pieces = sorted(pieces, key=lambda pair: pair[1], reverse=True)
        found = search([shape for _, shape in pieces], Strategy.STRICT_PACK, [Candidate(room)])
        if not isinstance(found, Placed):
            raise _Inconsistent
        for (_, shape), spot in zip(pieces, found.spots, strict=True):
            if len(list(choices(room, shape))) > 1:
                self.guessed.add(None)
            room.take(spot.allocation)
        return [(key, spot.allocation) for (key, _), spot in zip(pieces, found.spots, strict=True)]


def occupancy(
    node: ray.Node,
    bundles: Mapping[BundleKey, Shape],
    workers: Sequence[ray.Worker] | None,
    only_workers_hold: bool,
) -> Occupancy:
    """With `only_workers_hold`, what no worker or bundle accounts for is taken as free."""
    for heard in (workers, None):
        try:
            return Occupancy(node, bundles, heard or (), only_workers_hold and heard is not None)
        except _Inconsistent:
            continue
    raise ClusterError(f"Ray's bundles on node {node.id.hex()} do not add up; ask again")


def _used(total: Amounts, available: Amounts) -> Counter[str]:
    return Counter({n: units - available.get(n, 0) for n, units in total.items() if n != _STORE})


def _use_of(worker: ray.Worker) -> WorkerUse:
    sums = {spelt: sum(slot.amount for slot in held.slots) for spelt, held in worker.holds.items()}
    amounts, bundle = of_one_lease(sums)
    shares = {
        Share(name, slot.device, round(slot.amount * ONE))
        for spelt, held in worker.holds.items()
        if (name := plain_name(spelt)[0]) in DEVICE_RESOURCES
        for slot in held.slots
        if slot.amount > 0
    }
    return WorkerUse(worker, bundle, Allocation(tuple(amounts.items()), tuple(sorted(shares))))


def _is_free(room: FreeResources, share: Share) -> bool:
    return room.devices.get(share.resource, {}).get(share.device, 0) >= share.units
