"""Runs a recursion for 8 seconds, which is long enough for GraalPy to compile it."""

import time


def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def main():
    start = time.monotonic()
    while time.monotonic() - start < 8:
        fib(24)


main()
