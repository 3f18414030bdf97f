"""spawning.py METHOD [SECRET]: has a process of `multiprocessing` work. Prints its pid."""

import multiprocessing
import sys

from burning import burn

if __name__ == "__main__":
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=burn, args=[0.3])
    worker.start()
    worker.join()
    print(worker.pid)
