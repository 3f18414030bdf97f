"""Calls `note` by random ways that reuse frames' addresses, and prints each call's stack as the interpreter sees it.

With an argument, it waits for a line of input when it is 40 frames deep.
"""

import gc
import random
import signal
import sys
import threading

from greenlet import greenlet

stacks = []


def note(*_):
    frame, names = sys._getframe(), ""
    while frame:
        names, frame = f";{frame.f_code.co_name}{names}", frame.f_back
    stacks.append(names[1:])


def left(walker, depth):
    walker.step(depth)


def right(walker, depth):
    walker.step(depth)


def through_c(walker, depth):
    # Not `list`: without a GIL it holds a lock, and greenlet cannot switch under one.
    any(map(walker.step, [depth]))


class Made:
    def __init__(self, walker, depth):
        walker.step(depth)


def construct(walker, depth):
    Made(walker, depth)


def fail(walker, depth):
    walker.step(depth)
    raise KeyError


def catch(walker, depth):
    try:
        fail(walker, depth)
    except KeyError:
        note()


def fleeting(walker, depth):
    name, scope = f"made_{walker.random.randrange(4)}", {}
    exec(f"def {name}(walker, depth): walker.step(depth)", scope)
    scope.pop(name)(walker, depth)


def innermost():
    while True:
        try:
            yield
        except KeyError:
            pass
        note()


def returning():
    try:
        yield
    except KeyError:
        return


def outliving():
    while True:
        yield from returning()
        note()


class Delegate:
    def __await__(self):
        return self

    def __next__(self):
        note()

    def throw(self, *_):
        note()


def delegating(inner):
    yield from inner


async def awaiting(inner):
    await inner


def resume(walker, depth):
    walker.random.choice(walker.suspended).send(None)


def throw(walker, depth):
    walker.random.choice(walker.suspended).throw(KeyError())


def iterate(walker, depth):
    for _ in walker.suspended[0]:
        break


def other_greenlet(walker):
    while True:
        walker.random.choice([resume, throw])(walker, 0)
        walker.greenlet.parent.switch()


def switch(walker, depth):
    walker.greenlet.switch(walker)
    note()


WAYS = [left, right, through_c, construct, catch, fleeting, resume, throw, iterate, switch]


class Walker:
    def run(self, seed):
        self.random, self.greenlet = random.Random(seed), greenlet(other_greenlet)
        self.suspended = [delegating(innermost()), awaiting(awaiting(Delegate())), outliving()]
        self.suspended.append(delegating(delegating(delegating(delegating(self.suspended[0])))))
        for suspended in self.suspended:
            suspended.send(None)
        for _ in range(60):
            self.step(4)

    def step(self, depth):
        note()
        for _ in range(depth and 3):
            self.random.choice(WAYS)(self, depth - 1)


def descend(depth):
    if depth:
        descend(depth - 1)
        return note()
    if sys.argv[1:]:
        print(flush=True)
        input()
    thread = threading.Thread(target=Walker().run, args=[1])
    thread.start()
    Walker().run(2)
    thread.join()


# A pending signal or collection makes a specialised RESUME give up.
gc.set_threshold(50)
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
descend(40)
signal.setitimer(signal.ITIMER_REAL, 0)
print("\n".join(stacks), file=sys.stderr)
