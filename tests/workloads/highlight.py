"""highlight.py SECONDS: Pygments over the standard library, for that much CPU time."""

import itertools
import os
import sys
from pathlib import Path
from time import thread_time

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

for path in itertools.cycle(sorted(Path(os.__file__).parent.rglob("*.py"))):
    highlight(path.read_text(errors="replace"), PythonLexer(), HtmlFormatter())
    if thread_time() > float(sys.argv[1]):
        break
