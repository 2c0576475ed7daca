"""A whole cluster in one process: the production core, with virtual raylets, provider and clock.

`cluster` passes reports, calls and notices between the core and the models in `raylet`,
`autoscaler` and `provider`. Nothing here decides where work goes or what is launched. The tests add
faults to these same models.
"""
