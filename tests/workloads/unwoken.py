"""Tasks that nothing will wake, in a forked child and in a closed loop, and one whose maker has ended."""

import asyncio
import os
import threading
import time


async def inherited():
    await asyncio.sleep(0.1)


async def left_over():
    await asyncio.sleep(600)


async def moved():
    await asyncio.sleep(1)


async def childs_own():
    await asyncio.sleep(1)


def be_child():
    time.sleep(1)
    threading.Thread(target=lambda: (asyncio.run(childs_own()), os._exit(0))).start()
    time.sleep(600)


async def forks():
    task = asyncio.create_task(inherited())
    await asyncio.sleep(0)
    if os.fork() == 0:
        be_child()
    await task


loop, tasks = asyncio.new_event_loop(), []
maker = threading.Thread(target=lambda: tasks.append(loop.create_task(moved())))
maker.start()
maker.join()
loop.run_until_complete(tasks[0])
tasks.append(loop.create_task(left_over()))
loop.run_until_complete(forks())
loop.close()
os.wait()
os._exit(0)
