"""Measures Roost and Ray in alternating rounds: `make bench ARGS=--help`."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from roost.system.errors import ClusterError
from tests.bench.side_by_side import report
from tests.bench.side_by_side.driver import FIGURES_FILE
from tests.bench.side_by_side.measures import MEASURES
from tests.bench.side_by_side.trial import SYSTEMS
from tests.support.isolation import NoIsolation, isolating_command, run_isolated

CPUS = 2
# Ray's sweep takes minutes.
TRIAL_TIMEOUT_S = 1200
LOG_TAIL_CHARS = 3000


class TrialFailed(Exception):
    """A trial's process failed or ran out of time."""


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench.side_by_side",
        description="Measure Roost and Ray in alternating rounds, and print medians and ratios.",
        epilog="It exits 1 if a trial fails. A missed target is only shown.",
    )
    parser.add_argument(
        "measures",
        nargs="*",
        metavar="MEASURE",
        help=f"any of {', '.join(MEASURES)} (default: all that can run here)",
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--only", choices=SYSTEMS, help="measure one system, with no ratios")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the benchmark")
    parser.add_argument("--json", action="store_true", help="print JSON, with each round's figures")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.measures if name not in MEASURES]:
        parser.error(f"no measure is named {unknown[0]}: choose from {', '.join(MEASURES)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.systems = [options.only] if options.only else list(SYSTEMS)
    has_wheel = bool(importlib.util.find_spec("ray"))
    if "ray" in options.systems and not has_wheel:
        parser.error("Ray is not installed here: use `make bench`, or --only roost")
    possible = [name for name, each in MEASURES.items() if has_wheel or not each.needs_wheel]
    if impossible := [name for name in options.measures if name not in possible]:
        parser.error(f"{impossible[0]} needs Ray's wheel: use `make bench`")
    options.measures = [name for name in possible if name in (options.measures or possible)]
    return options


def run_trial(system, round, names, quick):
    """Run one trial in isolation, and return its figures by title."""
    driver = [sys.executable, "-m", f"{__package__}.driver"]
    command = [*driver, system, str(round), "quick" if quick else "full", *names]
    # A short name, as both systems put unix sockets under it.
    with tempfile.TemporaryDirectory(prefix="b") as folder, tempfile.TemporaryFile() as log:
        try:
            if not (status := run_isolated(command, Path(folder), log, TRIAL_TIMEOUT_S)):
                return json.loads(Path(folder, FIGURES_FILE).read_text())
            cause = f"exit status {status}"
        except subprocess.TimeoutExpired:
            cause = f"not done after {TRIAL_TIMEOUT_S} s"
        log.seek(0)
        print(log.read().decode(errors="replace")[-LOG_TAIL_CHARS:], file=sys.stderr)
        raise TrialFailed(cause)


def run_round(round, options, failures):
    """Run every trial once, and return each system's figures.

    The two systems' trials on one kind of cluster follow each other, so that drift affects both
    alike.
    """
    figures, sharing = {system: {} for system in options.systems}, {}
    for name in options.measures:
        measure = MEASURES[name]
        sharing.setdefault(name if measure.needs_wheel else measure.cluster, []).append(name)
    for names in sharing.values():
        for system in options.systems[:: 1 if round % 2 else -1]:
            what, started = f"round {round}, {system}, {' '.join(names)}", time.monotonic()
            try:
                figures[system] |= run_trial(system, round, names, options.quick)
            except TrialFailed as failure:
                failures.append(f"{what}: {failure}")
            print(f"{what}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    return figures


def main():
    options = parse_options()
    try:
        isolating_command()
    except NoIsolation as error:
        sys.exit(f"The benchmark runs only in network and PID namespaces of its own: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CPUS])
    machine, failures = report.machine(options.systems), []
    rounds = [run_round(round, options, failures) for round in range(1, options.rounds + 1)]
    rows = [row for name in options.measures for row in MEASURES[name].rows]
    rows.sort(key=lambda row: not (row.at_most or row.at_least))
    result = {
        "machine": machine,
        "rounds": options.rounds,
        "quick": options.quick,
        "rows": [report.summary(row, rounds) for row in rows],
        "failures": failures,
    }
    print(json.dumps(result, indent=2) if options.json else report.markdown(result))
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ClusterError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
