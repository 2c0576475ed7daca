"""Finds the waiting demand that goes next, in the order that `order` states.

That order changes with each grant, so no list can be kept sorted by it. `WaitingIndex` keeps the
jobs that wait for each ask sorted by their shares, and `ServiceOrder` merges those lists. It reads
one job more than it serves, so thousands of waiting jobs cost a turn nothing.
"""

import heapq
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from roost.core.model.errors import InvariantError
from roost.core.state.demands import Ask, Demand, GroupAsk, ShareKey
from roost.core.state.order import Shares
from roost.core.state.usage import ResourceUsage, counted_cost

_AnyAsk = Ask | GroupAsk
# A job's position in its queue: the last three parts of a `ServicePosition`, and then its key.
_Entry = tuple[int, int, tuple[int, ...], ShareKey]


def queued_rank(demand: Demand) -> tuple[int, ...]:
    if demand.queued is None:
        raise InvariantError(f"{demand.title} is in a queue and does not know it")
    return demand.queued.rank


def insert_by_rank(demands: list[Demand], demand: Demand) -> None:
    if demands and queued_rank(demand) < queued_rank(demands[-1]):
        insort(demands, demand, key=queued_rank)
    else:
        demands.append(demand)


def remove_by_rank(demands: list[Demand], demand: Demand) -> None:
    at = 0 if demands[0] is demand else bisect_left(demands, queued_rank(demand), key=queued_rank)
    del demands[at]


def _entry(demand: Demand, job_share: int) -> _Entry:
    rank = queued_rank(demand)
    return rank[0], job_share, rank, demand.share_key


class WaitingIndex:
    """The waiting demand by job and by ask. `State.requeue` keeps it."""

    def __init__(self) -> None:
        # Each job's demands with one ask, best rank first.
        self.by_job: dict[ShareKey, dict[_AnyAsk, list[Demand]]] = {}
        # By ask and queue: a sorted entry for the first demand of each job.
        self.by_ask: dict[_AnyAsk, dict[str, list[_Entry]]] = {}
        # The shares that the entries have, and the jobs whose share may have changed since.
        self._shares: dict[ShareKey, int] = {}
        self._stale: set[ShareKey] = set()
        self._capacity: dict[str, int] = {}

    def add(self, demand: Demand, ask: _AnyAsk) -> bool:
        """Enter a demand whose `queued` is set. True if it is its job's first with that ask."""
        key = demand.share_key
        if key not in self.by_job:
            self.by_job[key], self._shares[key] = {}, 0
            self._stale.add(key)
        demands = self.by_job[key].setdefault(ask, [])
        insert_by_rank(demands, demand)
        if demands[0] is not demand:
            return False
        self._replace(ask, key, demands[1] if len(demands) > 1 else None, demand)
        return True

    def remove(self, demand: Demand, ask: _AnyAsk) -> None:
        """Take out a demand, before its `queued` changes."""
        key = demand.share_key
        demands = self.by_job[key][ask]
        was_first = demands[0] is demand
        remove_by_rank(demands, demand)
        if was_first:
            self._replace(ask, key, demand, demands[0] if demands else None)
        if not demands:
            del self.by_job[key][ask]
            if not self.by_job[key]:
                del self.by_job[key], self._shares[key]
                self._stale.discard(key)

    def note_use(self, key: ShareKey) -> None:
        """Note that what a job holds has changed."""
        if key in self.by_job:
            self._stale.add(key)

    def refresh(self, usage: ResourceUsage) -> None:
        """Move the entries of the jobs whose shares have changed. One job alone needs no order."""
        if len(self.by_job) < 2:
            return
        if self._capacity != usage.capacity:
            self._capacity = dict(usage.capacity)
            self._stale |= self.by_job.keys() & usage.by_job.keys()
        while self._stale:
            key = self._stale.pop()
            old, new = self._shares[key], usage.job_share(key)
            self._shares[key] = new
            for ask, demands in self.by_job[key].items() if new != old else ():
                entries = self.by_ask[ask][key.queue]
                del entries[bisect_left(entries, _entry(demands[0], old))]
                insort(entries, _entry(demands[0], new))

    def firsts(self, usage: ResourceUsage) -> Iterator[tuple[_AnyAsk, Demand]]:
        """Yield, for each ask, the demand that goes first in each queue."""
        self.refresh(usage)
        for ask, by_queue in self.by_ask.items():
            for entries in by_queue.values():
                yield ask, self.by_job[entries[0][-1]][ask][0]

    def _replace(self, ask: _AnyAsk, key: ShareKey, old: Demand | None, new: Demand | None) -> None:
        """Replace the entry of a job whose first demand with this ask has changed."""
        by_queue, share = self.by_ask.setdefault(ask, {}), self._shares[key]
        entries = by_queue.setdefault(key.queue, [])
        if old:
            del entries[bisect_left(entries, _entry(old, share))]
        if new:
            insort(entries, _entry(new, share))
        elif not entries:
            del by_queue[key.queue]
            if not by_queue:
                del self.by_ask[ask]


