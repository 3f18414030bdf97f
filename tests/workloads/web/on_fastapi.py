"""Handlers that compute, await and block, behind middleware and dependencies that take time too."""

import asyncio

import clock
from fastapi import Depends, FastAPI


async def session():
    await asyncio.sleep(0.01)


def user():
    clock.compute(0.003)


app = FastAPI(dependencies=[Depends(session), Depends(user)])


@app.middleware("http")
async def audit(request, call_next):
    clock.compute(0.002)
    return await call_next(request)


@app.get("/computes")
async def computes():
    with clock.timed("computes"):
        clock.compute()


@app.get("/awaits")
async def awaits():
    with clock.timed("awaits"):
        await asyncio.gather(*(asyncio.sleep(0.3) for _ in range(3)))


@app.get("/blocks")
@clock.decorate
def blocks():
    with clock.timed("blocks"):
        clock.block()


@app.get("/clock")
async def times():
    return clock.take()
