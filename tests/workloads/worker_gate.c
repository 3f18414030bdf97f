/* Preloaded, it stops each new worker before it has run, for as long as the file FLAG exists. */
#include <signal.h>
#include <string.h>
#include <unistd.h>

__attribute__((constructor)) static void stop(int argc, char **argv) {
    if (argc > 1 && strcmp(argv[1], "--parse-worker") == 0 && access(FLAG, F_OK) == 0)
        raise(SIGSTOP);
}
