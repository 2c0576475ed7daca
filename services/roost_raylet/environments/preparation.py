"""As host: prepare this node for a runtime environment, from parts that its leases share."""

import asyncio
import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from roost import protocol as p
from roost.core.explain.cause_words import cause_words
from roost.internal.causes_pb2 import Cause
from roost.sdk.runtime_env.requirements import expand
from roost_raylet.clients.client import HomeParts
from roost_raylet.environments import local_packages
from roost_raylet.environments.builds import Build, without_secrets
from roost_raylet.environments.cache import Part, PartCache
from roost_raylet.links.peers import Peers
from roost_raylet.machine.folder import restore
from roost_raylet.machine.limits import environment_cache_bytes
from roost_raylet.processes.forks import Forks

# Holds the place of the working_dir until that is unpacked. No variable can have this character.
_WORKING_DIR = "\0"
_MAX_JOBS_KEPT = 1000
_MAX_FINGERPRINTS_KEPT = 1000
_MAX_NAMES_CHARACTERS = 100
_VARIABLE = re.compile(r"\$(?:(\w+)|\{([^}]*)\})", re.ASCII)
_UNSET_VARIABLE = re.compile(r"\$\{[A-Z0-9_]+\}")

# Takes the step that is under way, with the installer's last line.
OnStep = Callable[[str], None]


class SetupFailed(Exception):
    """A runtime environment could not be built on this node."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause_words(cause))
        self.cause = cause


class Prepared(NamedTuple):
    """Whoever has it must release its parts."""

    launch: p.StartWorker
    parts: list[Part]

    def complete(self, variables: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Variables from `variables_of`, with the folder of the working_dir filled in."""
        return _with_working_dir(variables, self.launch.cwd)


class Environments:
    def __init__(self, home: HomeParts, peers: Peers, forks: Forks) -> None:
        self.home = home
        self.forks = forks
        self._folder = forks.folder / "environments" / p.id_of(home.me)
        self.parts = PartCache(self._folder, environment_cache_bytes(), home.background)
        self._peers = peers
        self._hostname = socket.gethostname()
        # By job: its driver's answer, with the node that was asked.
        self._script_modules: dict[str, tuple[p.NodeRef, asyncio.Future[p.Archive | None]]] = {}
        self._fingerprints: dict[int, asyncio.Future[str]] = {}
        peers.handle(p.ScriptModules, lambda _, found: self._answered(found.job_id, found.archive))
        peers.on_death(self._on_death)

    def at_once(self, job: p.JobInfo, environment: p.Environment | None) -> Prepared | None:
        """For work that needs nothing built."""
        needs_parts = environment and (
            environment.working_dir or environment.py_modules or environment.packages
        )
        if needs_parts or not self.is_drivers_machine(job):
            return None
        return Prepared(p.StartWorker(job.options.cwd, (), job.options.sys_path, ""), [])

    async def prepare(
        self, job: p.JobInfo, environment: p.Environment | None, on_step: OnStep
    ) -> Prepared:
        """Raises SetupFailed. If it is cancelled, any build that only it waited for is stopped."""
        restore(self.forks.folder)
        setup = _Setup(self, job, environment or p.Environment(), on_step)
        timeout_s = setup.environment.setup_timeout_s
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.parts.release, setup.parts)
            try:
                async with asyncio.timeout(None if timeout_s < 0 else timeout_s):
                    launch = await setup.run()
            except TimeoutError:
                raise setup.failed(f"took over {timeout_s} s (setup_timeout_seconds)") from None
            except OSError as error:
                raise setup.failed(f"could not start: {error.strerror}") from None
            on_error.pop_all()
        return Prepared(launch, setup.parts)

    def is_drivers_machine(self, job: p.JobInfo) -> bool:
        """Whether this node has the driver's files. Containers may share a name, but not those."""
        options = job.options
        folder = options.script_folder or options.cwd or "/"
        return options.hostname == self._hostname and os.path.exists(folder)

    async def fingerprint(self, job: p.JobInfo, words: tuple[str, ...], cwd: str) -> str:
        """Taken once for each job, as its own work may write beside a local package."""
        if (key := hash((job.id, words, cwd))) not in self._fingerprints:
            if len(self._fingerprints) >= _MAX_FINGERPRINTS_KEPT:
                del self._fingerprints[next(iter(self._fingerprints))]
            self._fingerprints[key] = asyncio.get_running_loop().run_in_executor(
                None, local_packages.fingerprint, words, cwd, self._folder
            )
        return await asyncio.shield(self._fingerprints[key])

    def script_modules_of(self, job: p.JobInfo) -> asyncio.Future[p.Archive | None]:
        if job.id not in self._script_modules:
            if len(self._script_modules) >= _MAX_JOBS_KEPT:
                self.end_job(next(iter(self._script_modules)))
            self._script_modules[job.id] = job.home, asyncio.get_running_loop().create_future()
            if job.home and not self._peers.death_of(job.home):
                self._peers.send(job.home, p.RequestScriptModules(job.id, self.home.me))
            else:
                self._answered(job.id, None)
        return self._script_modules[job.id][1]

    def end_job(self, job_id: str) -> None:
        self._answered(job_id, None)
        self._script_modules.pop(job_id, None)

    def _answered(self, job_id: str, archive: p.Archive | None) -> None:
        if (asked := self._script_modules.get(job_id)) and not asked[1].done():
            asked[1].set_result(archive)

    def _on_death(self, node: p.NodeRef, detail: str) -> None:
        for job_id in [key for key, (asked, _) in self._script_modules.items() if asked == node]:
            self.end_job(job_id)


