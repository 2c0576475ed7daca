"""Reads and writes the cluster spec in a state directory, which a new cluster starts with.

The GCS applies it only to a log that has no spec, and `roost apply` does not change it.
"""

from google.protobuf.message import DecodeError

from roost.core.model.spec import NO_FILE, ClusterSpec
from roost.internal import types_pb2
from roost.state_dir.folder import StateDir
from roost.state_dir.format_version import check_format, store_format
from roost.system.errors import ClusterError


def first_spec(state_dir: StateDir) -> ClusterSpec:
    """Return the stored spec, or `NO_FILE` if the cluster was started with no cluster file."""
    check_format(state_dir)
    try:
        return ClusterSpec.from_proto(
            types_pb2.ClusterSpec.FromString(state_dir.spec_file.read_bytes())
        )
    except FileNotFoundError:
        return NO_FILE
    except (OSError, DecodeError) as error:
        raise ClusterError(f"cannot read {state_dir.spec_file}: {error}") from None


def store_first_spec(state_dir: StateDir, spec: ClusterSpec) -> None:
    check_format(state_dir)
    store_format(state_dir)
    state_dir.write(state_dir.spec_file.name, spec.to_proto().SerializeToString())
