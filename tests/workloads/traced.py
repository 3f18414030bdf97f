"""For each line of input, two requests that ddtrace traces. Prints their ids and their CPU time."""

import json
import sys

from burning import burn
from ddtrace.trace import tracer


def slow():
    return burn(0.4)


def quick():
    return burn(0.1)


print("ready", flush=True)
for _ in sys.stdin:
    requests = {}
    for handler in [slow, quick]:
        with tracer.trace("request") as span:
            requests[handler.__name__] = [f"{span.trace_id:032x}", handler()]
    print(json.dumps(requests), flush=True)
