"""Run a command as a container would: with its user and host name, and its volumes at their paths.

    python enter.py PLAN COMMAND...

The image is this machine's own files. It needs no privilege, and changes nothing outside.
"""

import ctypes
import json
import os
import signal
import socket
import sys

_NEW_USERS_MOUNTS_AND_HOSTNAME = 0x14020000
_RECURSIVE_BIND = 0x5000
_SET_PARENT_DEATH_SIGNAL = 1
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000
_WRITABLE = ("/dev", "/proc")
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result, what):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def _become(user):
    """Enter new namespaces as `user`, mapped to the real user so as to read what tests can."""
    maps = {"setgroups": "deny"}
    maps |= {"uid_map": f"{user} {os.getuid()} 1", "gid_map": f"{user} {os.getgid()} 1"}
    _checked(_libc.unshare(_NEW_USERS_MOUNTS_AND_HOSTNAME), "unshare")
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _make_read_only(path, flags):
    attributes = (ctypes.c_uint64 * 4)(1, 0, 0, 0)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    _checked(_libc.syscall(_MOUNT_SETATTR, _AT_CWD, path.encode(), flags, attributes, size), path)


def _bind(source, target, read_only):
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT))
    _checked(_libc.mount(source.encode(), target.encode(), None, _RECURSIVE_BIND, None), target)
    if read_only:
        _make_read_only(target, _AT_RECURSIVE)


def _mirror(folder, root, paths, read_only):
    """Mount the contents of `folder` under `root`.

    Folders on the way to `paths` are made anew, so that no mount point is created outside `root`.
    """
    os.makedirs(root + folder, exist_ok=True)
    for entry in os.scandir(folder):
        if entry.path == root:
            continue
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), root + entry.path)
        elif any(path.startswith(f"{entry.path}/") for path in paths):
            _mirror(entry.path, root, paths, read_only)
        else:
            try:
                _bind(entry.path, root + entry.path, read_only and entry.path not in _WRITABLE)
            except FileNotFoundError:
                continue


def main(plan, command):
    root, mounts = plan["root"], {os.path.realpath(at): m for at, m in plan["mounts"].items()}
    _become(plan["user"])
    _checked(_libc.mount(b"tmpfs", root.encode(), b"tmpfs", 0, b"size=64m"), root)
    socket.sethostname(plan["hostname"])
    outermost = [path for path in mounts if not any(path.startswith(f"{m}/") for m in mounts)]
    _mirror("/", root, [path for path in outermost if not os.path.exists(path)], plan["read_only"])
    for path, (source, read_only) in sorted(mounts.items()):
        _bind(source, root + path, read_only)
    os.makedirs(root + plan["folder"], exist_ok=True)
    if plan["read_only"]:
        _make_read_only(root, 0)
    os.chroot(root)
    os.chdir(plan["folder"])
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
