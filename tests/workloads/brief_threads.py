"""Threads that live for a fifth of a second, one after the other. Prints each one's name by its id."""

import json
import threading

from burning import burn

names = {}
for index in range(4):
    thread = threading.Thread(target=burn, args=[0.2], name=f"job-{index}")
    thread.start()
    thread.join()
    names[thread.native_id] = thread.name
print(json.dumps(names))
