"""Prepares this node for a runtime environment, before a lease starts a worker in it.

It gets each archive and the packages from the cache, which builds what is missing. Away from the
driver's machine it also asks the driver for its script modules.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

from msgspec import msgpack
from msgspec.structs import replace

from roost import protocol as p
from roost.config.requirements import expand
from roost.core.explain.cause_words import cause_words
from roost.internal.causes_pb2 import Cause
from roost_raylet.clients.client import HomeParts
from roost_raylet.environments import local_packages
from roost_raylet.environments.builds import Build, without_secrets
from roost_raylet.environments.cache import Artifact, ArtifactCache
from roost_raylet.environments.fetches import Fetch
from roost_raylet.environments.variables import expand_variables, with_working_dir
from roost_raylet.links.peers import Peers
from roost_raylet.machine.folder import restore
from roost_raylet.machine.limits import environment_cache_bytes
from roost_raylet.processes.forks import ForkClient

_MAX_JOBS_KEPT = 1000
_MAX_FINGERPRINTS_KEPT = 1000
_MAX_NAMES_CHARACTERS = 100

# Is called with the step that is under way, and the installer's last line.
OnStep = Callable[[str], None]


class SetupFailed(Exception):
    """A runtime environment could not be built on this node."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause_words(cause))
        self.cause = cause