class _Setup:
    """One lease's way through the parts of its environment."""

    def __init__(
        self, node: Environments, job: p.JobInfo, environment: p.Environment, on_step: OnStep
    ) -> None:
        self.environment = environment
        self.parts: list[Part] = []
        self._node = node
        self._job = job
        self._on_step = on_step
        self._step = ""
        self._build: Build | None = None

    async def run(self) -> p.StartWorker:
        environment, options = self.environment, self._job.options
        local = self._node.is_drivers_machine(self._job)
        cwd, folders, wheels = options.cwd if local else "", [], []
        for archive in environment.py_modules:
            folder = await self._unpack(archive)
            if archive.is_wheel:
                wheels.append(os.path.join(folder, archive.name))
            else:
                folders.append(folder)
        if environment.working_dir:
            folders.append(cwd := await self._unpack(environment.working_dir))
        venv = await self._install(wheels, cwd) if environment.packages or wheels else ""
        driver_path = options.sys_path if local else ()
        if not environment.has_script_modules:
            driver_path = tuple(each for each in driver_path[1:] if each != options.cwd)
        elif not local and (
            script_modules := environment.script_modules or await self._ask_driver()
        ):
            driver_path = (await self._unpack(script_modules),)
        return p.StartWorker(cwd, tuple(folders), driver_path, venv)

    def failed(self, how: str, log: str = "") -> SetupFailed:
        log = log or (self._build.log if self._build else "")
        node_id, text = p.id_of(self._node.home.me), f"{self._step} {how}\n{log}".rstrip()
        return SetupFailed(Cause(code=Cause.ENVIRONMENT_FAILED_ON_NODE, node_id=node_id, text=text))

    async def _ask_driver(self) -> p.Archive | None:
        self._step, self._build = "asking the driver for its script's modules", None
        if not (answer := self._node.script_modules_of(self._job)).done():
            self._show()
        return await asyncio.shield(answer)

    async def _unpack(self, archive: p.Archive) -> str:
        step = f"{'downloading' if archive.url else 'unpacking'} {archive.name}"
        return await self._part(step, archive.digest, lambda to: p.Unpack(to, archive), {})

    async def _install(self, wheels: list[str], cwd: str) -> str:
        given = self.environment.packages or p.Packages()
        words = [*given.requirements, *given.constraints, *given.options]
        packages = replace(given, requirements=(*given.requirements, *wheels))
        variables = _with_working_dir(variables_of(self.environment).items(), cwd)
        if self.environment.working_dir:
            variables[p.WORKING_DIR_VARIABLE] = cwd
        # What else could change the outcome. Environments that differ in the rest share a build.
        relevant = {
            name: text
            for name, text in variables.items()
            if name.startswith(("UV_", "PIP_")) or any(f"${{{name}}}" in word for word in words)
        }
        known = {**os.environ, **variables}
        expanded = tuple(expand(word, known) for word in words)
        self._step, self._build = "looking for local packages", None
        files = await self._node.fingerprint(self._job, expanded, cwd)
        as_ray = self._job.options.as_ray
        key = hashlib.sha256(msgpack.encode((packages, relevant, files, as_ray))).hexdigest()
        names = without_secrets(
            ", ".join([*given.requirements, *map(os.path.basename, wheels)]), variables
        )
        if len(names) > _MAX_NAMES_CHARACTERS:
            names = f"{len(packages.requirements)} requirement(s)"
        step = f"installing {names}"
        return await self._part(
            step, key, lambda to: p.Install(to, packages, cwd or to, as_ray), variables
        )

    async def _part(
        self,
        step: str,
        key: str,
        order_for: Callable[[str], p.Unpack | p.Install],
        variables: dict[str, str],
    ) -> str:
        def start(folder: str, on_line: Callable[[], None]) -> Build:
            node = self._node
            return Build(node.home, node.forks, self._job, order_for(folder), variables, on_line)

        self._step, self._build = step, None
        self.parts.append(part := self._node.parts.use(key, start))
        if part.build:
            self._build = part.build
            self._show()
        part.watchers.add(self._show)
        try:
            log = await asyncio.shield(part.failure)
        finally:
            part.watchers.discard(self._show)
        if log is not None:
            raise self.failed("failed", log)
        return str(part.folder)

    def _show(self) -> None:
        line = self._build.last_line if self._build else ""
        self._on_step(f"{self._step}: {line}" if line else self._step)


def variables_of(environment: p.Environment) -> dict[str, str]:
    """As in Ray, a value may refer to those before it, and to the node's own variables.

    One that names the working_dir is not complete until it has passed `Prepared.complete`.
    """
    variables: dict[str, str] = {}

    def value_of(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        if name == p.WORKING_DIR_VARIABLE and environment.working_dir:
            return variables.get(name, _WORKING_DIR)
        return variables.get(name, os.environ.get(name, found[0]))

    for name, text in environment.env_vars.items():
        variables[name] = _UNSET_VARIABLE.sub("", _VARIABLE.sub(value_of, text))
    return variables


def _with_working_dir(variables: Iterable[tuple[str, str]], folder: str) -> dict[str, str]:
    return {name: text.replace(_WORKING_DIR, folder) for name, text in variables}
