"""Run a command that can reach nothing but loopback, and that leaves no process or file behind.

Run as a module, this is the first process of the new namespaces. Linux ends the rest with it.
"""

import fcntl
import functools
import os
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

ROOT = Path(__file__).parents[2]
_UNSHARE = ("unshare", "--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")
_AS_MAPPED_ROOT = ("--user", "--map-root-user")
_FIRST_PROCESS = (sys.executable, "-I", "-S", __file__)
# All other variables are dropped, so that Roost and Ray run with their default settings.
_KEPT = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH")
# The namespace is the barrier. With these, Ray does not even try to report its usage, to find its
# address by a route out, or to ask a cloud's metadata server about the machine and its TPUs.
RAY_OFFLINE_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TPU_ACCELERATOR_TYPE": "v2-8",
    "TPU_NAME": "none",
    "TPU_TOPOLOGY": "2x2",
    "TPU_WORKER_ID": "0",
}
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_IFREQ = struct.Struct("16sH22x")


class NoIsolation(Exception):
    """This machine does not let a test or the benchmark create its namespaces."""


@functools.cache
def isolating_command():
    """Return the words that, put before a command, run it in new namespaces.

    Root creates the namespaces directly, and any other user inside a user namespace.
    """
    for options in ((), _AS_MAPPED_ROOT):
        command = (*_UNSHARE, *options, *_FIRST_PROCESS)
        try:
            tried = subprocess.run(command, capture_output=True, text=True)
        except FileNotFoundError:
            raise NoIsolation("`unshare` is not on PATH: install util-linux") from None
        if tried.returncode == 0:
            return command
    cause = tried.stderr.strip().rpartition("\n")[2]
    raise NoIsolation(f"{cause}. Run it as root, or allow unprivileged user namespaces.")


def run_isolated(command, folder, log, timeout_s, variables=None):
    """Run a command in new namespaces, and return its exit status.

    `folder` is its HOME, its temporary folder and its working folder. `variables` are added to
    the few that it gets.
    """
    # Unless this names a provider, Ray asks three clouds which of them it runs on.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ}
    environment |= dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(folder))
    environment |= {
        "ROOST_HOME": str(folder / "home"),
        "PYTHONPATH": str(ROOT),
        **RAY_OFFLINE_SETTINGS,
        **(variables or {}),
    }
    process = subprocess.Popen(
        [*isolating_command(), *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        return process.wait(timeout_s)
    finally:
        # This ends the first process, and the wait lasts until all the others have gone.
        process.stdin.close()
        process.wait()


def require_isolation():
    with socket.socket() as probe:
        up = [name for _, name in socket.if_nameindex() if _flags(probe, name) & _IFF_UP]
    if up != ["lo"] or os.getppid() != 1:
        raise SystemExit("A trial runs only in namespaces of its own: use `make bench`.")


def _flags(probe, interface):
    return _IFREQ.unpack(fcntl.ioctl(probe, _SIOCGIFFLAGS, _IFREQ.pack(interface.encode(), 0)))[1]


def _prepare():
    with socket.socket() as probe:
        fcntl.ioctl(probe, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", _flags(probe, "lo") | _IFF_UP))
    # Both systems keep objects there, and a killed cluster would leave them.
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]).returncode:
        sys.exit("cannot mount a /dev/shm of its own")


def _exit_when_stdin_closes():
    os.read(0, 1)
    os._exit(1)


def _supervise(command):
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    # Orphans are adopted by this process, which has to collect them.
    while (ended := os.wait())[0] != child.pid:
        pass
    os._exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("This is only for the first process of a new namespace.")
    _prepare()
    if sys.argv[1:]:
        _supervise(sys.argv[1:])
