/* Prints the offsets of near_layout.rs as an interpreter's own headers give them, for the test in watch_sites.rs. */
#define Py_BUILD_CORE 1
#include <Python.h>
#include <frameobject.h>
#include <internal/pycore_context.h>
#include <stddef.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION == 12
#include <internal/pycore_interp.h>
#endif

#define FIELD(name, type, field) printf(#name ": %zu\n", offsetof(type, field))

#define FOLLOWS_HEAD(type, field, words) _Static_assert(offsetof(type, field) == sizeof(PyObject) + 8 * words, #field)

FOLLOWS_HEAD(PyCFunctionObject, m_ml, 0);
FOLLOWS_HEAD(PyCFunctionObject, m_self, 1);
FOLLOWS_HEAD(PyCFunctionObject, m_module, 2);
FOLLOWS_HEAD(PyMethodObject, im_func, 0);
FOLLOWS_HEAD(PyMethodObject, im_self, 1);
FOLLOWS_HEAD(PyMethodDescrObject, d_common.d_type, 0);
FOLLOWS_HEAD(PyMethodDescrObject, d_method, 3);
FOLLOWS_HEAD(PyASCIIObject, state, 2);
FOLLOWS_HEAD(PyContext, ctx_vars, 1);
FOLLOWS_HEAD(PyContextVar, var_name, 0);
FOLLOWS_HEAD(PyHamtObject, h_root, 0);
FOLLOWS_HEAD(PyHamtObject, h_count, 2);
#if PY_MINOR_VERSION >= 11
FOLLOWS_HEAD(PyFunctionObject, func_qualname, 3);
FOLLOWS_HEAD(PyFunctionObject, func_closure, 7);
_Static_assert(offsetof(PyCoroObject, cr_iframe) == offsetof(PyCoroObject, cr_qualname) + 40, "cr_iframe");
#endif
_Static_assert(offsetof(PyTypeObject, tp_base) == offsetof(PyTypeObject, tp_methods) + 24, "tp_base");
_Static_assert(offsetof(PyCodeObject, co_names) == offsetof(PyCodeObject, co_consts) + 8, "co_names");

int main(void) {
    FIELD(type_name, PyTypeObject, tp_name);
    FIELD(type_flags, PyTypeObject, tp_flags);
    FIELD(type_methods, PyTypeObject, tp_methods);
#if PY_MINOR_VERSION <= 10
    FIELD(code_instructions, PyCodeObject, co_code);
    FIELD(frame_stack, PyFrameObject, f_valuestack);
#else
    FIELD(code_handlers, PyCodeObject, co_exceptiontable);
    FIELD(code_locals, PyCodeObject, co_nlocalsplus);
    FIELD(frame_locals, _PyInterpreterFrame, localsplus);
#endif
    FIELD(code_constants, PyCodeObject, co_consts);
    FIELD(tuple_items, PyTupleObject, ob_item);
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
