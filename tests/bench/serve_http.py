"""Measures HTTP requests through Serve's proxy: `python -m tests.bench.serve_http`."""

import asyncio
import socket
import statistics
import time

from fastapi import FastAPI

import roost
from roost import serve

SECONDS = 4
app = FastAPI()


@serve.deployment(max_ongoing_requests=100)
async def plain(request):
    return "pong"


@serve.deployment(max_ongoing_requests=100)
@serve.ingress(app)
class Api:
    @app.get("/ping")
    async def ping(self):
        return "pong"


async def client(port, path):
    """Send requests on one connection, and return the seconds that each took.

    It uses no HTTP library, so as to leave the cores to Serve.
    """
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    times, end = [], time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < end:
        writer.write(f"GET {path} HTTP/1.1\r\nHost: bench\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        times.append(time.perf_counter() - began)
    writer.close()
    return times


async def measure(port, path, clients):
    times = await asyncio.gather(*(client(port, path) for _ in range(clients)))
    seconds = [each for one in times for each in one]
    cuts = statistics.quantiles(seconds, n=100)
    rate = len(seconds) / SECONDS
    print(f"{path:12}{clients:8}{rate:12,.0f}{1000 * cuts[49]:12.1f}{1000 * cuts[98]:12.1f}")


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    roost.init("local", num_cpus=2)
    serve.start(http_options={"port": port})
    serve.run(plain.bind(), name="plain", route_prefix="/plain")
    serve.run(Api.bind(), name="api", route_prefix="/api")
    print(f"{'path':12}{'clients':>8}{'a second':>12}{'median, ms':>12}{'p99, ms':>12}")
    for path in ("/plain", "/api/ping"):
        for clients in (1, 32):
            asyncio.run(measure(port, path, clients))


if __name__ == "__main__":
    main()
