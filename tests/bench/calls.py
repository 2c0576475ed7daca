"""Round trips and throughput of tasks and actor calls: `python tests/bench/calls.py`."""

import statistics
import time

import roost

ROUNDS = 5


@roost.remote
def nothing():
    pass


@roost.remote
class Actor:
    def nothing(self):
        pass


def seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def round_trip_ms(submit, count=1000):
    return 1000 * statistics.median(seconds(lambda: roost.get(submit())) for _ in range(count))


def per_second(submit, count=20_000):
    return count / seconds(lambda: roost.get([submit() for _ in range(count)]))


def main():
    first_s = seconds(lambda: (roost.init("local", num_cpus=2), roost.get(nothing.remote())))
    print(f"{'init to first result, s':32}{first_s:10,.2f}")
    actor = Actor.remote()
    measures = {
        "task round trip, ms": lambda: round_trip_ms(nothing.remote),
        "tasks per second": lambda: per_second(nothing.remote),
        "actor call round trip, ms": lambda: round_trip_ms(actor.nothing.remote),
        "actor calls per second": lambda: per_second(actor.nothing.remote),
        "new actor to first result, ms": lambda: round_trip_ms(
            lambda: Actor.remote().nothing.remote(), count=10
        ),
    }
    for name, measure in measures.items():
        print(f"{name:32}{statistics.median(measure() for _ in range(ROUNDS)):10,.2f}")


if __name__ == "__main__":
    main()
