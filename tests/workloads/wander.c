/* wander THREADS STACKS: its threads spin on that many distinct stacks in turn, all 30 deep. */
#include <pthread.h>

#include "spin.h"

static unsigned stacks;
FRAME static void right(unsigned path, int depth);

FRAME static void bottom(void) {
    for (volatile int i = 0; i < 20000; i++) {
    }
}

#define TURN(name)                                                     \
    FRAME static void name(unsigned path, int depth) {                 \
        depth ? (path & 1 ? right : left)(path >> 1, depth - 1) : bottom(); \
        NO_TAIL_CALL();                                                \
    }
TURN(left)
TURN(right)

static void *wander(void *unused) {
    for (unsigned path = 0;; path++) {
        left(path % stacks, 28);
    }
    return unused;
}

int main(int count, char **words) {
    pthread_t thread;
    stacks = atoi(words[count - 1]);
    for (int left = atoi(words[1]); left > 1; left--) {
        pthread_create(&thread, NULL, wander, NULL);
    }
    wander(NULL);
}
