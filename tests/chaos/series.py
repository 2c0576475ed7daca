"""Deals a series of faults, and puts one cluster through its share of them."""

import random
import time
import traceback
from collections import Counter
from typing import NamedTuple

import structlog

from tests.chaos import checks, survival  # noqa: F401 (it registers its faults)
from tests.chaos.faults import FAULTS
from tests.chaos.loss import lose_data
from tests.chaos.rig import LARGE_HISTORY, SMALL_HISTORY, Rig


class Outcome(NamedTuple):
    """What happened to one cluster."""

    # By name: how many faults of that kind it came through.
    faults: Counter
    # How much of each kind of work the load had checked by the end.
    checked: Counter
    failed: bool


def series(chance, count):
    """Return `count` fault names, dealt from shuffled packs so that every kind comes up."""
    pack = [name for name, (_, weight) in FAULTS.items() for _ in range(weight)]
    names = []
    while len(names) < count:
        names += chance.sample(pack, len(pack))
    return names[:count]


def run_cluster(seed, number, names, logs):
    """Put one new cluster through the named faults, and keep its logs in `logs` if it fails.

    Every other cluster trims its log all the time.
    """
    # The witness would warn of each outage of Redis.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    chance, faults, checked, step = random.Random(f"{seed} {number}"), Counter(), Counter(), "start"
    try:
        with Rig(LARGE_HISTORY if number % 2 else SMALL_HISTORY, logs) as rig:
            checks.after_fault(rig)
            for step in names:
                began_s = time.monotonic()
                _strike(rig, step, chance)
                faults[step] += 1
                took_s = time.monotonic() - began_s
                print(f"{number:3}.{faults.total():<3} {step} {took_s:.1f} s", flush=True)
            step, checked = "end", checks.work_checked(rig)
            _end(rig, number, faults)
    except Exception:
        print(f"cluster {number} failed at {step}:\n{traceback.format_exc()}", flush=True)
        return Outcome(faults, checked, failed=True)
    return Outcome(faults, checked, failed=False)


def _strike(rig, name, chance):
    """Cause one fault, half the time during a round of the load, and make every check."""
    rig.journal.note("fault", name, began_s=time.monotonic())
    if chance.random() < 0.5:
        rig.ask_for_a_round()
        time.sleep(chance.uniform(0, 0.15))
    FAULTS[name][0](rig, chance)
    checks.after_fault(rig)


def _end(rig, number, faults):
    """End successive clusters with their load stopped, or with data lost that no GCS has."""
    if ending := ("", "lose_the_end_for_good", "lose_all_for_good")[number % 3]:
        lose_data(rig, behind=ending == "lose_the_end_for_good")
        faults[ending] += 1
    else:
        checks.at_rest(rig)
