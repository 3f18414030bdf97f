"""Builds mypyc modules in which `profctl trace` sees every operation.

    python mypyc_trace.py MODULE.py...      like `mypyc MODULE.py...`
    from mypyc_trace import mypycify        in setup.py, before anything imports mypy

Each operation that has a line gets one `nop` to probe, and a record in a section that is not loaded.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib import machinery
from typing import Any

SECTION = ".profilerd_operations"
RECORD_VERSION = 1


def import_mypy_from_source() -> None:
    """The wheel is itself compiled, and compiled classes cannot be wrapped."""
    if "mypy" in sys.modules or "mypyc" in sys.modules:
        raise ImportError("import mypyc_trace before mypy or mypyc")
    specs = [importlib.util.find_spec(package) for package in ("mypy", "mypyc")]
    roots = [root for spec in specs if spec for root in spec.submodule_search_locations or []]
    source_first = machinery.FileFinder.path_hook(
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    )

    def hook(path: str) -> Any:
        if not any(path in (root, os.path.dirname(root)) or path.startswith(root + os.sep) for root in roots):
            raise ImportError
        return source_first(path)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.clear()


def detail(op: Any) -> str:
    if hasattr(op, "fn"):
        return str(op.fn.shortname)
    names = (getattr(op, field, None) for field in ("function_name", "method", "attr"))
    return next((name for name in names if isinstance(name, str)), "")


def marker(line: int, texts: list[str]) -> str:
    """Texts go as numbers, so that neither C nor the assembler reads anything into them."""
    data = ",".join(str(byte) for text in texts for byte in text.encode() + b"\0")
    record = f".byte {RECORD_VERSION}; .quad 990b; .long {line}; .byte {data}"
    # `inline` keeps the compiler from counting the record as code when it decides what to inline.
    return f'__asm__ __inline __volatile__("990: nop; .pushsection {SECTION}; {record}; .popsection");'


def mark_operations() -> None:
    emitfunc: Any = importlib.import_module("mypyc.codegen.emitfunc")
    generate, current = emitfunc.generate_native_function, [""]

    def generate_marked(function: Any, *arguments: Any, **options: Any) -> None:
        is_generated = function.traceback_name not in (None, function.name)
        current[0] = function.traceback_name if is_generated else function.decl.shortname
        generate(function, *arguments, **options)

    def marked(visit: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def visit_marked(visitor: Any, op: Any) -> None:
            if op.line > 0:
                visitor.emit_line(
                    marker(op.line, [visitor.module_name, current[0], type(op).__name__, detail(op)])
                )
            visit(visitor, op)

        return visit_marked

    emitfunc.generate_native_function = generate_marked
    for name, visit in list(vars(emitfunc.FunctionEmitterVisitor).items()):
        if name.startswith("visit_"):
            setattr(emitfunc.FunctionEmitterVisitor, name, marked(visit))


import_mypy_from_source()
mark_operations()
mypycify = importlib.import_module("mypyc.build").mypycify

if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    setup = importlib.import_module("setuptools").setup
    modules = mypycify(sys.argv[1:], opt_level=os.environ.get("MYPYC_OPT_LEVEL", "3"))
    setup(name="mypyc_output", ext_modules=modules, py_modules=[], script_args=["build_ext", "--inplace"])
