"""Takes each file of the standard library through `ast`, Pygments and `minidom`, for ever."""

import ast
import itertools
import os
from pathlib import Path
from xml.dom import minidom

from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

for path in itertools.cycle(sorted(Path(os.__file__).parent.glob("*.py"))):
    source = ast.unparse(ast.parse(path.read_bytes()))
    page = highlight(source, PythonLexer(), HtmlFormatter())
    minidom.parseString(page).toprettyxml()
