"""Once a line comes, forks two branches. Each has an orphan that works and exits, and a child that stays.

Prints each process's role and pid, and ends with the input.
"""

import os
import sys

from burning import burn


def say(role):
    os.write(1, f"{role} {os.getpid()}\n".encode())


def fork(task, *arguments):
    pid = os.fork()
    if not pid:
        task(*arguments)
        os._exit(0)
    return pid


def stay(role):
    burn(0.1)
    say(role)
    sys.stdin.read()


def orphan(role):
    burn(0.1)
    say(role)


def branch(side):
    os.waitpid(fork(fork, orphan, f"{side}-orphan"), 0)
    fork(stay, f"{side}-child")
    stay(side)


sys.stdin.readline()
fork(branch, "left")
fork(branch, "right")
sys.stdin.read()
