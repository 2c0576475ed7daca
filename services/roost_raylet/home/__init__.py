"""The tasks, actors and generators that this node's drivers and workers have submitted.

`tasks` follows each task to its result. Meanwhile it waits in a queue: a `backlog` for a function
(`backlogs` has them all), or a route in `actor_calls` for a method. `creations` and `actor_backups`
look after the actors that this node owns, and `generators` after unread items. `crash_pauses`,
`orphans` and `withdrawals` delay or end work that should not go on.
"""
