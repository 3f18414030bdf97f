/* Built with LAUNCHER, an interpreter under another name. Otherwise a program that embeds one, and
   whose arguments mean something else to it: here, code to run, each in an interpreter that is begun anew. */
int Py_BytesMain(int argc, char **argv);
void Py_Initialize(void);
void Py_Finalize(void);
int PyRun_SimpleStringFlags(const char *code, void *flags);

int main(int argc, char **argv) {
#ifdef LAUNCHER
    return Py_BytesMain(argc, argv);
#else
    for (int index = 1; index < argc; index++) {
        Py_Finalize();
        Py_Initialize();
        if (PyRun_SimpleStringFlags(argv[index], 0)) return 1;
    }
    return argc < 2;
#endif
}
