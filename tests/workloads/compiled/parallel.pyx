# cython: language_level=3, cdivision=True
# distutils: extra_compile_args = -fopenmp
# distutils: extra_link_args = -fopenmp
from cython.parallel import prange


def total(long n):
    cdef long i
    cdef double t = 0
    for i in prange(n, nogil=True, num_threads=2):
        t += i / (i + 1.0)  # total
    return t
