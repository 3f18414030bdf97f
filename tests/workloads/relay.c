/* A library that calls back into Python from two frames deep. */
#include "spin.h"

FRAME static void relay_inner(void (*callback)(void)) {
    callback();
    NO_TAIL_CALL();
}

FRAME void relay_outer(void (*callback)(void)) {
    relay_inner(callback);
    NO_TAIL_CALL();
}
