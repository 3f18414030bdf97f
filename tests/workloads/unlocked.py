"""One thread hashes with the GIL released while another holds it. Prints the time that each took."""

import hashlib
import json
import threading
from time import thread_time

from burning import burn


def hashing():
    data = bytes(1 << 22)
    while thread_time() < 0.4:
        hashlib.pbkdf2_hmac("sha256", data, b"", 20_000)
    times["hashing"] = thread_time()


def holding():
    times["holding"] = burn(0.4)


times = {}
threads = [threading.Thread(target=target) for target in (hashing, holding)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(json.dumps(times))
