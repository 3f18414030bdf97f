"""wheels.py lxml|pandas|numpy|mypy [SECONDS]: ordinary work for a published package."""

import io
import os
import sys
from time import thread_time

SECONDS = float(sys.argv[2]) if sys.argv[2:] else 4


def lxml():
    from lxml import etree

    while thread_time() < SECONDS:
        root = etree.Element("root")
        for index in range(2_000):
            etree.SubElement(root, "item", id=str(index)).text = f"text {index}"
        tree = etree.fromstring(etree.tostring(root))
        sum(len(item.text) + len(item.get("id")) for item in tree.iter("item"))
        tree.xpath("//item[@id='7']")


def pandas():
    import pandas

    text = "key,day,value\n" + "".join(f"k{i % 997},2026-01-{i % 28 + 1:02},{i}\n" for i in range(50_000))
    while thread_time() < SECONDS:
        frame = pandas.read_csv(io.StringIO(text), parse_dates=["day"])
        frame.groupby("key")["value"].agg(["sum", "median"])
        frame["key"].str.upper().value_counts()
        frame["value"].rolling(50).max()


def numpy():
    import numpy

    random = numpy.random.default_rng(1)
    while thread_time() < SECONDS:
        matrix = random.normal(size=(300, 300))
        numpy.fft.fft2(numpy.sort(matrix @ matrix))
        numpy.linalg.inv(numpy.exp(matrix))
        random.permutation(50_000)


def mypy():
    from mypy import api

    while thread_time() < SECONDS:
        assert api.run(["--cache-dir=/dev/null", "--strict", __file__])[2] == 1


globals()[sys.argv[1]]()
# The interpreter's own clean-up runs under no Python frame.
os._exit(0)
