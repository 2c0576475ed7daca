"""Simulated raylets that join a running cluster by hand, for a benchmark that needs many nodes."""

import asyncio
import contextlib
import multiprocessing

from roost.core.model.quantities import ONE
from roost.state_dir.folder import StateDir
from roost.system.open_files import raise_open_file_limit
from tests.bench.scale.fleet import Fleet


@contextlib.contextmanager
def stand_ins(state_dir, count, **resources):
    """Run `count` simulated raylets for the block.

    They share a process that is not the caller's, so that the caller cannot delay their heartbeats.
    """
    process = multiprocessing.get_context("spawn").Process(
        target=_run, args=(state_dir, count, resources)
    )
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _run(state_dir, count, resources):
    async def main():
        async with Fleet.open(StateDir(state_dir)) as fleet:
            for _ in range(count):
                fleet.start({name: amount * ONE for name, amount in resources.items()})
                await asyncio.sleep(0)
            await asyncio.Event().wait()

    raise_open_file_limit()
    asyncio.run(main())