class PreparedEnvironment(NamedTuple):
    """An environment that a worker can start in. Whoever has it must release its artifacts."""

    launch: p.StartWorker
    artifacts: list[Artifact]
    # How long a `py_executable` and a set-up hook may take to start the worker. -1 is unlimited.
    timeout_s: int = -1

    @classmethod
    def of(
        cls,
        launch: p.StartWorker,
        artifacts: list[Artifact],
        job: p.JobInfo,
        environment: p.Environment | None,
    ) -> Self:
        """Return it with those settings of the job and the environment that need no building."""
        launch.folders += job.options.code_search_path
        if environment is None:
            return cls(launch, artifacts)
        launch.py_executable, launch.setup_hook = environment.py_executable, environment.setup_hook
        return cls(launch, artifacts, environment.setup_timeout_s)

    def fill_working_dir(self, variables: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Return variables from `expand_variables`, with the working_dir's folder filled in."""
        return with_working_dir(variables, self.launch.cwd)


class _ScriptModulesRequest(NamedTuple):
    """A request to a driver's home for its script modules. The answer is None if none will come."""

    home: p.NodeRef
    answer: asyncio.Future[p.Archive | None]


class Environments:
    """The runtime environments of this node, and what their preparations share."""

    def __init__(self, home: HomeParts, peers: Peers, forks: ForkClient) -> None:
        self.home = home
        self.forks = forks
        self._folder = forks.folder / "environments" / p.id_of(home.me)
        self.artifacts = ArtifactCache(self._folder, environment_cache_bytes(), home.background)
        self._peers = peers
        self._hostname = socket.gethostname()
        # The request for each job's script modules, by job id.
        self._script_modules: dict[str, _ScriptModulesRequest] = {}
        self._fingerprints: dict[int, asyncio.Future[str]] = {}

    def without_building(
        self, job: p.JobInfo, environment: p.Environment | None
    ) -> PreparedEnvironment | None:
        """Return the prepared environment of work that needs nothing built, and otherwise None."""
        needs_artifacts = environment and (
            environment.working_dir or environment.py_modules or environment.packages
        )
        if needs_artifacts or not self.is_drivers_machine(job):
            return None
        launch = p.StartWorker(job.options.cwd, (), job.options.sys_path, "")
        return PreparedEnvironment.of(launch, [], job, environment)

    async def prepare(
        self, job: p.JobInfo, environment: p.Environment | None, on_step: OnStep
    ) -> PreparedEnvironment:
        """Build or reuse all that an environment needs. Raises SetupFailed.

        If the caller is cancelled, any build that only it waited for is stopped.
        """
        restore(self.forks.folder)
        setup = _Setup(self, job, environment or p.Environment(), on_step)
        timeout_s = setup.environment.setup_timeout_s
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.artifacts.release, setup.artifacts)
            try:
                async with asyncio.timeout(None if timeout_s < 0 else timeout_s):
                    launch = await setup.run()
            except TimeoutError:
                raise setup.failed(f"took over {timeout_s} s (setup_timeout_seconds)") from None
            except OSError as error:
                raise setup.failed(f"could not start: {error.strerror}") from None
            on_error.pop_all()
        return PreparedEnvironment.of(launch, setup.artifacts, job, environment)

    def is_drivers_machine(self, job: p.JobInfo) -> bool:
        """True if this node has the driver's files. Containers may share only a hostname."""
        options = job.options
        folder = options.script_folder or options.cwd or "/"
        return options.hostname == self._hostname and os.path.exists(folder)

    async def fingerprint(self, job: p.JobInfo, words: tuple[str, ...], cwd: str) -> str:
        """Return the fingerprint of the local packages that requirements name.

        It is taken once for each job, as the job's own work may write beside a local package.
        """
        key = hash((job.id, words, cwd))
        if key not in self._fingerprints:
            if len(self._fingerprints) >= _MAX_FINGERPRINTS_KEPT:
                del self._fingerprints[next(iter(self._fingerprints))]
            self._fingerprints[key] = asyncio.get_running_loop().run_in_executor(
                None, local_packages.fingerprint, words, cwd, self._folder
            )
        return await asyncio.shield(self._fingerprints[key])

    def script_modules_of(self, job: p.JobInfo) -> asyncio.Future[p.Archive | None]:
        """Return a future for a job's script modules. The driver is asked only once."""
        if job.id not in self._script_modules:
            if len(self._script_modules) >= _MAX_JOBS_KEPT:
                self.end_job(next(iter(self._script_modules)))
            answer = asyncio.get_running_loop().create_future()
            self._script_modules[job.id] = _ScriptModulesRequest(job.home, answer)
            if job.home and not self._peers.death_of(job.home):
                self._peers.send(job.home, p.RequestScriptModules(job.id, self.home.me))
            else:
                self._settle_script_modules(job.id, None)
        return self._script_modules[job.id].answer

    def end_job(self, job_id: str) -> None:
        """Forget a job's script modules, and wake the leases that still wait for them."""
        self._settle_script_modules(job_id, None)
        self._script_modules.pop(job_id, None)

    def on_script_modules(self, home: p.NodeRef, found: p.ScriptModules) -> None:
        self._settle_script_modules(found.job_id, found.archive)

    def _settle_script_modules(self, job_id: str, archive: p.Archive | None) -> None:
        request = self._script_modules.get(job_id)
        if request and not request.answer.done():
            request.answer.set_result(archive)

    def on_death(self, node: p.NodeRef, detail: str) -> None:
        for job_id, request in list(self._script_modules.items()):
            if request.home == node:
                self.end_job(job_id)


