/* respawn SECONDS: runs /bin/true again and again, and prints how many microseconds each took. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    double start = now(), seconds = argc > 1 ? atof(argv[1]) : 1;
    volatile long count = 0;
    for (; now() < start + seconds; count++) {
        if (!vfork()) {
            execl("/bin/true", "true", NULL);
            _exit(1);
        }
        wait(NULL);
    }
    printf("%f\n", (now() - start) * 1e6 / count);
}
