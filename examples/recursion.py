"""Spends three quarters of its time in a recursion 500 deep, and a quarter in a flat loop."""

import sys
import time

DEPTH = 500


def foo(x: int) -> int:
    total = 0
    for i in range(300):
        total += i * i
    if x > 0:
        total += foo(x - 1)
    for i in range(300):
        total -= i * i
    return total


def flat(rounds: int) -> int:
    total = 0
    for _ in range(rounds):
        for i in range(300):
            total += i * i
    return total


def main(seconds: float) -> None:
    while time.process_time() < seconds:
        foo(DEPTH)
        flat(DEPTH * 2 // 3)


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 3.0)
