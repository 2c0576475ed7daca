"""Scheduling policy: who gets resources, who gives them back, and what ends with its owner.

It runs in the GCS leader, and acts only by emitting events on a `Turn`. It follows the order in
`state.order` and the reason codes of `feasibility`, and cannot import their words.

In each turn, `scheduler` serves waiting demand on its `targets` through `placer`, after `pins` has
dealt with work whose node is gone. In each review, `review` clears a way for what still waits, with
`recalls`, `starvation` (and its `clearing`), `yields` and `guarantee_drains`. `endings` and
`drains` end work and nodes, and `preemptions` stops the work that `reclaims` and its
`victim_search` choose. `what_if` asks the scheduler and the planner about a cluster that differs
from the real one, and `making_room` answers Serve with it.
"""
