"""Runs the production core on virtual raylets, provider and clock, under seeded work and faults.

One seed picks the cluster, the work, the faults and their rates, and gives the same log byte for
byte on every run. CONTRIBUTING.md says how to run it.

A run (`run`) has four phases. Users submit work (`workload`) while faults strike the messages, the
GCS, the autoscaler, the nodes, the provider and the cluster file (`cluster`, `faults`). The faults
heal, and the clock skips from timer to timer until nothing more happens. In some seeds all that
runs then ends, so that what waited gets its turn. Last, all work ends and the cluster comes to
rest.

What it checks:

- At every step (`safety`): nothing is allocated twice, in the state or as the raylets see it. No
  launch passes a cap, and the provider runs nothing that the log does not count. Everything has a
  live owner. What was acknowledged exists once, and ends only with a cause. No node in use is ended
  as idle. A job with retries has just that many, and each try ends whole before the next starts.
- At each preemption (`preemption`): the victim is preemptible and has run for long enough, the
  waiter has a right to it, and its queue was above its guarantee. Nothing gives way unwarned.
- At a restart and at the end: the live state equals what the log gives, and what its snapshot
  gives.
- Now and then (`promise`): nothing waits that fits, unless a cap or a hold excuses it. Reasons are
  confirmed by brute force (`capacity`), and are what the log says.
- At rest: nothing is held, coming or waiting on a launch, and no allowed launch would serve what is
  BUSY. No choice of up to three victims would serve a guarantee or a higher priority. The GCS and
  the raylets agree on every lease and backlog.
- Of moves (`consolidation`): they stop nothing unwilling or too young, keep their budget, and
  leave no work waiting for a node that they have closed. The cluster comes to rest,
  and brute force confirms why each node stays. A quarter of the seeds end with half-used nodes.
- At the end: the cluster is at its minimum, and no instance, lease or index entry is left.

Its limits:

- The raylet and the services' loops are models, in `roost.simulation`. Redis, gRPC, elections,
  objects and real processes are left to the integration and chaos tests.
- Clusters have up to three node types and about ten nodes, and groups up to three bundles. No seed
  reaches SEARCH_LIMIT, or runs with autoscaling off. Actors have no names and wait for no inputs.
- Some paths are rare, so transcripts cover them too. Of 10,000 seeds, about 100 confirm a DEADLOCK,
  10 reach RATE_LIMITED, and 5 make a group yield.
- It shows that a reported deadlock is real, and not that every deadlock is reported.
"""
