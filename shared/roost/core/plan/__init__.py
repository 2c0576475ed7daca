"""The planner: which nodes to launch for the demand that waits, within the cluster's caps.

The autoscaler launches what it plans, and the GCS plans in the same way to tell why work waits.
Nothing here changes the state. The planner works on shapes and counts, so its time does not grow
with the size of a backlog. Its limits count steps and never seconds, so its answers repeat.

The pipeline, in order:

1. `job_caps` and `inputs` turn the state into demand queues and the nodes that run or start, and
   `caps` says what may still be launched. `problem` has the types of the question and its answer.
2. `packing` makes the greedy plan: it fills the nodes that exist (`bins`), and then buys for one
   request at a time (`greedy`). Most callers stop here. `planner` goes on to look for a cheaper
   plan, unless that one is plainly the best.
3. `items` and `sources` restate the rest as a cutting-stock problem. `solver` solves its linear
   relaxation by column generation (`knapsack`, `highs`), which gives node patterns and a lower
   bound on the cost. If rounding does not come within 0.2% of it, an integer program follows.
4. `packing` replays each solution through the fit function, so the solver only ever proposes.
   `device_layouts` searches where shares of several sizes meet on one node.
5. If the caps cannot hold everything, `planner` repeats 3 and 4 to serve the most of the oldest
   work. Where several jobs compete for the cap, `portions` first decides how much each is due.
6. `earmarks` records which demand each node is launched for. The next round starts from that.

`forecast` runs this for the present, and then again with one obstacle after another removed.
`in_isolation` plans each request as if nothing else waited. `device_nodes` has the rule that keeps
work without GPUs from buying GPU nodes.
"""
