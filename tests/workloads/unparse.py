"""Has the standard library parse, print and compare its own source, for ever."""

import argparse
import ast
import difflib
import inspect

source = inspect.getsource(argparse)
while True:
    list(difflib.unified_diff(source.splitlines(), ast.unparse(ast.parse(source)).splitlines()))
