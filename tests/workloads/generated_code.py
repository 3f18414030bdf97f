"""Runs ever-new functions, called 40 deep, for ever."""

import itertools

for k in itertools.count():
    calls = "".join(f"def g{k}_{i}(): return g{k}_{i + 1}()\n" for i in range(40))
    source = f"{calls}def g{k}_40(): sum(i for i in range(60_000))\ng{k}_0()"
    exec(compile(source, f"<gen {k}>", "exec"), {})
