/* Built with LAUNCHER, an interpreter under another name. Otherwise a program that embeds one, and
   whose first argument means something else to it: here, code to run. */
int Py_BytesMain(int argc, char **argv);
void Py_Initialize(void);
int PyRun_SimpleStringFlags(const char *code, void *flags);

int main(int argc, char **argv) {
#ifdef LAUNCHER
    return Py_BytesMain(argc, argv);
#else
    Py_Initialize();
    return argc != 2 || PyRun_SimpleStringFlags(argv[1], 0);
#endif
}
