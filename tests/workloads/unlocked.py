"""One thread hashes with the GIL released while another holds it."""

import hashlib
import threading
from time import thread_time

from burning import burn


def hashing():
    data = bytes(1 << 22)
    while thread_time() < 0.4:
        hashlib.pbkdf2_hmac("sha256", data, b"", 20_000)


def holding():
    burn(0.4)


threads = [threading.Thread(target=target) for target in (hashing, holding)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
