"""Generators, coroutines and greenlets, each suspended beside another that is running."""

import asyncio

from burning import burn
from greenlet import getcurrent, greenlet

ROUNDS = 20
SECONDS = 0.008


def inner_generator():
    while True:
        burn(SECONDS)
        yield


def outer_generator():
    yield from inner_generator()


def first_consumer(generator):
    next(generator)


def second_consumer(generator):
    next(generator)


async def awaited():
    await asyncio.sleep(0)
    burn(SECONDS)


async def first_task():
    for _ in range(ROUNDS):
        await awaited()


async def second_task():
    for _ in range(ROUNDS):
        await awaited()


async def both_tasks():
    await asyncio.gather(first_task(), second_task())


def green_work():
    burn(SECONDS)
    getcurrent().parent.switch()


def first_greenlet():
    while True:
        green_work()


def second_greenlet():
    while True:
        green_work()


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
