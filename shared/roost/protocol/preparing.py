"""Messages that prepare a node, or a new process there, for a runtime environment."""

from roost.protocol.environments import Archive, Packages
from roost.protocol.records import Message, NodeRef

# From a host to a new process, ahead of Welcome. The kind of message decides what it becomes.


class StartWorker(Message):
    """Become a worker."""

    cwd: str
    # The environment's own modules, which subprocesses find too.
    folders: tuple[str, ...]
    # Empty on another machine than the driver's.
    driver_path: tuple[str, ...]
    # The virtual environment with its packages, if it has any.
    venv: str


class Unpack(Message):
    """Unpack an archive into a new folder, and exit."""

    folder: str
    archive: Archive


class Install(Message):
    """Make a virtual environment in a new folder, and exit."""

    folder: str
    packages: Packages
    # Where relative paths start.
    cwd: str
    # Whether Roost stands in for Ray, which then counts as installed.
    as_ray: bool


# From a host on another machine, through a job's home, to its driver; and back.


class RequestScriptModules(Message):
    job_id: str
    host: NodeRef


class ScriptModules(Message):
    """The modules beside the job's script. The driver holds the archive while it lives."""

    job_id: str
    host: NodeRef
    archive: Archive | None
