"""Calls its own services: one in threads, and one in asyncio."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import clock
import grpc

LOCAL = [("grpc.enable_http_proxy", 0)]


class Threads:
    def One(self, request, context):
        clock.compute()
        return b""

    def Many(self, request, context):
        clock.compute()
        yield b""


class Tasks:
    async def One(self, request, context):
        clock.compute()
        return b""

    async def Many(self, request, context):
        clock.compute()
        yield b""


def listen(server, service):
    methods = {
        "One": grpc.unary_unary_rpc_method_handler(service.One),
        "Many": grpc.unary_stream_rpc_method_handler(service.Many),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Shop", methods)])
    return server.add_insecure_port("127.0.0.1:0")


async def main():
    threads, tasks = grpc.server(ThreadPoolExecutor(2)), grpc.aio.server()
    ports = [listen(threads, Threads()), listen(tasks, Tasks())]
    threads.start()
    await tasks.start()
    for port in ports:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", LOCAL) as channel:
            for _ in range(20):
                await channel.unary_unary("/Shop/One")(b"")
                async for _ in channel.unary_stream("/Shop/Many")(b""):
                    pass
    threads.stop(None).wait()
    await tasks.stop(None)


asyncio.run(main())
