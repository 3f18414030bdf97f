"""drive.py MODULE: calls each function of a compiled module for a while."""

import importlib
import sys
from time import thread_time

from burning import burn

module = importlib.import_module(sys.argv[1])
assert module.__file__.endswith(".so")


def repeat(call):
    end = thread_time() + 0.08
    while thread_time() < end:
        call()


def callback():
    burn(0.4)


def cython(n):
    k = module.K()
    repeat(lambda: module.do_it(n))
    repeat(lambda: module.both(n, 1))
    repeat(lambda: k.method(n))
    repeat(lambda: k.both_method(n))
    repeat(lambda: k[n])
    repeat(lambda: list(k.items(n)))
    repeat(lambda: module.Plain().method(n))
    repeat(module.outer(n))
    repeat(lambda: list(module.generate(n)))
    repeat(lambda: module.fused(1.0, n))
    repeat(lambda: module.without_gil(n))
    if hasattr(module, "größe"):
        repeat(lambda: module.größe(n))
    module.relay(callback)


def mypyc(n):
    k = module.K(1)
    repeat(lambda: module.do_it(n))
    repeat(lambda: module.K(n))
    repeat(lambda: k.method(n))
    repeat(lambda: list(k.items(n)))
    repeat(module.outer(n))
    repeat(lambda: list(module.generate(n)))


cython(1_000_000) if sys.argv[1] == "shapes" else mypyc(10_000)
