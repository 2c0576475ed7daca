"""The step that docker-compose.yml runs before its services.

It does for the shared state directory what `roost up` does for its own, at each
`docker compose up`. The services read its copy of the cluster file, so a bad edit cannot keep one
from restarting. Only this step can read the file's folder, so it also copies that, for a
RayService's code.
"""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

from roost.config.files.cluster import read_content
from roost.core.model.errors import InvalidInput
from roost.core.model.providers import DOCKER_PROVIDER, PROVIDERS
from roost.core.model.spec import ClusterSpec
from roost.local_cluster import certificates, encryption, stored_cluster
from roost.sdk.runtime_env import archives
from roost.state_dir.first_spec import store_first_spec
from roost.state_dir.folder import (
    CLUSTER_ID,
    REDIS_URL,
    STOP_COMMAND,
    TLS_SETTINGS,
    TOKEN,
    StateDir,
)
from roost.state_dir.tls_switch import USE_TLS_VARIABLE, asked_for
from roost.system.errors import ClusterError
from roost.system.ids import new_id
from roost_cli.inputs import cluster_file
from roost_cli.inputs.source import ClusterSource
from roost_cli.local.resume import check_resumes
from roost_cli.output.messages import report_error, warn

_DELETE_COMMAND = "docker compose down --volumes"
# Where the services listen.
_HOST = "0.0.0.0"
_FILE_COPY = "cluster.yaml"
# The folder where `apply` finds the file. If that were the state directory itself, a RayService's
# `working_dir: .` would upload the secrets.
_APPLY_FOLDER = "applied"


def prepare(
    state_dir: StateDir, spec: ClusterSpec, content: bytes, redis_address: str, redis_folder: Path
) -> None:
    """Store the cluster's spec, file and secrets, and write the settings for Redis.

    The secrets are made only once, since the stored log and the running nodes are found only with
    them.
    """
    if state_dir.spec_file.exists():
        check_resumes(state_dir, spec, delete_with=_DELETE_COMMAND)
    _check_provider(spec.provider)
    fresh = {
        TOKEN: os.urandom(24).hex(),
        CLUSTER_ID: new_id(),
        STOP_COMMAND: _DELETE_COMMAND,
    }
    for setting, value in fresh.items():
        if not state_dir.stored(setting):
            state_dir.store(setting, value)
    store_first_spec(state_dir, spec)
    state_dir.write(_FILE_COPY, content)
    _set_up_redis_and_tls(state_dir, redis_address, StateDir(redis_folder))
    stored_cluster.flush(state_dir)


def _set_up_redis_and_tls(state_dir: StateDir, redis_address: str, redis_folder: StateDir) -> None:
    """Store the TLS settings and Redis' URL, and write Redis' own files, in a volume of theirs."""
    asked, earlier_url = asked_for(), state_dir.stored(REDIS_URL)
    chosen = encryption.choose(state_dir, asked, _HOST, resuming=earlier_url is not None)
    password = urlsplit(earlier_url or "").password or os.urandom(24).hex()
    url, settings = f"redis://:{password}@{redis_address}", [f"requirepass {password}"]
    if chosen.services:
        tls = certificates.find_or_generate(state_dir, "dashboard")
        tls.store(state_dir)
        if chosen.redis:
            for name, content in zip(("key.pem", "cert.pem"), tls.key_and_cert(), strict=True):
                redis_folder.write(name, content)
            port = int(redis_address.rpartition(":")[2])
            settings += certificates.redis_settings(port, "cert.pem", "key.pem", None)
            url = certificates.with_tls(url, tls)
    else:
        for setting in TLS_SETTINGS:
            state_dir.forget(setting)
    redis_folder.write("password.conf", "\n".join([*settings, ""]).encode())
    state_dir.store(REDIS_URL, url)
    if asked is None and (exposed := encryption.shortfall(state_dir, _HOST)):
        warn(
            f"the cluster sends {exposed} unencrypted, as it did before. To encrypt it, run "
            f"`docker compose down`, and then `up` with {USE_TLS_VARIABLE}=1"
        )


def copy_for_apply(state_dir: StateDir, content: bytes, beside: memoryview) -> None:
    """Write the file for `roost apply`, with the archive `beside` unpacked around it."""
    folder = state_dir.path / _APPLY_FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    archives.unpack(beside, folder, "the file's folder")
    (folder / _FILE_COPY).write_bytes(content)


def _check_provider(provider: str) -> None:
    if PROVIDERS[provider].remote:
        raise InvalidInput(
            f"nodes on provider {provider} could not reach this stack, which listens only on "
            "loopback: remove `provider` from the file, or start it with `roost up --host`"
        )
    # Only the image of docker-compose.containers.yml has the library.
    if provider == DOCKER_PROVIDER and not importlib.util.find_spec("docker"):
        raise InvalidInput(
            "provider docker needs the engine's socket: remove `provider` from the file, or add "
            "docker-compose.containers.yml as its first lines say"
        )


def _become_owner_of(folder: Path) -> None:
    """Change from root to the folder's owner, so that the services can read what is written."""
    if os.geteuid() == 0:
        owner = folder.stat()
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


def main() -> None:
    """Check the cluster file, and prepare the state directory for compose's services."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--redis-address", required=True)
    parser.add_argument("--redis-folder", required=True, type=Path)
    options = parser.parse_args()
    try:
        loaded = cluster_file.load_to_run(ClusterSource(options.file))
        # A KubeRay manifest has no `provider` to remove, so it runs as under `roost up --local`.
        spec = cluster_file.startable(loaded, local=loaded.cluster().gang is not None)
        content, state_dir = read_content(options.file), StateDir.current()
        code = archives.walk(str(options.file.parent), ()) if loaded.cluster().serve else ()
        beside = archives.pack(archives.within_limits(code, "the RayService's folder"))
        _become_owner_of(state_dir.path)
        prepare(state_dir, spec, content, options.redis_address, options.redis_folder)
        copy_for_apply(state_dir, content, beside)
    except (ClusterError, InvalidInput, OSError, archives.TooLarge) as error:
        report_error(str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
