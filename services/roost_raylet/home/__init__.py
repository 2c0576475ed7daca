"""The tasks, actors and generators that this node's drivers and workers have submitted.

Every module here is a synchronous state machine, which reaches the world only through `ports`.

`tasks` follows each task to its result, through the states in `task_state`. Meanwhile it waits in a
queue: a `backlog` for a function (`backlogs` has them all), or an `actor_route` for a method
(`actor_calls` has them all). `results` gives its objects their values. If one is lost,
`reconstruction` runs the task again, or `not_remade` says why not. `creations` looks after the
actors that this node owns, `generators` after unread items, and `unread_errors` after errors.
`crash_pauses`, `orphans` and `withdrawals` delay or end work that should not go on, and `faults`
fails what a bug would leave waiting.
"""
