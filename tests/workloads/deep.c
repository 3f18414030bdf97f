/* deep DEPTH SECONDS: spins in `bottom`, below DEPTH frames of `descend`. */
#include "spin.h"

FRAME void bottom(double seconds) { spin(seconds); }

FRAME void descend(int depth, double seconds) {
    if (depth > 1)
        descend(depth - 1, seconds);
    else
        bottom(seconds);
    NO_TAIL_CALL();
}

int main(int argc, char **argv) {
    if (argc != 3)
        return 2;
    descend(atoi(argv[1]), atof(argv[2]));
    NO_TAIL_CALL();
}
