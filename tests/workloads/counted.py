"""counted.py [FILE]: calls of every kind, and a library's. With FILE, under cProfile, which writes there."""

import cProfile
import difflib
import sys


def recurse(depth):
    return depth and recurse(depth - 1) + 1


def ping(depth):
    return depth and pong(depth - 1)


def pong(depth):
    return ping(depth)


def fail(depth):
    if depth:
        fail(depth - 1)
    raise ValueError


def numbers(count):
    try:
        yield from range(count)
    except KeyError:
        yield -1


def delegate():
    yield from numbers(3)


class Pause:
    def __await__(self):
        yield


async def inner():
    await Pause()
    return recurse(2)


async def outer():
    return await inner() + await inner()


class Thing:
    def __init__(self, size):
        self.known = size

    @property
    def size(self):
        return self.known


def key(thing):
    return thing.size


def work():
    recurse(500)
    ping(20)
    for _ in range(100):
        try:
            fail(3)
        except ValueError:
            pass
        sum(delegate())
        thrown = numbers(5)
        next(thrown)
        thrown.throw(KeyError())
        list(thrown)
        list(outer().__await__())
        sorted(map(Thing, range(5)), key=key)
    lines = [f"line {index * 7 % 31} of {index % 5}\n" for index in range(40)]
    list(difflib.ndiff(lines, [line.replace("3", "8") for line in lines]))


if sys.argv[1:]:
    profile = cProfile.Profile()
    profile.enable()
    work()
    profile.disable()
    profile.dump_stats(sys.argv[1])
else:
    work()
