"""Internal: run a whole cluster in one process, with virtual raylets, provider and clock.

`cluster` passes reports, calls and notices between the core and the models in `raylet`,
`autoscaler` and `provider`. Nothing here decides where work goes or what is launched. The tests add
faults to these same models.

`timed_cluster` moves the clock, within the limits of `pacing`, and `timed_work` runs a workload on
it for `roost simulate`. `replay` reads such a workload from a real log. Both give an `outcome`.
"""
