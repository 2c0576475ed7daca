"""Works out why each demand waits, as data: a code, an outlook, a count and evidence.

Scheduling policy and the autoscaler act on this data, and `explain` puts it into words. Nothing
here makes words or emits events, and the only part of the state that it changes is a cache.

Start at `reasons`, which asks the others in turn: `impossible` for what can never run (with
`empty_cluster` and `spec_search`), `forecast_reader` and `held` for what the planner foresees,
and `deadlocks`, `call_cycles` and `blockers` for work that waits for other work. `preemption`
adds what preemption has to say. `evidence` has the types.
`task_waits` picks the reason of a single task, and `waits` counts the logged reasons.
"""
