"""Works out who holds what on one Ray node, device by device.

Ray's GCS gives only sums. A raylet adds its workers' devices, which also show those of the bundles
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

# Objects use this resource, and no lease does.
OBJECT_STORE = "object_store_memory"


class WorkerUse(NamedTuple):
    """What one worker holds. `worker` is None for the part of the sums that none accounts for."""

    worker: ray.Worker | None
    bundle: BundleKey | None
    allocation: Allocation


class _Inconsistent(Exception):
    """The replies were not given at one moment, and do not add up."""


class Occupancy:
    """One node's used resources, divided among its bundles and workers."""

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
        free = FreeResources.of(total[None], {})
        used = {key: _used(total[key], available.get(key, {})) for key in (None, *bundles)}
        for shape in bundles.values():
            used[None].subtract(dict(shape.amounts))
        held = [_use_of(worker) for worker in workers if worker.holds]
        outside = [use for use in held if use.bundle is None]
        if only_workers_hold:
            used[None] &= sum(
                (Counter(dict(u.allocation.amounts)) for u in outside), Counter[str]()
            )
        self._take_known(free, used[None], outside)
        self._reserve(free, bundles, held)
        self._take_rest(free, used[None], None)
        for key, allocation in self.bundles.items():
            inside = FreeResources.within(allocation, {})
            self._take_known(inside, used[key], [use for use in held if use.bundle == key])
            self._take_rest(inside, used[key], key)

    def _take_known(
        self, free: FreeResources, used: Counter[str], uses: Sequence[WorkerUse]
    ) -> None:
        """Take what these workers hold from `free`, and subtract it from `used`.

        The sums are the authority, since a worker that is blocked in `get` has lent out its CPU.
        """
        for use in uses:
            amounts = {name: min(units, used[name]) for name, units in use.allocation.amounts}
            whole = {name for name, units in use.allocation.amounts if amounts[name] == units}
            shares = use.allocation.shares
            if all(share.resource in whole and _is_free(free, share) for share in shares):
                taken = Allocation(tuple((n, u) for n, u in amounts.items() if u > 0), shares)
                self._take(free, use._replace(allocation=taken))
                used.subtract(dict(taken.amounts))

    def _take_rest(self, free: FreeResources, used: Counter[str], bundle: BundleKey | None) -> None:
        """Take what is left of `used` as one unnamed holder, from the fullest devices first."""
        amounts, shares = {n: min(u, free.amounts[n]) for n, u in (+used).items()}, []
        for name in amounts.keys() & free.devices.keys():
            left = amounts[name]
            row = sorted((units, device) for device, units in free.devices[name].items() if units)
            if len(row) > 1 and left < free.amounts[name]:
                self.guessed.add(bundle)
            for units, device in row:
                if taken := min(units, left):
                    shares.append(Share(name, device, taken))
                    left -= taken
        self._take(free, WorkerUse(None, bundle, Allocation(tuple(amounts.items()), tuple(shares))))

    def _take(self, free: FreeResources, use: WorkerUse) -> None:
        if use.allocation.amounts:
            free.take(use.allocation)
            self.uses.append(use)

    def _reserve(
        self, free: FreeResources, bundles: Mapping[BundleKey, Shape], held: list[WorkerUse]
    ) -> None:
        """Take the bundles from `free`, on the devices that their workers show or else on any."""
        shares: dict[BundleKey, list[Share]] = {key: [] for key in bundles}
        unseen: list[tuple[BundleKey, Shape]] = []
        scratch = free.copy()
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
                free.take(self.bundles[key])
            except InvariantError:
                raise _Inconsistent from None

    def _place_unseen(
        self, free: FreeResources, pieces: list[tuple[BundleKey, Shape]]
    ) -> list[tuple[BundleKey, Allocation]]:
        """Choose devices for the pieces that bundles reserve and that no worker is using."""
        if not pieces:
            return []
        pieces = sorted(pieces, key=lambda pair: pair[1], reverse=True)
        found = search([shape for _, shape in pieces], Strategy.STRICT_PACK, [Candidate(free)])
        if not isinstance(found, Placed):
            raise _Inconsistent
        for (_, shape), location in zip(pieces, found.locations, strict=True):
            if len(list(choices(free, shape))) > 1:
                self.guessed.add(None)
            free.take(location.allocation)
        return [
            (key, location.allocation)
            for (key, _), location in zip(pieces, found.locations, strict=True)
        ]


def occupancy(
    node: ray.Node,
    bundles: Mapping[BundleKey, Shape],
    workers: Sequence[ray.Worker] | None,
    only_workers_hold: bool,
) -> Occupancy:
    """Return the occupancy of the node, by its sums alone if its workers do not add up.

    With `only_workers_hold`, what no worker or bundle accounts for is taken as free.
    """
    for known in (workers, None):
        try:
            return Occupancy(node, bundles, known or (), only_workers_hold and known is not None)
        except _Inconsistent:
            continue
    raise ClusterError(f"Ray's bundles on node {node.id.hex()} do not add up; ask again")


def _used(total: Amounts, available: Amounts) -> Counter[str]:
    return Counter(
        {n: units - available.get(n, 0) for n, units in total.items() if n != OBJECT_STORE}
    )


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


def _is_free(free: FreeResources, share: Share) -> bool:
    return free.devices.get(share.resource, {}).get(share.device, 0) >= share.units
