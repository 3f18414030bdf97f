/* vast SECONDS: runs a function whose unwind table has ROWS rows, one for each of its instructions. */
#include "spin.h"

#define TEXT(words) #words
#define VALUE(macro) TEXT(macro)
#define TIMES_4(text) text text text text
/* DW_CFA_advance_loc 1 and DW_CFA_def_cfa_offset: 16 after a push, and 8 after a pop. */
#define ROWS_32 TIMES_4(TIMES_4("\\101\\016\\020\\101\\016\\010"))

/* Its .eh_frame is spelt out, since the assembler is slow with millions of directives. */
void vast(void);
__asm__(".pushsection .text\n"
        ".type vast, @function\n"
        "vast: .fill " VALUE(ROWS) " / 2, 2, 0x5850\n" /* push rax; pop rax */
        "ret\n"
        "1: .size vast, 1b - vast\n"
        ".section .eh_frame, \"a\", @progbits\n"
        "2: .long 20, 0\n"
        ".byte 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8, 0x90, 1, 0, 0\n"
        ".long 4f - 3f\n"
        "3: .long 3b - 2b, vast - ., 1b - vast\n"
        ".byte 0\n"
        ".rept " VALUE(ROWS) " / 32\n"
        ".ascii \"" ROWS_32 "\"\n"
        ".endr\n"
        ".balign 8, 0\n"
        "4: .popsection\n");

int main(int argc, char **argv) {
    while (cpu_seconds() < atof(argv[argc - 1]))
        vast();
}
