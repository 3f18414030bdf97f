"""Every kind of mypyc function."""

from __future__ import annotations

from collections.abc import Callable, Iterator


def leaf(n: int) -> int:
    total = 0
    for i in range(n):
        total = (total * 31 + len(str(i))) % 1_000_003
    return total


def do_it(n: int) -> int:
    return leaf(n) + 1  # do_it


class K:
    def __init__(self, n: int) -> None:
        self.size = leaf(n) + 1  # K.__init__

    def method(self, n: int) -> int:
        return leaf(n) + 1  # K.method

    def items(self, n: int) -> Iterator[int]:
        yield leaf(n) + 1  # K.items


def outer(n: int) -> Callable[[], int]:
    def inner_one() -> int:
        return leaf(n) + 1  # outer.<locals>.inner_one

    return inner_one


def generate(n: int) -> Iterator[int]:
    yield leaf(n) + 1  # generate
