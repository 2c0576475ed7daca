"""Internal. Event loops in threads of their own."""

import asyncio
import threading


def start_loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        asyncio.set_event_loop(loop)
        loop.run_forever()

    threading.Thread(target=run, name=name, daemon=True).start()
    return loop
