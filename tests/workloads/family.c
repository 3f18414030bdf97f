/* Spins in a thread, a forked child and a child that execs this program again. Exits with 7. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spin.h"

FRAME void *in_thread(void *unused) {
    pthread_setname_np(pthread_self(), "helper");
    spin(0.4);
    return unused;
}
FRAME void in_fork(void) { spin(0.4); }
FRAME void after_exec(void) { spin(0.4); }

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc > 1) {
        after_exec();
        return 0;
    }
    if (fork() == 0) {
        in_fork();
        execl(argv[0], argv[0], "again", NULL);
    }
    wait(NULL);
    pthread_create(&thread, NULL, in_thread, NULL);
    pthread_join(thread, NULL);
    return 7;
}
