"""What the Python workloads share."""

from time import thread_time


def burn(seconds):
    end = thread_time() + seconds
    while thread_time() < end:
        for i in range(2_000):
            i * i
