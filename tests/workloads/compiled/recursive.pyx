cpdef f(x):
    if x > 0:
        f(x - 1)


def plain(x):
    def closure():
        return [x]

    return closure()


def generate():
    yield 1
    yield 2


cdef int looped(int x) noexcept:
    return 1 if x == 0 else 3 * looped(x - 1)


def loop(x):
    return looped(x)
