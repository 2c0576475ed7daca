"""The supervisor's process: start the cluster, keep it running until told to stop, and stop it.

A cluster that was once detached keeps its state when it stops, as at a reboot, and can be resumed.
"""

import fcntl
import os
import shutil
import sys

from roost.local_cluster import log_files, process_records, services, stored_cluster
from roost.local_cluster.supervisor_process import READY, WARNING, SupervisorOptions
from roost.local_cluster.teardown import GRACE_S, stop_cluster
from roost.state_dir.folder import StateDir
from roost.system.errors import ClusterError
from roost.system.failure_summary import ERROR_PREFIX
from roost_supervisor.logs import log
from roost_supervisor.starter import Starter, StopRequested
from roost_supervisor.startup import ClusterStartup
from roost_supervisor.supervisor import Supervisor


def main() -> None:
    """Start the cluster's services, keep them running until asked to stop, and stop them."""
    if len(sys.argv) != 2 or not sys.argv[1].startswith("{"):
        sys.exit("the supervisor is internal: `roost up` starts it")
    options, state_dir = SupervisorOptions.from_argument(sys.argv[1]), StateDir.current()
    starter = Starter()
    supervisor = Supervisor(state_dir, starter)
    try:
        if options.throwaway:
            _protect_from_tmp_cleanup(state_dir)
        with open(log_files.path_of(state_dir, services.SUPERVISOR), "ab") as own_log:
            os.dup2(own_log.fileno(), sys.stderr.fileno())
        process_records.record(state_dir, services.SUPERVISOR, os.getpid())
        ClusterStartup(state_dir, options, supervisor).run()
        starter.say(READY)
        supervisor.run()
    except StopRequested:
        pass
    except (ClusterError, OSError) as error:
        starter.say(f"{ERROR_PREFIX}{error}")
        sys.exit(1)
    finally:
        _stop(state_dir, starter, supervisor)
        if options.throwaway:
            shutil.rmtree(state_dir.path, ignore_errors=True)


def _stop(state_dir: StateDir, starter: Starter, supervisor: Supervisor) -> None:
    if starter.has_left:
        # A `roost run` that was killed could not end its script.
        scripts = process_records.running(state_dir, services.SCRIPT)
        process_records.stop_with_descendants(scripts, GRACE_S)
    try:
        stop_cluster(state_dir, keep_state=stored_cluster.exists(state_dir), unwinding=True)
    except ClusterError as error:
        log(str(error))
        starter.say(f"{WARNING}{error}")
    supervisor.stop_remaining()


def _protect_from_tmp_cleanup(state_dir: StateDir) -> None:
    """Lock the folder until this process ends, so that systemd's clean-up of /tmp skips it."""
    fcntl.flock(os.open(state_dir.path, os.O_RDONLY), fcntl.LOCK_EX)


if __name__ == "__main__":
    main()
