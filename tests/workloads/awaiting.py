"""awaiting.py asyncio|uvloop|greenlet SECONDS: clients whose requests are new tasks. Prints each kind's time."""

import asyncio
import heapq
import itertools
import json
import random
import sys
import time

CLIENTS = 10
SECONDS = float(sys.argv[2])
spent = {"brief": 0.0, "slow": 0.0}


async def brief():
    start = time.monotonic()
    await asyncio.sleep(random.uniform(0.005, 0.015))
    spent["brief"] += time.monotonic() - start


async def slow():
    start = time.monotonic()
    await asyncio.sleep(random.uniform(0.01, 0.05))
    spent["slow"] += time.monotonic() - start


async def client(end):
    while time.monotonic() < end:
        await asyncio.create_task(brief())
        await asyncio.create_task(slow())


async def main():
    await asyncio.gather(*[client(time.monotonic() + SECONDS) for _ in range(CLIENTS)])


def greenlets():
    from greenlet import getcurrent, greenlet

    hub, timers, serial, kept = getcurrent(), [], itertools.count(), []

    def sleep(name, low, high):
        start = time.monotonic()
        heapq.heappush(timers, (start + random.uniform(low, high), next(serial), getcurrent()))
        # Collections then move young greenlets to the older generations.
        kept.extend([] for _ in range(100))
        hub.switch()
        spent[name] += time.monotonic() - start

    def brief():
        sleep("brief", 0.005, 0.015)
        return slow

    def slow():
        sleep("slow", 0.01, 0.05)
        return brief

    end = time.monotonic() + SECONDS
    for _ in range(CLIENTS):
        greenlet(brief).switch()
    while timers:
        due, _, sleeper = heapq.heappop(timers)
        time.sleep(max(0, due - time.monotonic()))
        following = sleeper.switch()
        if time.monotonic() < end:
            greenlet(following).switch()


if sys.argv[1] == "greenlet":
    greenlets()
elif sys.argv[1] == "uvloop":
    import uvloop

    uvloop.run(main())
else:
    asyncio.run(main())
print(json.dumps(spent))
