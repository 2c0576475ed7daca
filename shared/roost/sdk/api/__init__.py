"""Ray's Python API. The public modules export these names, and drivers and workers both call them.

- Tasks and actors: `functions`, `actors` and `actor_handles`, with what they share in `calls`.
  `graphs` has the calls that `.bind()` puts off.
- Objects: `objects`, `object_store`, `generators`, `as_completed` and `serializers`.
- Where work runs: `options` checks what the user gives, and `scheduling` turns that into a task
  class, with `placement_groups`, `strategies` and `node_pins`.
- The cluster and this process: `cluster`, `runtime_context` and `ids`.
"""
