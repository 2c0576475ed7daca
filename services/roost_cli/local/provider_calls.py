"""Asking a provider for something while no cluster runs, through a short-lived autoscaler."""

import subprocess

from roost_cli.local import services

ERRAND_TIMEOUT_S = 300.0
_MAX_LAST_CHARS = 600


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
    return last_words(done.stderr) if done.returncode else ""


def last_words(output: str) -> str:
    """Why a process failed, from what it wrote."""
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    if errors:
        return errors[-1]
    return " / ".join(line.strip() for line in lines[-3:])[-_MAX_LAST_CHARS:] or "it gave no reason"
