"""A task that works under each way of awaiting it. The argument names the loop: uvloop or asyncio."""

import asyncio
import importlib
import sys

from burning import burn


async def work():
    await asyncio.sleep(0)
    # A generator's frame lies between the coroutine's and the leaf.
    sum(burn(0.06) for _ in range(1))


async def eager():
    burn(0.06)


def start(name):
    return asyncio.create_task(work(), name=name)


async def wait_for_it(task):
    await task


async def main():
    await start("direct")
    await asyncio.shield(start("shielded"))
    await asyncio.wait([start("waited")])

    task = start("watched")
    task.add_done_callback(set().discard)
    await task

    task = start("shared")
    await asyncio.gather(wait_for_it(task), wait_for_it(task))

    task = start("alone")
    while not task.done():
        await asyncio.sleep(0)

    if sys.version_info >= (3, 12):
        await asyncio.Task(eager(), loop=asyncio.get_running_loop(), name="eager", eager_start=True)


importlib.import_module(sys.argv[1]).run(main())
