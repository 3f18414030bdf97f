/* Starts and joins threads for half a second. */
#include <pthread.h>

#include "spin.h"

static void *nothing(void *unused) { return unused; }

int main(void) {
    while (cpu_seconds() < 0.5) {
        pthread_t thread;
        pthread_create(&thread, NULL, nothing, NULL);
        pthread_join(thread, NULL);
    }
}
