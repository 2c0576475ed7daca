"""`python -m roost_autoscaler`: run the autoscaler, or one offline operation on its provider."""

import argparse
from pathlib import Path

from roost.state_dir.folder import LOOPBACK, StateDir
from roost.system.lean_imports import lean_imports


def main() -> None:
    """Run the autoscaler, or else the one offline operation that the options name."""
    parser = argparse.ArgumentParser(prog="roost autoscaler", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK, help="for itself and the raylets it starts")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--stop-instances", action="store_true")
    parser.add_argument("--check", type=Path, metavar="FOLDER", help="try the spec stored there")
    parser.add_argument("--needed", action="append", default=[], metavar="TYPE", help="of --check")
    options, state_dir = parser.parse_args(), StateDir.current()
    with lean_imports():
        from roost.state_dir.first_spec import first_spec
        from roost.system.service import run_service
        from roost_autoscaler import offline_operations

    if options.stop_instances:
        run_service(
            "autoscaler",
            lambda: offline_operations.stop_all(first_spec(state_dir), state_dir, options.host),
        )
        return
    if options.check:
        spec = first_spec(StateDir(options.check))
        run_service(
            "autoscaler",
            lambda: offline_operations.check(spec, state_dir, options.host, options.needed),
        )
        return
    # Imported late, so that stopping a cluster does not wait for gRPC and Redis to load.
    with lean_imports():
        from roost_autoscaler.service import serve

    run_service("autoscaler", lambda: serve(options.host, options.port))


if __name__ == "__main__":
    main()
