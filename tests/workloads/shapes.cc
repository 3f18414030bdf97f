// Spins in a C++ method, inside a function that is inlined into it.
#include "spin.h"

namespace demo {
struct Shape {
    FRAME double area(int scale);
};

double Shape::area(int scale) {
    return scale * spin(0.5); // the line of the inlined call
}
} // namespace demo

extern "C" FRAME double f(void) { return demo::Shape().area(2) + 1; }

int main() { return f() < 0; }
