"""joblib and `multiprocessing.Pool`."""


def test_pools_run_from_zero_workers(runner):
    runner.program("pool_and_joblib.py")
