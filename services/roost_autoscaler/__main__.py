"""`python -m roost_autoscaler`: the autoscaler, or with --stop-instances the end of its nodes."""

import argparse

from roost.bus.home import LOOPBACK, Home
from roost.bus.service import run_service
from roost_autoscaler.providers import stop_all


def main() -> None:
    parser = argparse.ArgumentParser(prog="roost autoscaler", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK, help="for itself and the raylets it starts")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--stop-instances", action="store_true", help="needs no Redis or GCS")
    options = parser.parse_args()
    if options.stop_instances:
        run_service("autoscaler", lambda: stop_all(Home.current()))
        return
    # Imported late, so that stopping a cluster does not wait for gRPC and Redis to load.
    from roost_autoscaler.service import serve

    run_service("autoscaler", lambda: serve(options.host, options.port))


if __name__ == "__main__":
    main()
