"""copy_and_unparse.py DEPTH [cprofile]: prints the seconds that millions of short calls take, beneath so many frames."""

import argparse
import ast
import copy
import cProfile
import difflib
import inspect
import sys
import time

trees = [ast.parse(inspect.getsource(module)) for module in (argparse, difflib, inspect)]
# 3.8 has no `unparse`.
unparse = getattr(ast, "unparse", ast.dump)


def work(depth):
    if depth:
        return work(depth - 1)
    for tree in trees * 3:
        unparse(copy.deepcopy(tree))


sys.setrecursionlimit(10_000)
start = time.perf_counter()
if sys.argv[2:]:
    cProfile.Profile().runcall(work, int(sys.argv[1]))
else:
    work(int(sys.argv[1]))
print(time.perf_counter() - start, file=sys.stderr)
