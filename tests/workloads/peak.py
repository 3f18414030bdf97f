"""peak.py OUTPUT COMMAND...: runs it, and prints its seconds, its peak memory in KiB and its exit status.

An OUTPUT of screen:WORD gives it a terminal, and presses q once the word has been shown."""

import os
import sys
import termios
import time

output, *command = sys.argv[1:]
word = output.removeprefix("screen:") if output.startswith("screen:") else None
start = time.monotonic()
pid, terminal = os.forkpty() if word else (os.fork(), None)
if pid == 0:
    if word:
        termios.tcsetwinsize(1, (30, 110))
    else:
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.execv(command[0], command)

shown_at = None
if word:
    screen = b""
    while word.encode() not in screen:
        screen += os.read(terminal, 1 << 16)
    shown_at = time.monotonic()
    os.write(terminal, b"q")
_, status, usage = os.wait4(pid, 0)
print((shown_at or time.monotonic()) - start, usage.ru_maxrss, status)
