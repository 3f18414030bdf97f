/* split ROUNDS: spends 60, 30 and 10 ms a round in three functions, and prints what each took. */
#include "spin.h"

FRAME double sixty(void) { return spin(0.06); }
FRAME double thirty(void) { return spin(0.03); }
FRAME double ten(void) { return spin(0.01); }

int main(int argc, char **argv) {
    double a = 0, b = 0, c = 0;
    for (int round = argc > 1 ? atoi(argv[1]) : 1; round > 0; round--) {
        a += sixty();
        b += thirty();
        c += ten();
    }
    printf("{\"sixty\": %f, \"thirty\": %f, \"ten\": %f, \"total\": %f}\n", a, b, c, cpu_seconds());
}
