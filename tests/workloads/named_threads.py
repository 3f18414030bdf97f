"""named_threads.py [fork]: threads of many kinds, which work until a line comes. Prints each one's name by its id.

The line renames one of them. They end with the input.
"""

import json
import os
import sys
import threading

from burning import burn

if sys.argv[1:] == ["fork"] and os.fork():
    sys.exit(os.wait()[1])


class Crowded(threading.Thread):
    """So many attributes that it gets a dictionary of its own."""

    def __init__(self, **options):
        for index in range(300):
            setattr(self, f"field_{index}", "secret")
        super().__init__(**options)


def work():
    burn(0.01)
    ready.wait()
    while not done.wait(0.02):
        burn(0.002)


ready, done = threading.Barrier(6), threading.Event()
threads = [
    threading.Thread(target=work),
    threading.Thread(target=work, name="a-name-of-far-more-than-fifteen-bytes"),
    threading.Thread(target=work, name="поток 𠀀"),
    threading.Thread(target=work, name="with-a-dict"),
    Crowded(target=work, name="crowded"),
]
vars(threads[3])
for thread in threads:
    thread.start()
ready.wait()
names = {thread.native_id: thread.name for thread in threads}
print(json.dumps({threading.get_native_id(): "MainThread", **names}), flush=True)
for line in sys.stdin:
    threads[1].name = line.strip()
done.set()
