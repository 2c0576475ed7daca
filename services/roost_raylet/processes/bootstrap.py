"""The script that a runtime environment's `py_executable` is given to run, which becomes a worker.

That interpreter may lack Roost, or be of any version, so this file needs only the standard library
and no recent syntax. Its arguments are the node's version of Python, the node's `sys.path`, and
those of `launch.resume`.
"""

import os
import sys


def main() -> None:
    """Load Roost and what it needs from the node's packages, and go on as a worker."""
    version, node_path, *descriptors = sys.argv[1:]
    found = ".".join(map(str, sys.version_info[:2]))
    if found != version:
        sys.exit(
            f"{sys.executable} is Python {found}, but the cluster's pickled code needs {version}"
        )
    # `launch` has set this for the `py_executable`, and not for the programs that tasks start.
    if os.environ.get("UV_PROJECT") == os.curdir:
        del os.environ["UV_PROJECT"]
    here = os.path.dirname(os.path.realpath(__file__))
    own_path = [each for each in sys.path if os.path.realpath(each) != here]
    # The interpreter's own standard library stays first, as it was built for that interpreter.
    library = os.path.dirname(os.__file__)
    standard = [each for each in own_path if each in (library, library + "/lib-dynload")]
    sys.path[:] = standard + node_path.split(os.pathsep)
    from roost_raylet.processes import launch

    launch.resume(list(map(int, descriptors)), own_path)


if __name__ == "__main__":
    main()
