"""A handler in the thread pool, a coroutine and a class."""

import clock
from starlette.applications import Starlette
from starlette.endpoints import HTTPEndpoint
from starlette.responses import Response
from starlette.routing import Route


def answer():
    clock.compute()
    return Response()


def plain(request):
    return answer()


async def coroutine(request):
    return answer()


class Page(HTTPEndpoint):
    async def get(self, request):
        return answer()


app = Starlette(routes=[Route("/plain", plain), Route("/coroutine", coroutine), Route("/page", Page)])
