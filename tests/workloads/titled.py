"""titled.py TITLE...: forks a process for each title, which works until the input ends."""

import os
import select
import sys

from burning import burn
from setproctitle import setproctitle

for title in sys.argv[1:]:
    if not os.fork():
        setproctitle(title)
        os.write(1, b"%d\n" % os.getpid())
        while not select.select([0], [], [], 0.02)[0]:
            burn(0.005)
        os._exit(0)
for _ in sys.argv[1:]:
    os.wait()
