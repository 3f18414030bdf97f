/* sleepers COUNT: starts so many threads that sleep, and says when it has. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *sleeper(void *unused) {
    pause();
    return unused;
}

int main(int count, char **arguments) {
    pthread_attr_t small;
    if (count != 2 || pthread_attr_init(&small) || pthread_attr_setstacksize(&small, 1 << 16)) return 2;
    for (int left = atoi(arguments[1]); left > 0; left--) {
        pthread_t thread;
        if (pthread_create(&thread, &small, sleeper, NULL)) return 1;
    }
    puts("started");
    fflush(stdout);
    pause();
}
