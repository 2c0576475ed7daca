"""Finds and packs the files that a launcher file copies to a cloud's machines.

`roost check` only lists them. `up`, `apply` and `gcs` pack them into one archive in the state
directory, from where the autoscaler serves it. Its digest is in each node type, so new files
replace the nodes. `mount_contents` is imported late, as most cluster files have no mounts.
"""

import hashlib
import os
from typing import NamedTuple

from roost.config.launcher.setup import PackedFiles, with_files
from roost.core.model.providers import PROVIDERS
from roost.core.model.spec import ClusterSpec
from roost.state_dir.folder import FILES_FOLDER, StateDir
from roost.system.errors import ClusterError
from roost_cli.inputs.cluster_file import FileFinding, LoadedFile, check_findings

# A machine that was launched before an `apply` may have yet to fetch its archive.
_ARCHIVES_KEPT = 3


class MountArchive(NamedTuple):
    """A spec that names its files, and the archive of those. With no files, that is empty."""

    spec: ClusterSpec
    content: bytes = b""

    def store(self, state_dir: StateDir) -> None:
        if self.content:
            folder = StateDir(state_dir.path / FILES_FOLDER)
            try:
                folder.write(hashlib.sha256(self.content).hexdigest(), self.content)
            except OSError as error:
                problem = f"cannot store file_mounts in {folder.path}: {error.strerror}"
                raise ClusterError(problem) from None


def findings_of(loaded: LoadedFile) -> list[FileFinding]:
    """Return what is wrong with the files that a cluster file names on this machine."""
    if not (with_mounts := [c.file_mounts for c in loaded.clusters if c.file_mounts.mounts]):
        return []
    from roost_cli.inputs.mount_contents import list_contents

    listings = map(list_contents, with_mounts)
    return [FileFinding(loaded.file, found) for each in listings for found in each.findings]


def pack(loaded: LoadedFile, spec: ClusterSpec) -> MountArchive:
    """Pack the files that the spec's machines get. This reports findings, and raises for errors."""
    file_mounts = loaded.cluster().file_mounts
    if not (file_mounts.mounts and PROVIDERS[spec.provider].sets_up_machines):
        return MountArchive(spec)
    from roost_cli.inputs.mount_contents import archive_of, list_contents

    targets, members, findings = list_contents(file_mounts)
    check_findings(loaded.file, [FileFinding(loaded.file, found) for found in findings])
    content = archive_of(members)
    files = PackedFiles(hashlib.sha256(content).hexdigest(), tuple(targets))
    return MountArchive(with_files(spec, files), content)


def remove_old_archives(state_dir: StateDir) -> None:
    """Remove all but the latest few archives. The cluster must be using the last one stored."""
    archives = sorted((state_dir.path / FILES_FOLDER).glob("*"), key=os.path.getmtime)
    for archive in archives[:-_ARCHIVES_KEPT]:
        archive.unlink(missing_ok=True)
