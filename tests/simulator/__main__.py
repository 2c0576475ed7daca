"""Run the simulator on a range of seeds, or tell the story of one."""

import argparse
import gc
import hashlib
import sys
import textwrap
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.simulator.run import simulate

_PROGRESS_EVERY = 1000
_HEADINGS = ("faults", "events", "reasons logged", "reasons confirmed")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--seeds", type=_positive, default=200, metavar="N", help="how many to run")
    parser.add_argument("--from", type=int, default=0, dest="first", metavar="S", help="the first")
    parser.add_argument("--seed", type=int, metavar="S", help="run only this one, with a trace")
    parser.add_argument("--jobs", type=_positive, default=1, metavar="N", help="processes to use")
    options = parser.parse_args(arguments)
    if not __debug__:
        parser.error("the checks are assertions, so run it without -O")
    if options.seed is not None:
        print(f"seed {options.seed} passed; its log is {simulate(options.seed, print).digest[:16]}")
        return 0
    # What is imported never becomes garbage, and scanning it would take a tenth of the time.
    gc.freeze()
    seeds = range(options.first, options.first + options.seeds)
    with ExitStack() as stack:
        if options.jobs == 1:
            return _report(seeds, map(_attempt, seeds))
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs))
        return _report(seeds, pool.map(_attempt, seeds, chunksize=10))


def _positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return number


def _attempt(seed):
    """Run one seed. Return its outcome or its failure in words, and the CPU time that it took."""
    started_s = time.process_time()
    try:
        result = simulate(seed)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        result = textwrap.shorten(f"{type(error).__name__} at {place}: {error}", 300)
    return result, time.process_time() - started_s


def _report(seeds, attempts):
    failed, reached, digest, cpu_s = [], Counter(), hashlib.sha256(), 0
    for done, (seed, (result, spent_s)) in enumerate(zip(seeds, attempts, strict=True), 1):
        cpu_s += spent_s
        if isinstance(result, str):
            failed.append(seed)
            print(f"seed {seed} FAILED: {result}")
            print(f"  python -m tests.simulator --seed {seed}", flush=True)
        else:
            digest.update(result.digest.encode())
            reached.update(result.reached.keys())
        if done % _PROGRESS_EVERY == 0:
            print(f"{done:,} seeds run, {len(failed)} failed", flush=True)
    print("How many seeds reached each:")
    for heading in _HEADINGS:
        counts = [f"{name}={n}" for (of, name), n in reached.most_common() if of == heading]
        print(textwrap.fill(f"{heading}: {' '.join(counts)}", 100, subsequent_indent="  "))
    passed = f"{len(seeds) - len(failed):,} of {len(seeds):,} seeds passed"
    print(f"{passed}, at {cpu_s / len(seeds):.3f} s of CPU each")
    print(f"Failed: {failed}" if failed else f"Their logs are {digest.hexdigest()[:16]}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
