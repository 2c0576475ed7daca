"""A runtime environment as it travels with a task, from the SDK to the host that prepares it.

It never enters the log, as its variables may be secrets. Actor backups store it, so its fields keep
their order.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

DEFAULT_SETUP_TIMEOUT_S = 600
# In `env_vars` and in requirements, it stands for the node's copy of the `working_dir`.
WORKING_DIR_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"


class Archive(Struct, array_like=True, gc=False, frozen=True):
    """A zip file that has been uploaded, or that each node downloads."""

    # The id of the object that contains it, unless it has a URL or a file.
    object_id: str
    digest: str
    # The name of the folder or file that it was made from.
    name: str
    url: str = ""
    # For a submitted job's command: where its node has the zip file. A driver makes it an object.
    file: str = ""

    @property
    def is_wheel(self) -> bool:
        return self.name.endswith(".whl")


class Packages(Struct, array_like=True, gc=False, frozen=True):
    """The packages to install into an environment's virtual environment."""

    # The key that it was given under: `pip` or `uv`.
    tool: str = "pip"
    # Each is a line of a requirements file.
    requirements: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    check: bool = False
    # The lines of the constraints files that a requirements file named.
    constraints: tuple[str, ...] = ()


class SetupHook(Struct, array_like=True, gc=False, frozen=True):
    """The function that each new worker calls before its first task."""

    # As in `package.module.function`. The worker imports that, unless the function is pickled.
    name: str
    pickled: bytes = b""


class Environment(Struct, array_like=True, gc=False, frozen=True):
    """A runtime environment, with what it inherits merged in."""

    env_vars: dict[str, str] = {}
    working_dir: Archive | None = None
    py_modules: tuple[Archive, ...] = ()
    packages: Packages | None = None
    # -1 is unlimited.
    setup_timeout_s: int = DEFAULT_SETUP_TIMEOUT_S
    # A job's working_dir takes the place of the modules beside its script.
    has_script_modules: bool = True
    # The script modules, for a detached actor. Other work gets them from its driver.
    script_modules: Archive | None = None
    # The names in `env_vars` whose values are not expanded, as they came from `roost submit --env`.
    literal_vars: tuple[str, ...] = ()
    # The shell command that starts a worker's interpreter. Empty for the node's own.
    py_executable: str = ""
    setup_hook: SetupHook | None = None

    def archives(self) -> list[Archive]:
        return [each for each in (self.working_dir, *self.py_modules, self.script_modules) if each]

    def refs(self) -> tuple[str, ...]:
        """Return the uploaded archives' objects, which work in this environment must refer to."""
        return tuple([archive.object_id for archive in self.archives() if archive.object_id])

    def with_copies(self, copies: dict[str, str]) -> "Environment":
        """Return this environment with each archive's object replaced as `copies` says."""
        return self.with_archives(
            lambda each: replace(each, object_id=copies.get(each.object_id, each.object_id))
        )

    def with_archives(self, changed: Callable[[Archive], Archive]) -> "Environment":
        return replace(
            self,
            working_dir=self.working_dir and changed(self.working_dir),
            py_modules=tuple(map(changed, self.py_modules)),
            script_modules=self.script_modules and changed(self.script_modules),
        )


class SubmittedEnvironment(Struct, array_like=True, gc=False, frozen=True):
    """What a submitted job's drivers inherit. Its command finds this, as JSON, in a variable."""

    environment: Environment
    # Where the node has unpacked its working_dir, if it has one.
    folder: str
