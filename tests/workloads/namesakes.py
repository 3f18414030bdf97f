"""Different functions that agree in name, file and line. Nothing here recurses."""

from burning import burn

first, second = (lambda: burn(0.05)), (lambda: burn(0.15))
outer = lambda: (lambda: burn(0.1))()  # noqa: PLC3002


def generate(callee):
    scope = {"one": burn, "two": burn}
    exec(f"def made(seconds): return {callee}(seconds)", scope)
    return scope["made"]


first(), second(), outer(), generate("one")(0.05), generate("two")(0.15), sum(burn(0.05) for _ in "x")
