"""What the Python workloads share."""

from time import thread_time


def burn(seconds):
    """Returns the CPU time that it took."""
    start = thread_time()
    while (used := thread_time() - start) < seconds:
        for i in range(2_000):
            i * i
    return used
