"""Runs whole raylets and the GCS's core in one process, under seeded programs and faults.

One seed picks the machines, the programs, the faults and the delay of every message, and gives the
same run every time. CONTRIBUTING.md says how to run it.

Each `machine` has the product's `RayletNode` and `Servicer`, on an event loop in virtual time
(`world`). Only the edges are models: gRPC (`network`), Redis and the leader's loop (`gcs`), and the
processes (`process`, `worker`, `driver`, `remote_driver`), which send the real messages and take
random steps (`program`). In a `run`, drivers work while `faults` strike the `cluster`, both in the
seed's `style`. The drivers then get all that they still refer to, and either exit or drop it, and
the cluster comes to rest.

What it checks:

- Every wait ends. A value is the right one, and all readers agree on how a call ended (`ledger`).
- Every error is one that a fault explains (`excuses`). So no value is freed while it can be
  reached, and a lost result that may be made again is. No node or job ends without a cause.
- What a driver referred to when its owner left survives any later crash of another node.
- No call runs more often than its retries allow, and a call that nobody waits for runs too. Work
  that gives way to a warning uses no retry or restart.
- An actor runs one caller's calls in their order. A stream's items come once and in order.
- Calls about groups that were sent ahead take effect in order, and before the tasks behind them.
- A call that has not reached a worker, and a lost result, has a reason. Work is called stuck only
  if its actor did crash that often in a row, or the node that it waits for is cut off or gone.
- At rest, no raylet has the id of any object, task or actor, or any blob or counted byte. The GCS
  has no lease, backlog, actor, group or backup, and no job without a driver (`leftovers`).
- No raylet logs an error, as it does when a handler raises.

Its limits:

- The SDK is a model, but for `LinkState` and `GroupOrder`, and nothing is pickled. Actors are
  neither threaded nor async.
- Runs are small: up to four nodes at first, two drivers and some dozen calls. No limit on size or
  memory is reached, and no work is done in slices.
- There are no runtime environments, submitted jobs or autoscaler, and Redis loses nothing.
"""
