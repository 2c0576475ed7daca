"""The cluster's state: the records that the fold keeps, and plain lookups on them.

`cluster` has `State`, whose records are in `demands`, `nodes` and `verdicts`, and whose indexes are
in `node_index` and `holder_counts`. `leader_local` has what is never logged. `order` says who goes
first. The other modules answer questions that both the scheduler and the planner ask, such as what
is earmarked, held, awaited or left under a job's cap.
"""
