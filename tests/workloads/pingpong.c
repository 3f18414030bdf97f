/* pingpong SECONDS: two processes pass a byte to and fro, and then the first naps. Prints its measurements. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

__attribute__((noipa)) static int serve(int in, int out) {
    for (char byte; read(in, &byte, 1) == 1 && write(out, &byte, 1) == 1;) {}
    return 0;
}

__attribute__((noipa)) static long play(int in, int out, double seconds) {
    long trips = 0;
    char byte = 0;
    for (double end = now() + seconds; trips % 64 || now() < end; trips++)
        if (write(out, &byte, 1) != 1 || read(in, &byte, 1) != 1) exit(1);
    return trips;
}

__attribute__((noipa)) static double nap(void) {
    double start = now();
    usleep(20000);
    return now() - start;
}

int main(int count, char **arguments) {
    int there[2], back[2];
    if (count != 2 || pipe(there) || pipe(back)) return 2;
    if (fork() == 0) return close(there[1]) || serve(there[0], back[1]);
    double playing = 0, napping = 0, trips = 0;
    clock_t started = clock();
    for (int round = 0; round < 10; round++) {
        double start = now();
        trips += play(back[0], there[1], atof(arguments[1]) / 10);
        playing += now() - start;
        napping += nap();
    }
    double waiting = playing - (double)(clock() - started) / CLOCKS_PER_SEC;
    printf("{\"play\": %f, \"waits\": %f, \"nap\": %f, \"trips\": %f}\n", playing, waiting, napping, trips);
}