class _Contenders:
    """The demands of one queue that use the same guaranteed resources, and so have one standing.

    While it is in use, the jobs' shares may only grow.
    """

    def __init__(self, usage: ResourceUsage) -> None:
        self._usage = usage
        # A heap of each job's demands, and a heap of the jobs. No two ranks are equal.
        self._demands: dict[ShareKey, list[tuple[tuple[int, ...], _AnyAsk, Demand]]] = {}
        self._jobs: list[_Entry] = []
        # Each job's entry in that heap. Any other that it has there is left over.
        self._current: dict[ShareKey, _Entry] = {}
        # A heap of the next job with each ask that has yet to be read from the index.
        self.unread: list[tuple[_Entry, _AnyAsk]] = []

    def push(self, ask: _AnyAsk, demand: Demand) -> None:
        demands = self._demands.setdefault(key := demand.share_key, [])
        heapq.heappush(demands, (queued_rank(demand), ask, demand))
        if demands[0][2] is demand:
            entry = _entry(demand, self._usage.job_share(key))
            if key not in self._current or entry < self._current[key]:
                self._current[key] = entry
                heapq.heappush(self._jobs, entry)

    def first(self) -> _Entry | None:
        """Return the entry of the job that goes next, having moved those that were served."""
        while self._jobs:
            key = (entry := self._jobs[0])[-1]
            if self._current.get(key) is not entry:
                heapq.heappop(self._jobs)
            elif not self._demands[key]:
                del self._current[key]
            elif (now := _entry(self._demands[key][0][2], self._usage.job_share(key))) != entry:
                self._current[key] = now
                heapq.heapreplace(self._jobs, now)
            else:
                return entry
        return None

    def pop(self, key: ShareKey) -> tuple[_AnyAsk, Demand]:
        return heapq.heappop(self._demands[key])[1:]


