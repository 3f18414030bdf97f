"""on_aiohttp.py PORT: a coroutine and a class, behind middleware."""

import sys

import clock
from aiohttp import web


@web.middleware
async def audit_middleware(request, handler):
    return await handler(request)


async def coroutine(request):
    clock.compute()
    return web.Response()


class Page(web.View):
    async def get(self):
        clock.compute()
        return web.Response()


app = web.Application(middlewares=[audit_middleware])
app.add_routes([web.get("/coroutine", coroutine), web.view("/page", Page)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None)
