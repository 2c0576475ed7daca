"""Internal: what a node runs to get its kit, which is Roost and its dependencies.

A provider starts a node with `script`, which finds a Python and runs `bootstrap` with it. That
fetches the kit from the autoscaler, and unpacks it into one folder:

- `run` starts one of Roost's modules, with `path` on PYTHONPATH and `bin` on PATH.
- `path` has only Roost's own packages.
- `lib` has the dependencies. It is on no search path: `imports` decides who gets what from it.
"""
