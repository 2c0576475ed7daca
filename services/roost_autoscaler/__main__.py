"""`python -m roost_autoscaler`: the autoscaler, or one errand at its provider."""

import argparse

from roost.bus.first_spec import first_spec
from roost.bus.home import LOOPBACK, Home
from roost.bus.service import run_service
from roost_autoscaler import errands


def main() -> None:
    parser = argparse.ArgumentParser(prog="roost autoscaler", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK, help="for itself and the raylets it starts")
    parser.add_argument("--port", type=int, default=0)
    for flag, errand in (("--stop-instances", errands.stop_all), ("--check", errands.check)):
        parser.add_argument(flag, dest="errand", action="store_const", const=errand)
    options, home = parser.parse_args(), Home.current()
    if options.errand:
        run_service("autoscaler", lambda: options.errand(first_spec(home), home, options.host))
        return
    # Imported late, so that stopping a cluster does not wait for gRPC and Redis to load.
    from roost_autoscaler.service import serve

    run_service("autoscaler", lambda: serve(options.host, options.port))


if __name__ == "__main__":
    main()
