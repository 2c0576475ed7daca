"""`python -m roost_gcs`: one GCS, which leads if no other does and stands by otherwise."""

import argparse

from roost.state_dir.folder import LOOPBACK
from roost.system.lean_imports import lean_imports
from roost.system.open_files import raise_open_file_limit


def main() -> None:
    parser = argparse.ArgumentParser(prog="roost gcs", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK)
    parser.add_argument("--port", type=int, default=0)
    options = parser.parse_args()
    with lean_imports():
        from roost.system.service import run_service
        from roost_gcs.service import serve

    raise_open_file_limit()
    run_service("gcs", lambda: serve(options.host, options.port))


if __name__ == "__main__":
    main()
