"""A process's link to its home raylet, and the objects that the process refers to.

From the bottom up:

- `transport` and `grpc_transport` carry bytes. `link_state` resumes a remote link that drops.
- `session` exchanges messages and counts references, with `waiters`, `group_calls` and
  `group_order`.
- `runtime` has the process's one session, and reaches `init` through `auto_init`.
- `values` pickles and unpickles, with `stored_pickles` for earlier releases' pickles.
- `blocking`, `fetching` and `futures` wait for objects, and `failures` names their errors.
- `refs` has the public `ObjectRef`.

`printing` and `ray_logger` write to the user's terminal.
"""
