"""One task that works, on the loop that the argument names: uvloop or asyncio."""

import asyncio
import importlib
import sys
import time


async def work():
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        sum(range(200_000))
        await asyncio.sleep(0)


async def main():
    await asyncio.create_task(work(), name="w")


importlib.import_module(sys.argv[1]).run(main())
