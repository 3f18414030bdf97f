/* Calls `late` every 2 ms until its input closes. */
#include "spin.h"
#include <poll.h>

FRAME int late(void) {
    int ready = poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 2);
    NO_TAIL_CALL();
    return ready;
}

int main(void) {
    while (late() <= 0) {
    }
}
