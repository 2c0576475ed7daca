"""Runs whole raylets and the GCS's core in one process, under seeded programs and faults.

One seed picks the machines, the programs, the faults and the delay of every message, and gives the
same run every time. CONTRIBUTING.md says how to run it.

Each `machine` has the product's `RayletNode` and `Servicer`, on an event loop in virtual time
(`world`). Only the edges are models: gRPC (`network`), Redis and the leader's loop (`gcs`), and the
processes (`process`, `worker`, `driver`), which send the real messages and run random steps
(`program`). In a `run`, drivers work while faults strike the `cluster`. They then get all that they
still refer to, and either exit or drop it, and the cluster comes to rest.

What it checks:

- Every wait ends. A value is the right one, and all readers agree on how a call ended (`ledger`).
- Every error is one that a fault explains (`excuses`). So no value is freed while it can be
  reached.
- No call runs more often than its retries allow, and a call that nobody waits for runs too.
- An actor runs one caller's calls in their order. A stream's items come once and in order.
- A call that has not reached a worker has a reason, and none is called stuck.
- At rest, no raylet has the id of any object, task or actor, or any blob or counted byte. The GCS
  has no lease, backlog, actor, group or backup (`leftovers`).
- No raylet logs an error, as it does when a handler raises.

Its limits:

- The SDK is a model, and nothing is pickled. Actors are neither threaded nor async.
- Runs are small: up to three nodes at first, two drivers and some dozen calls. No limit on size or
  memory is reached, and no work is done in slices.
- There are no runtime environments, submitted jobs or autoscaler, and Redis loses nothing.
"""
