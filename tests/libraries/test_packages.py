"""Packages that are built on Ray."""

PREFECT_SETTINGS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    # The flow starts a server, whose imports take long on a busy machine.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "200",
}


def test_modin_groups_a_frame(runner):
    runner.program("modin_frames.py")


def test_prefect_runs_a_flows_tasks(runner):
    runner.program("prefect_tasks.py", env=PREFECT_SETTINGS)
