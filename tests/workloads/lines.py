"""Burns CPU from awkward lines, on a second thread, and prints the time that CPython charges to each."""

import json
import sys
import threading

from burning import burn

SOURCE = """
def awkward():
    total = max(
        charge(0.4),
        charge(
            0.2
        ),
    )
    while total < 3 and charge(0.12):
        total += 1
%s
    try:
        raise ValueError
    except ValueError:
        charge(0.6)
    finally:
        charge(0.2)
""" % ("\n" * 300)
times = {}


def charge(seconds):
    frame = sys._getframe(1)
    line = frame.f_lineno
    if sys.version_info >= (3, 10):
        assert [line] == [at for start, end, at in frame.f_code.co_lines() if start <= frame.f_lasti < end]
    times[line] = times.get(line, 0) + burn(seconds)
    return 1


scope = {"charge": charge}
exec(compile(SOURCE, "awkward.py", "exec"), scope)
thread = threading.Thread(target=scope["awkward"])
thread.start()
thread.join()
print(json.dumps(times))
