"""Has a provider check a cluster file or stop instances, with no need of a running cluster.

The providers belong to the autoscaler, so each operation runs one as a short-lived process.
"""

import subprocess

from roost.local_cluster import services
from roost.system.failure_summary import summarize_failure

OFFLINE_OPERATION_TIMEOUT_S = 300.0


def run_offline_operation(environment: dict[str, str], *flags: str) -> str:
    """Run the autoscaler with these flags to its end. Return why it failed, or "" if it did not."""
    try:
        done = subprocess.run(
            services.command(services.AUTOSCALER, *flags),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=OFFLINE_OPERATION_TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return f"the provider had not finished after {OFFLINE_OPERATION_TIMEOUT_S:.0f} s"
    if not done.returncode:
        return ""
    return summarize_failure(done.stderr) or "it gave no reason"
