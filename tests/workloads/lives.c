/* lives MODE ARGUMENT...: the ways in which a process changes its code. Built with -DNAME=function. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "spin.h"

FRAME double NAME(double seconds) { return spin(seconds); }

double (*const entry)(double) = NAME;

FRAME void *survivor(void *seconds) {
    printf("{\"total\": %f}\n", NAME(atof(seconds)));
    return NULL;
}

int main(int argc, char **argv) {
    if (!strcmp(argv[1], "spin")) { /* SECONDS [COMMAND...] */
        NAME(atof(argv[2]));
        if (argc > 3)
            execv(argv[3], argv + 3);
    } else if (!strcmp(argv[1], "load")) { /* LIBRARY SECONDS... */
        for (int i = 2; i < argc; i += 2) {
            void *library = dlopen(argv[i], RTLD_NOW);
            double (**function)(double) = dlsym(library, "entry");
            printf("%p\n", (void *)*function);
            (*function)(atof(argv[i + 1]));
            dlclose(library);
        }
    } else if (!strcmp(argv[1], "leave")) { /* SECONDS */
        pthread_t thread;
        pthread_create(&thread, NULL, survivor, argv[2]);
        pthread_exit(NULL);
    } else if (!strcmp(argv[1], "memfd")) { /* COMMAND... */
        int memory = memfd_create("program", 0);
        sendfile(memory, open(argv[2], O_RDONLY), NULL, 1 << 30);
        fexecve(memory, argv + 2, environ);
    }
}
