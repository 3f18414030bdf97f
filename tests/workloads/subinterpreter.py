"""`enter` spends its time in another interpreter."""

CODE = """
from time import thread_time
def inner():
    end = thread_time() + 0.15
    while thread_time() < end:
        for _ in range(20_000):
            pass
inner()
"""
try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters


def enter():
    interpreter = interpreters.create()
    interpreters.run_string(interpreter, CODE)
    interpreters.destroy(interpreter)


enter()
