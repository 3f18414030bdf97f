# cython: language_level=3
"""Every kind of Cython function. Each burns CPU on the line that names it in a comment."""

cimport cython

cdef extern from *:
    """
    /* A chain of products is as slow wherever it lies. A volatile counter is ten times faster at some addresses. */
    #define BURN(n) for (unsigned long left = (n), x = 1; left--; x *= x) { __asm__ volatile("" : "+r"(x)); }

    __attribute__((noipa)) static void plain_c(void (*callback)(void *), void *data) {
        callback(data);
        __asm__ volatile("");
    }
    """
    void BURN(long n) nogil
    void plain_c(void (*callback)(void *) noexcept nogil, void *data) nogil


def do_it(n):
    BURN(n)  # do_it


cdef inline object inlined(n):
    BURN(n)  # inlined


cdef object c_only(n):
    BURN(n)  # c_only
    inlined(n)


cpdef both(n, depth):
    if depth:
        return [both(n, depth - 1), c_only(n)]
    BURN(n)  # both


cdef class K:
    def method(self, n):
        BURN(n)  # K.method
        self.c_method(n)

    cdef c_method(self, n):
        BURN(n)  # K.c_method

    cpdef both_method(self, n):
        BURN(n)  # K.both_method

    def __getitem__(self, n):
        BURN(n)  # K.__getitem__

    def items(self, n):
        BURN(n)  # K.items
        yield


class Plain:
    def method(self, n):
        BURN(n)  # Plain.method


def outer(n):
    def inner():
        BURN(n)  # outer.<locals>.inner

    return inner


def generate(n):
    BURN(n)  # generate
    yield


def fused(cython.floating x, n):
    BURN(n)  # fused


def größe(n):
    BURN(n)  # größe


cdef void call_back(void *function) noexcept with gil:
    (<object>function)()


cdef object release(function):
    cdef void *data = <void *>function
    with nogil:
        plain_c(call_back, data)


def relay(function):
    release(function)


def without_gil(long n):
    with nogil:
        BURN(n)  # without_gil
