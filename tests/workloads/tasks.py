"""Tasks that work, under tasks that await them."""

import asyncio
import time


async def work():
    for _ in range(10):
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            sum(range(1000))
        await asyncio.sleep(0)


async def fan_out():
    await asyncio.gather(asyncio.create_task(work(), name="größe ☃"), work())


async def main():
    async with asyncio.TaskGroup() as group:
        group.create_task(fan_out(), name="fan")


asyncio.run(main())