class ServiceOrder:
    """Hands out the demands with some asks in the order of service, as the shares grow.

    The caller must call `served` for each demand that it serves. If it does not, no more demands
    with that ask come from that queue, as they could not be served either.
    """

    def __init__(self, index: WaitingIndex, shares: Shares, asks: Iterable[_AnyAsk]) -> None:
        self._index, self._shares = index, shares
        self._contenders: dict[tuple[str, tuple[str, ...]], _Contenders] = {}
        # By ask and queue, unless it was given up: the jobs that have been read from the index.
        self._read: dict[tuple[_AnyAsk, str], set[ShareKey]] = {}
        # Those of the last demand that was handed out, which come back if it is served.
        self._last_read: set[ShareKey] = set()
        index.refresh(shares.usage)
        for ask in asks:
            for queue, entries in index.by_ask[ask].items():
                self._read[ask, queue] = set()
                self._read_job(self._contenders_for(ask, queue), entries[0], ask)

    def pop(self) -> tuple[_AnyAsk, Demand] | None:
        """Return the demand that goes next, with its ask."""
        while firsts := [
            (e, k) for k, each in self._contenders.items() if (e := self._first(each))
        ]:
            entry, which = firsts[0]
            if len(firsts) > 1:
                entry, which = min(firsts, key=lambda x: (self._shares.standing(*x[1]), x[0]))
            ask, demand = self._contenders[which].pop(entry[-1])
            if read := self._read.pop((ask, demand.queue), None):
                self._last_read = read
                return ask, demand
        return None

    def served(self, ask: _AnyAsk, key: ShareKey, done: int = 0) -> None:
        """Let a job go on with an ask, after the first `done` of its demands that still wait."""
        self._read[ask, key.queue] = self._last_read
        demands = self._index.by_job.get(key, {}).get(ask, ())
        if done < len(demands):
            self._contenders_for(ask, key.queue).push(ask, demands[done])

    def _first(self, contenders: _Contenders) -> _Entry | None:
        """Return the entry of the job that goes next, having read any that could go before it."""
        first, unread = contenders.first(), contenders.unread
        while unread and (first is None or unread[0][0] < first):
            self._read_job(contenders, *heapq.heappop(unread))
            first = contenders.first()
        return first

    def _read_job(self, contenders: _Contenders, entry: _Entry, ask: _AnyAsk) -> None:
        """Let a job contend with an ask, and note the job behind it."""
        key = entry[-1]
        if (read := self._read.get((ask, key.queue))) is None:
            return
        read.add(key)
        contenders.push(ask, self._index.by_job[key][ask][0])
        entries = self._index.by_ask[ask][key.queue]
        for at in range(bisect_right(entries, entry), len(entries)):
            # A job that was served may have come back further on, with its next demand.
            if entries[at][-1] not in read:
                heapq.heappush(contenders.unread, (entries[at], ask))
                return

    def _contenders_for(self, ask: _AnyAsk, queue: str) -> _Contenders:
        which = queue, self._shares.guaranteed_for(queue, ask)
        if which not in self._contenders:
            self._contenders[which] = _Contenders(self._shares.usage)
        return self._contenders[which]


def in_order(
    index: WaitingIndex, shares: Shares, asks: Iterable[_AnyAsk]
) -> list[tuple[_AnyAsk, Demand]]:
    """Return the demands with these asks in the order of service, if each got all that it wants."""
    if len(index.by_job) == 1:
        ((key, by_ask),) = index.by_job.items()
        if not shares.spec.queue(key.queue).guaranteed:
            waiting = [(ask, demand) for ask in asks for demand in by_ask[ask]]
            return sorted(waiting, key=lambda pair: queued_rank(pair[1]))
    return [(ask, demand) for ask, demand, _ in rehearse(index, shares, asks, _all_at_once)]


def rehearse(
    index: WaitingIndex,
    shares: Shares,
    asks: Iterable[_AnyAsk],
    portion: Callable[[Demand, Shares], int] = lambda *_: 1,
) -> Iterator[tuple[_AnyAsk, Demand, int]]:
    """Yield who would be served next with these asks, and with how many leases, if all fitted.

    `portion` gives the most leases that a demand gets before the order is looked at again. It is
    told the shares as they would be by then.
    """
    shares = Shares(shares.spec, shares.usage.copy())
    order = ServiceOrder(index, shares, asks)
    done, leases = Counter[tuple[_AnyAsk, ShareKey]](), Counter[str]()
    while pair := order.pop():
        ask, demand = pair
        key, times = demand.share_key, demand.unmet - leases[demand.id]
        if times > 1:
            times = min(times, portion(demand, shares))
        yield ask, demand, times
        shares.usage.add(key, counted_cost(ask), times)
        leases[demand.id] += times
        done[ask, key] += leases[demand.id] == demand.unmet
        order.served(ask, key, done[ask, key])


def _all_at_once(demand: Demand, _: Shares) -> int:
    return demand.unmet
