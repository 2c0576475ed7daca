"""The node that a process is attached to, which the libraries ask for their folders."""

from roost.ray_compat.refusals import StandIn
from roost.sdk.cluster_state import session_folder

__all__ = ["Node"]


class Node(StandIn):
    """Stands for Ray's record of a process's node."""

    ray_path = "ray._private.worker._global_node"
    get_temp_dir_path = staticmethod(session_folder.temp_dir)
    get_session_dir_path = staticmethod(session_folder.session_dir)
    get_logs_dir_path = staticmethod(session_folder.logs_dir)
    # The size and the number of the rotated files of Train's annotations.
    max_bytes, backup_count = 64 * 2**20, 1

    @property
    def session_name(self) -> str:
        return session_folder.session_name()

    cluster_id = session_name
