"""The command line that the core's simulator and the raylet's share."""

import argparse
import gc
import hashlib
import textwrap
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

_PROGRESS_EVERY = 1000


class Outcome(NamedTuple):
    """What a run that passed did."""

    # A SHA-256 that differs if the run does.
    digest: str
    # By (heading, name): how often the run reached it.
    reached: Counter


class Simulator(NamedTuple):
    """One simulator, as the command line runs it."""

    module: str
    description: str
    # Takes a seed and perhaps a function for each line of its trace, and returns the Outcome.
    simulate: Callable
    # The headings of what its runs reach, in the order in which they are printed.
    headings: tuple[str, ...]

    def main(self, arguments=None):
        options = self._parse(arguments)
        if options.seed is not None:
            digest = self.simulate(options.seed, print).digest
            print(f"seed {options.seed} passed; its log is {digest[:16]}")
            return 0
        # What is imported never becomes garbage, and scanning it would take a tenth of the time.
        gc.freeze()
        seeds = range(options.first, options.first + options.seeds)
        if options.jobs == 1:
            return self._report(seeds, map(self._attempt, seeds))
        with ProcessPoolExecutor(options.jobs) as pool:
            return self._report(seeds, pool.map(self._attempt, seeds, chunksize=10))

    def _parse(self, arguments):
        parser = argparse.ArgumentParser(f"python -m {self.module}", description=self.description)
        add = parser.add_argument
        add("--seeds", type=_positive, default=200, metavar="N", help="how many to run")
        add("--from", type=int, default=0, dest="first", metavar="S", help="the first")
        add("--seed", type=int, metavar="S", help="run only this one, with a trace")
        add("--jobs", type=_positive, default=1, metavar="N", help="processes to use")
        options = parser.parse_args(arguments)
        if not __debug__:
            parser.error("the checks are assertions, so run it without -O")
        return options

    def _attempt(self, seed):
        """Run one seed. Return its outcome or its failure in words, and the CPU time it took."""
        started_s = time.process_time()
        try:
            result = self.simulate(seed)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{Path(frame.filename).name}:{frame.lineno}"
            result = textwrap.shorten(f"{type(error).__name__} at {place}: {error}", 300)
        return result, time.process_time() - started_s

    def _report(self, seeds, attempts):
        failed, reached, digest, cpu_s = [], Counter(), hashlib.sha256(), 0
        for done, (seed, (result, spent_s)) in enumerate(zip(seeds, attempts, strict=True), 1):
            cpu_s += spent_s
            if isinstance(result, str):
                failed.append(seed)
                print(f"seed {seed} FAILED: {result}")
                print(f"  python -m {self.module} --seed {seed}", flush=True)
            else:
                digest.update(result.digest.encode())
                reached.update(result.reached.keys())
            if done % _PROGRESS_EVERY == 0:
                print(f"{done:,} seeds run, {len(failed)} failed", flush=True)
        print("How many seeds reached each:")
        for heading in self.headings:
            counts = [f"{name}={n}" for (of, name), n in reached.most_common() if of == heading]
            print(textwrap.fill(f"{heading}: {' '.join(counts)}", 100, subsequent_indent="  "))
        passed = f"{len(seeds) - len(failed):,} of {len(seeds):,} seeds passed"
        print(f"{passed}, at {cpu_s / len(seeds):.3f} s of CPU each")
        print(f"Failed: {failed}" if failed else f"Their logs are {digest.hexdigest()[:16]}")
        return int(bool(failed))


def _positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number
