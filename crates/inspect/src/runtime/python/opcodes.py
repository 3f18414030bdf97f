"""For the tests in opcodes.rs. `table` prints this interpreter's table of opcodes, and `calls` the calls of its library."""

import dis
import glob
import json
import opcode
import os
import sys
import types

MINOR = sys.version_info.minor
CALLS = ["CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD"]
OPERANDS_LEFT = {**dict.fromkeys(CALLS, 1), "PRECALL": 2}
JUMPS = ["JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"]
ENDS = ["RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "INTERPRETER_EXIT", *JUMPS]
# These take the place of another opcode, or are none.
UNKNOWN = ["CACHE", "RESERVED", "ENTER_EXECUTOR", "TRACE_RECORD"]
# The compiler only bounds these. In 3.8 the depth in a `finally` depends on how it was entered, and this is the usual way's.
TRUE_EFFECTS = {
    "RETURN_GENERATOR": 1,
    "GEN_START": 0,
    "BEGIN_FINALLY": 1,
    "END_FINALLY": -1,
    "POP_FINALLY": -1,
    "WITH_CLEANUP_START": 1,
    "WITH_CLEANUP_FINISH": -2,
    "EXTENDED_ARG": 0,
    "NOP": 0,
}
MEASURES = {
    "WHOLE": lambda argument: argument,
    "BYTES": lambda argument: argument % 256 + argument // 256,
    **{str(mask): lambda argument, mask=mask: bin(argument & mask).count("1") for mask in (1, 4, 15)},
}


def effect(name, argument, jump=False):
    if name in TRUE_EFFECTS:
        return TRUE_EFFECTS[name]
    number = dis.opmap[name]
    return dis.stack_effect(
        number, argument if number >= dis.HAVE_ARGUMENT or MINOR > 12 else None, jump=jump
    )


def is_jump(name):
    return dis.opmap[name] in dis.hasjabs + dis.hasjrel and name not in ("END_ASYNC_FOR", "CALL_FINALLY")


def shape(name):
    base, arguments = (1, [2, 3]) if name == "BUILD_SLICE" else (effect(name, 0), [*range(16), 0x203])
    counted, each = next(
        (counted, each)
        for counted, measure in MEASURES.items()
        for each in (0, 1, -1, -2)
        if all(effect(name, argument) == base + each * measure(argument) for argument in arguments)
    )
    caches = getattr(opcode, "_inline_cache_entries", {})
    caches = caches[dis.opmap[name]] if isinstance(caches, list) else caches.get(name, 0)
    jumps = "jumps_to" if dis.opmap[name] in dis.hasjabs else "jumps"
    parts = [
        f"pushes({base})",
        each and f"each({each}, {counted})",
        is_jump(name) and "BACKWARD" not in name and f"{jumps}({effect(name, 0, jump=True)})",
        name in ENDS and "ends()",
        name in OPERANDS_LEFT and f"calls({OPERANDS_LEFT[name]})",
        name == "EXTENDED_ARG" and "extends()",
        caches and f"caches({caches})",
    ]
    return ".".join(filter(None, parts))


def table():
    shapes = {}
    for name, number in getattr(dis, "_all_opmap", dis.opmap).items():
        plain = getattr(dis, "deoptmap", {}).get(name, name).replace("INSTRUMENTED_", "")
        if number < 256 and plain in dis.opmap and plain not in UNKNOWN:
            shapes.setdefault(shape(plain), []).append(number)
    print(f"pub(super) const V3_{MINOR}: Opcodes = table(&[")
    for text, numbers in sorted(shapes.items()):
        print(f"    ({text}, &{sorted(numbers)}),")
    print("]);")


def slots(code):
    """By each call's offset, where its operands begin on the stack. It follows every path, unlike the walker."""
    bytecode = dis.Bytecode(code)
    steps = list(bytecode)
    index = {step.offset: number for number, step in enumerate(steps)}
    handlers = getattr(bytecode, "exception_entries", [])
    pending = [(0, 0), *((index[entry.target], entry.depth + entry.lasti + 1) for entry in handlers)]
    depths = {}
    while pending:
        at, depth = pending.pop()
        if at < len(steps) and depth < depths.get(at, code.co_stacksize + 8):
            depths[at], name, argument = depth, steps[at].opname, steps[at].arg
            if name not in ENDS:
                pending.append((at + 1, depth + effect(name, argument)))
            if is_jump(name):
                pending.append((index[steps[at].argval], depth + effect(name, argument, jump=True)))
    calls = [(steps[at], depth) for at, depth in depths.items() if steps[at].opname in OPERANDS_LEFT]
    return [
        (call.offset, depth + effect(call.opname, call.arg) - OPERANDS_LEFT[call.opname])
        for call, depth in calls
    ]


def calls():
    library = os.path.dirname(os.__file__)
    for path in glob.glob(f"{library}/asyncio/base_*.py") + glob.glob(f"{library}/[az]*.py"):
        with open(path, "rb") as source:
            codes = [compile(source.read(), path, "exec")]
        for code in codes:
            codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            print(
                json.dumps([list(code.co_code), list(getattr(code, "co_exceptiontable", b"")), slots(code)])
            )


{"table": table, "calls": calls}[sys.argv[1]]()
