"""Generators, coroutines and greenlets, each suspended beside another that is running.

Prints the time that each took. It is measured around `burn`, whose own figure lacks
what comes before its first reading of the clock, such as cold pages and collections.
"""

import asyncio
import json
from collections import Counter
from time import thread_time

from burning import burn
from greenlet import getcurrent, greenlet

ROUNDS = 60
SECONDS = 0.008
times = Counter()


def inner_generator():
    while True:
        start = thread_time()
        burn(SECONDS)
        yield thread_time() - start


def outer_generator():
    yield from inner_generator()


def first_consumer(generator):
    times["first_consumer"] += next(generator)


def second_consumer(generator):
    times["second_consumer"] += next(generator)


async def awaited():
    await asyncio.sleep(0)
    start = thread_time()
    burn(SECONDS)
    return thread_time() - start


async def first_task():
    for _ in range(ROUNDS):
        times["first_task"] += await awaited()


async def second_task():
    for _ in range(ROUNDS):
        times["second_task"] += await awaited()


async def both_tasks():
    await asyncio.gather(first_task(), second_task())


def green_work(name):
    start = thread_time()
    burn(SECONDS)
    times[name] += thread_time() - start
    getcurrent().parent.switch()


def first_greenlet():
    while True:
        green_work("first_greenlet")


def second_greenlet():
    while True:
        green_work("second_greenlet")


def start_deeper(green):
    sorted([green], key=greenlet.switch)


shared = outer_generator()
first, second = greenlet(first_greenlet), greenlet(second_greenlet)
start_deeper(second)
for _ in range(ROUNDS):
    first_consumer(shared)
    second_consumer(shared)
    first.switch()
    second.switch()
asyncio.run(both_tasks())
print(json.dumps(times))
