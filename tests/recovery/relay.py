"""A TCP relay on loopback that breaks its connections in each way that a laptop's network does."""

import contextlib
import socket
import threading

from roost.state_dir.folder import LOOPBACK

UP, DOWN = "up", "down"


class _Pair:
    """One relayed connection: the client's socket and the server's."""

    def __init__(self, near, far):
        self.near, self.far = near, far
        # If set, what arrives is thrown away, and one end's closing does not reach the other.
        self.is_black_hole = False


class Relay:
    """Relays connections to one address, until it is told to break them."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = host, int(port)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = f"{LOOPBACK}:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.carried_bytes = {UP: 0, DOWN: 0}
        self._pairs = []
        self._refuses = self._swallows = False
        self._trap = None
        self._lock = threading.RLock()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        """End the open connections. New ones work."""
        with self._lock:
            pairs, self._pairs = self._pairs, []
        for pair in pairs:
            _end(pair.near)
            _end(pair.far)

    def refuse(self):
        """End the open connections, and each new one until `mend`."""
        with self._lock:
            self._refuses = True
            self.reset()

    def black_hole(self, new_ones_too=True):
        """Make the open connections carry nothing ever again, with no sign to either end."""
        with self._lock:
            self._swallows = new_ones_too
            for pair in self._pairs:
                pair.is_black_hole = True

    def half_open(self):
        """End the open connections for the client, while the server goes on believing in them."""
        with self._lock:
            self.black_hole(new_ones_too=False)
            for pair in self._pairs:
                _end(pair.near)

    def mend(self):
        with self._lock:
            self._refuses = self._swallows = False
            self._trap = None

    def after(self, size_bytes, direction, fault, repeat=False):
        """Call `fault` once exactly so many more bytes have passed, and return an event for it."""
        sprung = threading.Event()

        def spring():
            self._trap = None
            if repeat:
                self._trap = direction, self.carried_bytes[direction] + size_bytes, spring
            fault()
            sprung.set()

        with self._lock:
            self._trap = direction, self.carried_bytes[direction] + size_bytes, spring
        return sprung

    def close(self):
        _end(self._listener)
        self._listener.close()
        self.refuse()

    def _accept(self):
        while True:
            try:
                near, _ = self._listener.accept()
            except OSError:
                return
            with self._lock:
                self._relay(near)

    def _relay(self, near):
        far = None
        if not self._refuses:
            with contextlib.suppress(OSError):
                far = socket.create_connection(self._target)
        if far is None:
            near.close()
            return
        pair = _Pair(near, far)
        pair.is_black_hole = self._swallows
        self._pairs.append(pair)
        self.connections += 1
        for each in (near, far):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._serve, args=(pair,), daemon=True).start()

    def _serve(self, pair):
        down = threading.Thread(target=self._copy, args=(pair, DOWN), daemon=True)
        with pair.near, pair.far:
            down.start()
            self._copy(pair, UP)
            down.join()

    def _copy(self, pair, direction):
        source, target = (pair.near, pair.far) if direction == UP else (pair.far, pair.near)
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if not pair.is_black_hole:
                    self._pass_on(data, target, direction)
        if not pair.is_black_hole:
            _end(source)
            _end(target)

    def _pass_on(self, data, target, direction):
        spring = None
        with self._lock:
            if self._trap and self._trap[0] == direction:
                left_bytes = self._trap[1] - self.carried_bytes[direction]
                if len(data) >= left_bytes:
                    data, spring = data[:left_bytes], self._trap[2]
            self.carried_bytes[direction] += len(data)
        try:
            target.sendall(data)
        finally:
            if spring:
                spring()


def _end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
