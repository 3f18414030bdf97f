/* Prints the offsets that watchpoints need as an interpreter's own headers give them, for the test in watch_sites.rs. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <stddef.h>
#if PY_MINOR_VERSION == 12
#include <internal/pycore_interp.h>
#endif

#define FIELD(name, type, field) printf(#name ": %zu\n", offsetof(type, field))

int main(void) {
#if PY_MINOR_VERSION <= 11
    FIELD(code_constants, PyCodeObject, co_consts);
#endif
#if PY_MINOR_VERSION >= 11
    FIELD(code_kind, PyCodeObject, co_flags);
#endif
#if PY_MINOR_VERSION == 12
    FIELD(interpreter_monitoring, PyInterpreterState, monitoring_version);
#elif PY_MINOR_VERSION >= 13
    FIELD(thread_breaker, PyThreadState, eval_breaker);
    FIELD(thread_tracing, PyThreadState, tracing);
#endif
}
