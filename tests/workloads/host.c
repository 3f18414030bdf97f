/* Links an interpreter in, runs its argument as code, and gives that code a function of its own to call. */
#include <Python.h>

#include "spin.h"

FRAME static void host_spin(void) { spin(0.25); }

static PyObject *host_work(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(arguments)) {
    host_spin();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"work", host_work, METH_NOARGS, NULL}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "host", .m_methods = methods};

PyMODINIT_FUNC PyInit_host(void) { return PyModule_Create(&module); }

FRAME static int host_run(const char *code) { return PyRun_SimpleString(code) != 0; }

int main(int argc, char **argv) {
    PyImport_AppendInittab("host", PyInit_host);
    Py_Initialize();
    return host_run(argv[argc - 1]) || Py_FinalizeEx() != 0;
}
