def foo(x: int) -> "list[int]":
    found = []
    if x > 0:
        found.append(x)
    return found


def bar(x: int) -> "list[int]":
    print(x)
    return foo(x)
