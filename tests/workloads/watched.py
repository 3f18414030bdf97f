"""Defines, calls and frees a few functions at a time: plainly, under a tracer and under a profiler.

Their names begin with `watched_`. It prints the calls that the profiler was told of, by name.
"""

import collections
import gc
import json
import sys

PRELUDE = """
import dis, marshal, traceback, types
def helper(): pass
def attempt(function, *arguments):
    try: function(*arguments)
    except (KeyError, StopIteration, StopAsyncIteration): pass
class Pause:
    def __await__(self): yield
"""
CASES = [
    """
def watched_recursion_X(depth): return depth and watched_recursion_X(depth - 1)
def watched_empty_X(): pass
def twin(): pass
def watched_loop_X(rounds):
    while True:
        rounds -= 1
        if not rounds: break
def run():
    watched_recursion_X(3); watched_empty_X(); twin(); watched_loop_X(5)
    attempt(watched_empty_X); list(map(watched_recursion_X, [0, 1]))
""",
    """
def watched_cells_X(value): return lambda: value
def outer(value):
    def watched_closure_X(): return value
    return watched_closure_X
def watched_init_X(self): pass
def watched_getter_X(self): pass
class Thing: __init__, size = watched_init_X, property(watched_getter_X)
def run(): watched_cells_X(1)(); outer(1)(); Thing().size
""",
    """
def look(code): hash(code); code.co_code; code.co_consts; marshal.dumps(code); list(dis.get_instructions(code))
def watched_vain_X():
    code = sys._getframe().f_code
    hash(code); code.co_code; code.co_consts; marshal.dumps(code); look(code)
    raise KeyError
def watched_vain_generator_X():
    code = sys._getframe().f_code
    for _ in range(2):
        hash(code); code.co_code; code.co_consts; marshal.dumps(code)
        yield
def run():
    look(watched_vain_X.__code__); list(watched_vain_generator_X())
    try: watched_vain_X()
    except KeyError: traceback.format_exc()
""",
    """
def watched_generator_X():
    for _ in range(3):
        try: yield helper(); helper(); yield
        except KeyError: helper()
def watched_delegate_X():
    try: yield from (each for each in range(2))
    except KeyError: yield
def run():
    list(watched_generator_X()); list(watched_delegate_X())
    for each in watched_generator_X(): pass
    for make in (watched_generator_X, watched_delegate_X):
        thrown = make(); next(thrown); thrown.throw(KeyError()); list(thrown)
        attempt(make().throw, KeyError())
""",
    """
async def watched_coroutine_X():
    for _ in range(2): await Pause(); await Pause(); helper(); await Pause(); await Pause(); await Pause()
async def watched_stream_X(): yield await Pause(); yield
async def main():
    await watched_coroutine_X()
    async for _ in watched_stream_X(): pass
def run():
    list(main().__await__())
    cancelled = watched_coroutine_X(); cancelled.send(None); attempt(cancelled.throw, KeyError())
""",
    """
def watched_interrupted_X(): pass
def watched_interrupted_generator_X():
    try:
        while True: yield [[] for _ in range(3)]
    finally: helper()
def run():
    gc.set_threshold(1)
    for _ in zip(range(3), watched_interrupted_generator_X()): watched_interrupted_X(*[[]][1:])
    gc.set_threshold(700)
""",
    """
def watched_toggling_X(): sys.settrace(None if sys.gettrace() else lambda *_: None)
def watched_toggling_generator_X():
    for _ in range(2): sys.settrace(None if sys.gettrace() else lambda *_: None); yield
def run(): watched_toggling_X(); watched_toggling_X(); list(watched_toggling_generator_X())
""",
    """
def plain(): pass
names = {name: 'watched_renamed_X' for name in ['co_name', 'co_qualname'] if hasattr(plain.__code__, name)}
renamed = plain.__code__.replace(**names)
copies = [types.FunctionType(code, {}) for code in (renamed, marshal.loads(marshal.dumps(renamed)))]
def run():
    for copy in copies: copy()
""",
]
ROUNDS = 12


def run_all(suffix):
    for case in CASES:
        names = {"sys": sys, "gc": gc}
        exec(PRELUDE + case.replace("_X", suffix), names)
        for _ in range(ROUNDS):
            names["run"]()
        names.clear()
        gc.collect()


def trace(frame, event, argument):
    return trace


def profile(frame, event, argument):
    if event == "call" and frame.f_code.co_name.startswith("watched_"):
        calls[frame.f_code.co_name[: -len("_profiled")]] += 1


calls = collections.Counter()
run_all("_plain")
sys.settrace(trace)
run_all("_traced")
sys.settrace(None)
sys.setprofile(profile)
run_all("_profiled")
sys.setprofile(None)
print(json.dumps(calls), file=sys.stderr)
