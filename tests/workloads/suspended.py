"""suspended.py tasks|greenlets IDLE [plain]: waits in every way that there is, beside IDLE that are alike.

`plain` leaves out the tasks that CPython's own tools refuse.
"""

import asyncio
import contextvars
import gc
import sys
import time

labels = contextvars.ContextVar("profilerd.labels")


async def idle(event):
    await event.wait()


async def stuck_handler():
    await asyncio.Event().wait()


async def rows():
    yield await asyncio.sleep(600)


async def streams():
    async for _ in rows():
        pass


class Query:
    async def run(self):
        await asyncio.sleep(600)

    def __await__(self):
        yield from self.run().__await__()


async def queries():
    await Query()


async def part():
    await asyncio.sleep(600)


async def fans_out():
    await asyncio.gather(asyncio.create_task(part(), name="part"))


async def member():
    labels.set("tenant=a")
    await asyncio.sleep(600)


async def groups():
    async with asyncio.TaskGroup() as group:
        group.create_task(member(), name="member")


async def circles(tasks, other):
    await tasks[other]


async def in_python():
    await asyncio.sleep(600)


async def main(count):
    event, tasks = asyncio.Event(), {}
    for function in (stuck_handler, streams, queries, fans_out, groups):
        tasks[function.__name__] = asyncio.create_task(function(), name=function.__name__)
    if "plain" not in sys.argv:
        tasks["a"] = asyncio.create_task(circles(tasks, "b"), name="a")
        tasks["b"] = asyncio.create_task(circles(tasks, "a"), name="b")
        tasks["python"] = asyncio.tasks._PyTask(in_python(), name="python")
    idlers = [asyncio.create_task(idle(event)) for _ in range(count)]
    await asyncio.sleep(0.01)
    say_and_sleep(len(idlers))


def say_and_sleep(count):
    print(count, flush=True)
    time.sleep(600)


def pause(hub):
    hub.switch()


def idles(hub):
    pause(hub)


def sorts(hub):
    labels.set("tenant=b")
    sorted([1], key=lambda _: pause(hub))


def greenlets(count):
    from greenlet import getcurrent, greenlet

    kept = [greenlet(idles) for _ in range(count)] + [greenlet(sorts), greenlet(len)]
    for index, one in enumerate(kept[:-1]):
        one.switch(getcurrent())
        if index == count // 2:
            gc.freeze()
    say_and_sleep(count)


if sys.argv[1] == "tasks":
    gc.disable()
    asyncio.run(main(int(sys.argv[2])))
else:
    greenlets(int(sys.argv[2]))
