/* An interpreter that lives in a shared library, under a name that says nothing of Python. */
int Py_BytesMain(int argc, char **argv);

int main(int argc, char **argv) { return Py_BytesMain(argc, argv); }
