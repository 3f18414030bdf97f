/* impostor cyclic|huge: passes for CPython 3.11, with frames in a cycle or with names of gigabytes. */
#include <pthread.h>
#include <stdint.h>
#include <string.h>

#include "spin.h"

const unsigned long Py_Version = 0x030b00f0;
uintptr_t _PyRuntime[128] = {1}, PyCode_Type[8] = {1};
static uintptr_t interpreter[8], thread[64], c_frames[2][4], frames[2][16], code[32], name[32];

FRAME void _PyEval_EvalFrameDefault(void) { spin(0.3); }

int main(int argc, char **argv) {
    uintptr_t c_frame[4] = {0, (uintptr_t)frames[0], (uintptr_t)c_frames[0]};
    _PyRuntime[5] = (uintptr_t)interpreter;
    interpreter[2] = (uintptr_t)thread;
    thread[19] = pthread_self();
    thread[7] = (uintptr_t)c_frame;
    frames[0][4] = frames[1][4] = (uintptr_t)code;
    frames[0][6] = (uintptr_t)frames[1];
    if (argc > 1 && !strcmp(argv[1], "cyclic"))
        frames[1][6] = (uintptr_t)frames[0];
    else
        frames[1][8] = 1ul << 32;
    code[1] = (uintptr_t)PyCode_Type;
    code[14] = code[16] = code[17] = (uintptr_t)name;
    name[2] = 4ul << 30;
    name[4] = 0xe4;
    _PyEval_EvalFrameDefault();
    __asm__ volatile("" ::"r"(c_frame) : "memory");
}
