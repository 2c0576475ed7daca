"""Ray Tune."""


def test_schedulers_searchers_and_restoring(runner):
    runner.program("tune_schedulers.py")


def test_a_trial_survives_its_node_and_a_pending_one_has_a_reason(runner):
    runner.program("tune_faults.py")
