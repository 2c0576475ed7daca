"""Runs a long series of faults, each followed by every check.

A seed fixes the series but not the timing of real processes, so a failed run keeps its logs.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import structlog

from tests.chaos import checks
from tests.chaos.faults import FAULTS
from tests.chaos.loss import lose_data
from tests.chaos.rig import SMALL_HISTORY, Rig

FAULTS_PER_CLUSTER = 50


def series(chance, count):
    """Return `count` fault names, dealt from shuffled packs so that every kind comes up."""
    pack = [name for name, (_, weight) in FAULTS.items() for _ in range(weight)]
    names = []
    while len(names) < count:
        names += chance.sample(pack, len(pack))
    return names[:count]


def run_cluster(number, names, chance, tally, logs):
    """Put one new cluster through the named faults.

    Every other cluster trims its log. Successive clusters end in turn with their load stopped, with
    a Redis that is behind, and with an empty Redis.
    """
    with Rig("" if number % 2 else SMALL_HISTORY, logs) as rig:
        checks.after_fault(rig)
        for name in names:
            print(f"{tally.total() + 1:4} {name}", end="", flush=True)
            began_s = time.monotonic()
            FAULTS[name][0](rig, chance)
            checks.after_fault(rig)
            tally[name] += 1
            print(f" {time.monotonic() - began_s:.1f} s", flush=True)
        if ending := ("", "redis_behind", "redis_empty")[number % 3]:
            print(f"{tally.total() + 1:4} {ending}", flush=True)
            lose_data(rig, behind=ending == "redis_behind")
            tally[ending] += 1
        else:
            checks.at_rest(rig)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--only", nargs="+", choices=FAULTS, metavar="KIND", help="in this order")
    options = parser.parse_args()
    # The witness would warn of each outage of Redis.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    print(f"seed {options.seed}", flush=True)
    chance, tally, began_s = random.Random(options.seed), Counter(), time.monotonic()
    names = options.only or series(chance, options.faults)
    failures = []
    for number, first in enumerate(range(0, len(names), FAULTS_PER_CLUSTER)):
        logs = Path(tempfile.gettempdir(), f"roost-chaos-{options.seed}-{number}")
        try:
            run_cluster(number, names[first : first + FAULTS_PER_CLUSTER], chance, tally, logs)
        except Exception:
            traceback.print_exc()
            failures.append(f"failed with --seed {options.seed}; the logs are in {logs}")
    for name, count in sorted(tally.items()):
        print(f"{count:4} {name}")
    print(f"{tally.total()} faults passed in {time.monotonic() - began_s:.0f} s")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
