"""`python -m roost_dashboard`: one cluster's read-only page, its metrics and Ray's Jobs API."""

import argparse
import socket

from roost.net.sockets import listen
from roost.state_dir.folder import LOOPBACK
from roost.system.lean_imports import lean_imports


def main() -> None:
    """Run a dashboard, on an inherited socket if the command line gives one."""
    parser = argparse.ArgumentParser(prog="roost dashboard", description=__doc__)
    parser.add_argument("--address", help="of the cluster's head")
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--socket", type=int, metavar="FD", help="one that listens already")
    parser.add_argument("--url", help="where browsers reach it")
    parser.add_argument("--allow-host", action="append", default=[], metavar="NAME")
    parser.add_argument("--ray", metavar="ADDRESS", help="of a Ray cluster's GCS, to show instead")
    parser.add_argument("--spec", type=int, metavar="FD", help="that cluster's serialised spec")
    options = parser.parse_args()
    with lean_imports():
        from roost.system.service import run_service
        from roost_dashboard.service import ROLE, read_spec, serve, serve_ray

    async def run() -> None:
        host, inherited = options.host, options.socket
        with socket.socket(fileno=inherited) if inherited else listen(host, options.port) as bound:
            names = {"url": options.url, "allowed": options.allow_host}
            if options.ray is None:
                await serve(bound, host, address=options.address, **names)
            else:
                spec = None if options.spec is None else read_spec(options.spec)
                await serve_ray(bound, host, address=options.ray, spec=spec, **names)

    run_service(ROLE, run)


if __name__ == "__main__":
    main()
