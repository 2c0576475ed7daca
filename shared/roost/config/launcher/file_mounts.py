"""Reads which files a launcher file copies to a cloud's machines. The CLI finds and packs them."""

from roost.config.cluster_config import FileMount, FileMounts
from roost.config.value import YamlValue


def file_mounts_of(document: YamlValue) -> FileMounts:
    mounts = [
        FileMount(target, source.text(), source)
        for target, source in document["file_mounts"].entries().items()
    ]
    mounts += (
        FileMount(path.text(), path.text(), path, optional=True)
        for path in document["cluster_synced_files"].items()
    )
    for mount in mounts:
        if not (mount.target and mount.source) or "\0" in mount.target + mount.source:
            raise mount.location.error(f"{mount.location.name} must be a path")
    return FileMounts(
        tuple(mounts),
        tuple(pattern.text() for pattern in document["rsync_exclude"].items()),
        tuple(name.text() for name in document["rsync_filter"].items()),
    )