class _Setup:
    """One lease's preparation of its environment, one artifact after another."""

    def __init__(
        self,
        environments: Environments,
        job: p.JobInfo,
        environment: p.Environment,
        on_step: OnStep,
    ) -> None:
        self.environment = environment
        self.artifacts: list[Artifact] = []
        self._environments = environments
        self._job = job
        self._on_step = on_step
        self._step = ""
        self._build: Build | Fetch | None = None

    async def run(self) -> p.StartWorker:
        """Get every artifact, and return the message that starts a worker with them."""
        environment, options = self.environment, self._job.options
        on_drivers_machine = self._environments.is_drivers_machine(self._job)
        cwd = options.cwd if on_drivers_machine else ""
        folders, wheels = [], []
        for archive in environment.py_modules:
            folder = await self._unpack(archive)
            if archive.is_wheel:
                wheels.append(os.path.join(folder, archive.name))
            else:
                folders.append(folder)
        if environment.working_dir:
            cwd = await self._unpack(environment.working_dir)
            folders.append(cwd)
        venv = await self._install(wheels, cwd) if environment.packages or wheels else ""
        driver_path = options.sys_path if on_drivers_machine else ()
        if not environment.has_script_modules:
            # Leave out the script's folder, which comes first, and the driver's own folder.
            driver_path = tuple(each for each in driver_path[1:] if each != options.cwd)
        elif not on_drivers_machine:
            script_modules = environment.script_modules or await self._ask_driver()
            if script_modules:
                driver_path = (await self._unpack(script_modules),)
        return p.StartWorker(cwd, tuple(folders), driver_path, venv)

    def failed(self, how: str, log: str = "") -> SetupFailed:
        """Return the error for the current step, with the installer's log."""
        log = log or (self._build.log if self._build else "")
        node_id, text = p.id_of(self._environments.home.me), f"{self._step} {how}\n{log}".rstrip()
        return SetupFailed(Cause(code=Cause.ENVIRONMENT_FAILED_ON_NODE, node_id=node_id, text=text))

    async def _ask_driver(self) -> p.Archive | None:
        self._step, self._build = "asking the driver for its script's modules", None
        answer = self._environments.script_modules_of(self._job)
        if not answer.done():
            self._report_step()
        return await asyncio.shield(answer)

    async def _unpack(self, archive: p.Archive) -> str:
        """Return the folder that an archive is unpacked in."""
        step = f"{'downloading' if archive.url else 'unpacking'} {archive.name}"
        return await self._get_artifact(
            step, archive.digest, lambda folder: p.Unpack(folder, archive), {}
        )

    async def _install(self, wheels: list[str], cwd: str) -> str:
        """Return the folder of a virtual environment that has the packages and these wheels."""
        given = self.environment.packages or p.Packages()
        words = [*given.requirements, *given.constraints, *given.options]
        packages = replace(given, requirements=(*given.requirements, *wheels))
        variables = with_working_dir(expand_variables(self.environment).items(), cwd)
        if self.environment.working_dir:
            variables[p.WORKING_DIR_VARIABLE] = cwd
        # Only these variables can change what is installed. Environments that differ in the others
        # share a build.
        relevant = {
            name: text
            for name, text in variables.items()
            if name.startswith(("UV_", "PIP_")) or any(f"${{{name}}}" in word for word in words)
        }
        known = {**os.environ, **variables}
        expanded = tuple(expand(word, known) for word in words)
        self._step, self._build = "looking for local packages", None
        files = await self._environments.fingerprint(self._job, expanded, cwd)
        as_ray = self._job.options.as_ray
        key = hashlib.sha256(msgpack.encode((packages, relevant, files, as_ray))).hexdigest()
        names = without_secrets(
            ", ".join([*given.requirements, *map(os.path.basename, wheels)]), variables
        )
        if len(names) > _MAX_NAMES_CHARACTERS:
            names = f"{len(packages.requirements)} requirement(s)"
        step = f"installing {names}"
        return await self._get_artifact(
            step, key, lambda folder: p.Install(folder, packages, cwd or folder, as_ray), variables
        )

    async def _get_artifact(
        self,
        step: str,
        key: str,
        request_for: Callable[[str], p.Unpack | p.Install],
        variables: dict[str, str],
    ) -> str:
        """Return the folder of the artifact with this key, once it is built. Raises SetupFailed."""

        def start(folder: str, on_line: Callable[[], None]) -> Build:
            home, forks = self._environments.home, self._environments.forks
            return Build(home, forks, self._job, request_for(folder), variables, on_line)

        self._step, self._build = step, None
        artifact = self._environments.artifacts.use(key, start)
        self.artifacts.append(artifact)
        if artifact.build:
            self._build = artifact.build
            self._report_step()
        artifact.watchers.add(self._report_step)
        try:
            log = await asyncio.shield(artifact.failure)
        finally:
            artifact.watchers.discard(self._report_step)
        if log is not None:
            raise self.failed("failed", log)
        return str(artifact.folder)

    def _report_step(self) -> None:
        line = self._build.last_line if self._build else ""
        self._on_step(f"{self._step}: {line}" if line else self._step)
