"""chain.py DEPTH: spins for ever below DEPTH distinct functions."""

import sys

depth = int(sys.argv[1])
source = "def f0():\n    while True:\n        for i in range(10_000):\n            i * i\n"
source += "".join(f"def f{level}():\n    f{level - 1}()\n" for level in range(1, depth))
sys.setrecursionlimit(100_000)
exec(compile(f"{source}f{depth - 1}()", "links.py", "exec"))
