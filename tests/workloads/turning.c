/* Spins in `early` until SIGUSR1, and then in `late`. Only `outer` has a frame pointer, so a walk by
 * frame pointers finds a false caller: `main`. */
#include <signal.h>

#include "spin.h"

static volatile sig_atomic_t has_turned;

static void turn(int number) { has_turned = number; }

FRAME void early(void) {
    for (volatile unsigned i = 0; !has_turned; i++) {
    }
}

FRAME void late(void) {
    for (volatile unsigned i = 0; has_turned; i++) {
    }
}

FRAME void middle(void) {
    early();
    late();
    NO_TAIL_CALL();
}

FRAME __attribute__((optimize("no-omit-frame-pointer"))) void outer(void) {
    middle();
    NO_TAIL_CALL();
}

int main(void) {
    signal(SIGUSR1, turn);
    outer();
    NO_TAIL_CALL();
}
