"""Internal: the code that runs in drivers and workers, under the public names of `roost`.

Each folder imports only those above it in this list:

- `client`: a process's session with its home raylet, and the values and references in it.
- `runtime_env`: checks runtime environments, and uploads their files.
- `cluster_state`: the key-value store, and what else only Ray's libraries ask of a cluster.
- `api`: Ray's Python API for tasks, actors, objects and placement groups.
- `driver` and `worker`: `init` and `shutdown`; and the process that runs tasks or an actor.

One call goes the other way: a program that never called `init` connects at its first use of the
API. The hook for that is set here, as Python runs this file before any other in the package,
whichever public name or pickle leads there.
"""

from roost.sdk.client import auto_init


def _connect() -> None:
    # Workers never need the driver's code, so it is imported only when it is used.
    from roost.sdk.driver.lifecycle import init

    init(ignore_reinit_error=True)


auto_init.connect = _connect
