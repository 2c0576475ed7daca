"""Prefect imports Ray lazily, connects by itself, and hears of each task's end by a callback."""

import os

from prefect import flow, task
from prefect.futures import as_completed
from prefect_ray import RayTaskRunner


@task
def invert(n):
    return 1 / n, os.getpid()


@flow(task_runner=RayTaskRunner())
def inverses():
    good, bad = invert.submit(4), invert.submit(0)
    assert len(list(as_completed([good, bad]))) == 2
    assert isinstance(bad.result(raise_on_failure=False), ZeroDivisionError)
    return good.result()


inverse, pid = inverses()
assert inverse == 0.25 and pid != os.getpid()
