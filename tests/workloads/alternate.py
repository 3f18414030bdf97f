"""alternate.py SECONDS: tiny calls that keep replacing each other, so that a torn read shows."""

import sys
from time import thread_time


def a2(x):
    return x + 1


def a1(x):
    return a2(x)


def b2(x, y=1, z=2):
    return x + y + z


def b1(x):
    padding = other_padding = x
    return b2(padding, other_padding)


def c2(x):
    return x


def c_generator():
    for i in range(3):
        yield c2(i)


def c1():
    for _ in c_generator():
        pass
    return sum(c_generator())


def d2():
    return 1


class D:
    def __init__(self):
        self.value = d2()


def d1():
    return D()


def e2(x):
    return -x


def e_key(x):
    return e2(x)


def e1():
    return sorted((1, 2, 3), key=e_key)


def alternate(seconds):
    while thread_time() < seconds:
        for i in range(2_000):
            a1(i)
            b1(i)
            c1()
            d1()
            e1()


alternate(float(sys.argv[1]))
