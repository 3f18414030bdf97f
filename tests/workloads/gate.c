/* Preloaded, it stops a program once its libraries are mapped and before it has run. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void stop(void) {
    if (strcmp(program_invocation_short_name, "env") != 0) {
        unsetenv("LD_PRELOAD");
        raise(SIGSTOP);
    }
}
