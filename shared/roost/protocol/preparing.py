"""Messages that prepare a node, or a new process there, for a runtime environment."""

from roost.protocol.environments import Archive, Packages, SetupHook
from roost.protocol.records import Message, NodeRef

# From a host to a new process, ahead of Welcome. The kind of message decides what it becomes.


class StartWorker(Message):
    """Tells a new process to become a worker, with these folders and packages."""

    cwd: str
    # The environment's own modules, which subprocesses find too.
    folders: tuple[str, ...]
    # The driver's `sys.path` on its own machine. Elsewhere, the folder of its script modules if
    # any.
    driver_path: tuple[str, ...]
    # The virtual environment with its packages, if it has any.
    venv: str
    # These two are as in Environment.
    py_executable: str = ""
    setup_hook: SetupHook | None = None


class Unpack(Message):
    """Tells a new process to unpack an archive into a new folder, and exit."""

    folder: str
    archive: Archive


class Install(Message):
    """Tells a new process to make a virtual environment in a new folder, and exit."""

    folder: str
    packages: Packages
    # Where relative paths start.
    cwd: str
    # Whether Roost stands in for Ray, which then counts as installed.
    as_ray: bool


# From a host on another machine, through a job's home, to its driver; and back.


class RequestScriptModules(Message):
    """Asks a job's driver for the modules beside its script, which `host` lacks."""

    job_id: str
    host: NodeRef


class ScriptModules(Message):
    """Answers RequestScriptModules. The driver keeps the archive for as long as it lives."""

    job_id: str
    host: NodeRef
    archive: Archive | None
