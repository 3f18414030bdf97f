/* counted THREADS: a recursion, a function that gets inlined, and one that becomes a loop. */
#include <pthread.h>

#include "spin.h"

static volatile int sink;

static inline void small(int n) { sink += n; }

FRAME void recurse(int depth) {
    if (depth)
        recurse(depth - 1);
    small(depth);
}

FRAME void looped(int depth) {
    sink++;
    if (depth)
        looped(depth - 1);
}

static inline int squared(int n) { return n * n; }

FRAME int vectorised(const int *numbers, int count) {
    int sum = 0;
    for (int i = 0; i < count; i++)
        sum += squared(numbers[i]);
    return sum;
}

FRAME void *work(void *unused) {
    for (int round = 0; round < 200; round++) {
        recurse(4);
        looped(4);
    }
    static int numbers[101];
    sink = vectorised(numbers, 101);
    return unused;
}

int main(int argc, char **argv) {
    pthread_t threads[8];
    int count = argc > 1 ? atoi(argv[1]) : 1;
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}
