"""A loopback proxy whose connections can be cut and delayed."""

import asyncio
import contextlib
import threading

import psutil

from roost.state_dir.folder import LOOPBACK


class Proxy:
    """A TCP proxy to one loopback port, which runs in a thread of its own."""

    def __init__(self, target_port):
        self._target_port = target_port
        self.delay_s = 0.0
        # If set, replies are dropped while requests still arrive, so that a sender cannot know
        # whether its request had an effect.
        self.loses_replies = False
        self._refuses = _nobody
        # Each client's side of a connection, to the target's side.
        self._open = {}
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, LOOPBACK))
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"{LOOPBACK}:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def cut(self, pid=None):
        """End every connection, or those of one process, and each new one until `mend`."""
        self._refuses = lambda client: pid is None or _is_from(client, pid)
        asyncio.run_coroutine_threadsafe(self._end_connections(), self._loop).result()

    def mend(self):
        self.delay_s, self.loses_replies, self._refuses = 0.0, False, _nobody

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
        asyncio.run_coroutine_threadsafe(self._until_idle(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end_connections(self):
        for client, server in self._open.items():
            if self._refuses(client):
                client.transport.abort()
                server.transport.abort()

    async def _until_idle(self):
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)

    async def _serve(self, requests, client):
        with contextlib.closing(client), contextlib.suppress(OSError):
            replies, server = await asyncio.open_connection(LOOPBACK, self._target_port)
            with contextlib.closing(server):
                if self._refuses(client):
                    return
                self._open[client] = server
                await asyncio.gather(
                    self._copy(requests, server, False), self._copy(replies, client, True)
                )
                del self._open[client]

    async def _copy(self, reader, writer, is_reply):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                if self.delay_s:
                    await asyncio.sleep(self.delay_s)
                if not (is_reply and self.loses_replies):
                    writer.write(data)
                    await writer.drain()


def _nobody(client):
    return False


def _is_from(client, pid):
    with contextlib.suppress(psutil.Error):
        ends = [tuple(each.laddr) for each in psutil.Process(pid).net_connections("tcp4")]
        return client.get_extra_info("peername") in ends
    return False
