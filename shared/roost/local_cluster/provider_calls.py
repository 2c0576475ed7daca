"""Asking a provider for something while no cluster runs, through a short-lived autoscaler."""

import subprocess

from roost.local_cluster import services
from roost.system.failure_summary import last_words

ERRAND_TIMEOUT_S = 300.0


def run_errand(environment: dict[str, str], *flags: str) -> str:
    """Returns why it failed, if it did."""
    try:
        done = subprocess.run(
            services.command(services.AUTOSCALER, *flags),
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=ERRAND_TIMEOUT_S,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return f"the provider had not finished after {ERRAND_TIMEOUT_S:.0f} s"
    return (last_words(done.stderr) or "it gave no reason") if done.returncode else ""
