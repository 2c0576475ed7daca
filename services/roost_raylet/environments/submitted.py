"""Makes the `Environment` of a submitted job from its spec, for the lease that runs its command."""

import asyncio
import json
from pathlib import PurePosixPath

from msgspec.structs import replace

from roost import protocol as p
from roost.config.job_environment import UPLOAD_SCHEME
from roost.internal.causes_pb2 import Cause
from roost.internal.types_pb2 import JobSpec
from roost.sdk.runtime_env.merging import merge
from roost.store.cluster_store import ClusterStore
from roost_raylet.environments.cache import Artifact
from roost_raylet.environments.fetches import ZIP_FILE, Fetch
from roost_raylet.environments.preparation import Environments, SetupFailed
from roost_raylet.machine.folder import restore


async def environment_of(
    spec: JobSpec, environments: Environments, store: ClusterStore, artifacts: list[Artifact]
) -> p.Environment:
    """Return the job's environment, once its uploads are files on this node. Raises SetupFailed.

    Those files are added to `artifacts`, which the caller must release, even after an error.
    """
    fetched: dict[str, p.Archive] = {}
    for uri, upload_id in spec.uploads.items():
        # An upload's content never changes, so its id does for a digest.
        archive = p.Archive("", upload_id, PurePosixPath(uri.removeprefix(UPLOAD_SCHEME)).name)
        fetched[uri] = await _fetch(archive, environments, store, artifacts)

    def archive_of(uri: str, key: str) -> p.Archive:
        if uri in fetched:
            return fetched[uri]
        # This is imported on use, as `urllib` would slow the start of every node.
        from roost.sdk.runtime_env import downloads

        return downloads.archive_at(uri)

    given = merge(p.Environment(), json.loads(spec.runtime_env_json or "{}"), archive_of)
    # The request's own variables come first, so that `env_vars` can refer to them, and they win.
    literal = dict(sorted(spec.env.items()))
    return replace(given, env_vars=literal | given.env_vars | literal, literal_vars=tuple(literal))


async def _fetch(
    archive: p.Archive, environments: Environments, store: ClusterStore, artifacts: list[Artifact]
) -> p.Archive:
    """Return the archive with its file, which is fetched unless the cache has it."""
    home = environments.home
    try:
        restore(environments.forks.folder)
        artifact = environments.artifacts.use(
            f"zip-{archive.digest}",
            lambda folder, on_line: Fetch(store, home.background, archive, folder),
        )
        artifacts.append(artifact)
        problem = await asyncio.shield(artifact.failure)
    except OSError as error:
        problem = error.strerror or ""
    if problem is not None:
        node_id, text = p.id_of(home.me), f"fetching {archive.name} failed\n{problem}"
        raise SetupFailed(Cause(code=Cause.ENVIRONMENT_FAILED_ON_NODE, node_id=node_id, text=text))
    return replace(archive, file=str(artifact.folder / ZIP_FILE))
