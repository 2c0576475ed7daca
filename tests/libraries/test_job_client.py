"""Ray's own `ray job` command and `JobSubmissionClient`, with no hook, against a dashboard."""

import sys

from tests.libraries.running import PROGRAMS


def test_rays_own_clients_run_jobs(runner):
    runner.command(sys.executable, PROGRAMS / "job_client.py")
