"""`python -m roost_autoscaler`: the autoscaler, or one errand at its provider."""

import argparse
from pathlib import Path

from roost.bus.home import LOOPBACK, Home
from roost.bus.lean_imports import lean_imports


def main() -> None:
    parser = argparse.ArgumentParser(prog="roost autoscaler", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK, help="for itself and the raylets it starts")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--stop-instances", action="store_true")
    parser.add_argument("--check", type=Path, metavar="FOLDER", help="try the spec stored there")
    parser.add_argument("--needed", action="append", default=[], metavar="TYPE", help="of --check")
    options, home = parser.parse_args(), Home.current()
    with lean_imports():
        from roost.bus.first_spec import first_spec
        from roost.bus.service import run_service
        from roost_autoscaler import errands

    if options.stop_instances:
        run_service("autoscaler", lambda: errands.stop_all(first_spec(home), home, options.host))
        return
    if options.check:
        spec = first_spec(Home(options.check))
        run_service("autoscaler", lambda: errands.check(spec, home, options.host, options.needed))
        return
    # Imported late, so that stopping a cluster does not wait for gRPC and Redis to load.
    with lean_imports():
        from roost_autoscaler.service import serve

    run_service("autoscaler", lambda: serve(options.host, options.port))


if __name__ == "__main__":
    main()
