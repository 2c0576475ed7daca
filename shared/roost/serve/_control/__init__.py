"""The controller: the one actor that starts, updates and stops the replicas of all applications.

`controller` runs the loop. `actor_wrappers` write what they observe into `state`, `decide` turns
that into actions (with `autoscaling` and `stopping`), and `views` and `routes` turn it into what
`long_poll` publishes. Only `controller`, `actor_wrappers` and `long_poll` do I/O.
"""
