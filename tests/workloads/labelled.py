"""Work under the labels of `profilerd.labels`. The first argument names the scene, which prints what it has measured."""

import asyncio
import json
import sys
import threading
import time
from collections import Counter
from contextvars import ContextVar

from burning import burn

labels = ContextVar("profilerd.labels")
times = Counter()


def set_others(count):
    for number in range(int(count)):
        ContextVar(f"other{number}").set("secret=1")


def shared(tenant, seconds):
    times[tenant] += burn(seconds)


def tenants(seconds, others):
    """Two share one function in one event loop, and a third has no labels."""

    async def request(tenant, parts):
        if tenant != "[none]":
            labels.set(f"tenant={tenant}, plan=größe ☃")
        for _ in range(4):
            shared(tenant, parts * float(seconds) / 4)
            await asyncio.sleep(0)

    async def serve():
        await asyncio.gather(request("a", 1), request("b", 2), request("[none]", 0.25))

    set_others(others)
    asyncio.run(serve())


def greenlets():
    from greenlet import getcurrent, greenlet

    def first():
        labels.set("tenant=first")
        while True:
            burn(0.02)
            getcurrent().parent.switch()

    def second():
        labels.set("tenant=second")
        while True:
            burn(0.02)
            getcurrent().parent.switch()

    for each in [greenlet(first), greenlet(second)] * 5:
        each.switch()


def bad():
    """For ever."""

    def malformed():
        labels.set("tenant=a,junk")
        burn(0.02)

    def not_text():
        labels.set({"tenant": "a"})
        burn(0.02)

    def reserved():
        labels.set("tenant=a,state=mine,zone=mine,pid=1")
        burn(0.02)

    def huge():
        labels.set("tenant=a,long=" + "x" * 1_000_000)
        burn(0.02)

    def changing():
        for _ in range(500):
            labels.set(f"tenant=a,request={time.monotonic_ns()}")
            burn(0.0005)

    while True:
        for scene in [malformed, not_text, reserved, huge, changing]:
            scene()


def blocked():
    """Says so once a thread is about to wait for good. A line of input then has the main thread sleep."""

    def stuck():
        labels.set("tenant=stuck")
        print("ready", flush=True)
        threading.Event().wait()

    set_others(100)
    threading.Thread(target=stuck, daemon=True).start()
    input()
    labels.set("tenant=sleeper")
    time.sleep(0.3)


def forever(text, others=0):
    """A `{}` in the text is a number that keeps changing."""
    set_others(others)
    for number in range(sys.maxsize):
        if text:
            labels.set(text.format(number))
        for i in range(20_000):
            i * i


globals()[sys.argv[1]](*sys.argv[2:])
print(json.dumps(times))
