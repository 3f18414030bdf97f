/* random_stacks SHARED RANDOM: spins for ever. Its stacks share SHARED frames, and differ in the next RANDOM. */
#include "spin.h"

static unsigned long state = 88172645463325252;
FRAME static void left(int depth), right(int depth);

static inline __attribute__((always_inline)) void step(int depth) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    if (depth > 0)
        (state & 1 ? left : right)(depth - 1);
    else
        for (volatile int i = 0; i < 200000; i++) {
        }
    NO_TAIL_CALL();
}

FRAME static void left(int depth) { step(depth); }
FRAME static void right(int depth) { step(depth); }

FRAME static void descend(int shared, int random) {
    if (shared > 0)
        descend(shared - 1, random);
    else
        while (state != 0)
            left(random);
    NO_TAIL_CALL();
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    descend(atoi(argv[1]), atoi(argv[2]));
    NO_TAIL_CALL();
}
