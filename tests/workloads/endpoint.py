"""endpoint.py [cprofile]: answers requests as a web endpoint might, and prints the median seconds that one took.

One request in ten calls `audit`.
"""

import cProfile
import dataclasses
import decimal
import html
import json
import statistics
import string
import sys
import time
import urllib.parse

REQUESTS = 100
ROW = string.Template("<tr><td>$name</td><td>$price</td><td><a href='$link'>more</a></td></tr>")
BODY = json.dumps(
    [{"name": f"<item {index}>", "cents": index * 37, "tags": ["a b", "c"]} for index in range(200)]
)


@dataclasses.dataclass
class Item:
    name: str
    cents: int
    tags: list

    @property
    def price(self):
        return decimal.Decimal(self.cents) / 100

    def row(self):
        link = urllib.parse.urljoin(
            "https://shop.example/items/", "?" + urllib.parse.urlencode({"tag": self.tags}, True)
        )
        return ROW.substitute(name=html.escape(self.name), price=self.price, link=link)


def audit(items):
    return len(items)


def endpoint(number):
    items = sorted((Item(**fields) for fields in json.loads(BODY)), key=lambda item: item.price)
    if number % 10 == 0:
        audit(items)
    page = "".join(item.row() for item in items)
    return json.dumps({"page": page, "items": [dataclasses.asdict(item) for item in items]}, indent=1)


def timed(number):
    start = time.perf_counter()
    endpoint(number)
    return time.perf_counter() - start


if sys.argv[1:]:
    profile = cProfile.Profile()
    profile.enable()
print(statistics.median(map(timed, range(REQUESTS))), file=sys.stderr)
