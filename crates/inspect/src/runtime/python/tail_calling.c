/* A model of CPython's tail-calling interpreter. Each INLINE_ macro makes a copy that a compiler might.
 *
 * It steps through itself, and prints how often a function started, a RESUME ran again and a throw came,
 * and then how often each address among its arguments was reached. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define APART __attribute__((noipa))
#define INLINED inline __attribute__((always_inline))
#define PARAMETERS struct thread *thread, struct code *code, uint8_t *next
#define ARGUMENTS thread, code, next
#define MOST_SITES 64

enum { CALL = 1, RETURN = 2, RESUME = 128, RESUME_CHECK = 196, INSTRUMENTED_RESUME = 245 };

struct code {
    char header[168];
    uintptr_t version;
    struct code *callee;
    uint8_t bytecode[4];
};

struct thread {
    void *links[3];
    volatile uintptr_t eval_breaker;
};

typedef long handler(PARAMETERS);
static handler *const table[256];
static volatile long starts, reruns, throws, work;

APART static long error(PARAMETERS) {
    return (intptr_t)thread + (intptr_t)code + *next;
}

static INLINED long plain(PARAMETERS) {
    if (code->version != (thread->eval_breaker & ~(uintptr_t)255)) return error(ARGUMENTS);
    thread->eval_breaker &= ~(uintptr_t)255;
    *next++ = RESUME_CHECK;
    return table[*next](ARGUMENTS);
}

APART static long resume(PARAMETERS) {
    return plain(ARGUMENTS);
}

APART static long instrumented_resume(PARAMETERS) {
    work++;
    return plain(ARGUMENTS);
}

static INLINED long specialised(PARAMETERS) {
    if (thread->eval_breaker != code->version) {
        reruns++;
#ifdef INLINE_RERUN
        return plain(ARGUMENTS);
#else
        return resume(ARGUMENTS);
#endif
    }
    next++;
    return table[*next](ARGUMENTS);
}

APART static long resume_check(PARAMETERS) {
    return specialised(ARGUMENTS);
}

static INLINED long start_frame(PARAMETERS) {
    starts++;
#ifdef INLINE_SPECIALISED
    if (*next == RESUME_CHECK) return specialised(ARGUMENTS);
#endif
#ifdef INLINE_PLAIN
    if (*next == RESUME) return plain(ARGUMENTS);
#endif
    return table[*next](ARGUMENTS);
}

APART static long call(PARAMETERS) {
    code = code->callee;
    next = code->bytecode;
    return start_frame(ARGUMENTS);
}

APART static long leave(PARAMETERS) {
    return thread && code && next;
}

/* Other opcodes, each with a handler of its own. */
#define SIXTEEN(each, high)                                                                          \
    each(high##0) each(high##1) each(high##2) each(high##3) each(high##4) each(high##5) each(high##6) \
    each(high##7) each(high##8) each(high##9) each(high##a) each(high##b) each(high##c) each(high##d) \
    each(high##e) each(high##f)
#define OTHERS(each)                                                                                \
    SIXTEEN(each, 0x1) SIXTEEN(each, 0x2) SIXTEEN(each, 0x3) SIXTEEN(each, 0x4) SIXTEEN(each, 0x5)  \
    SIXTEEN(each, 0x6) SIXTEEN(each, 0x7) SIXTEEN(each, 0x9) SIXTEEN(each, 0xa) SIXTEEN(each, 0xb)
#define DEFINE(opcode)                             \
    APART static long other_##opcode(PARAMETERS) { \
        work += opcode;                            \
        next++;                                    \
        return table[*next](ARGUMENTS);            \
    }
#define LIST(opcode) [opcode] = other_##opcode,
OTHERS(DEFINE)

#pragma GCC diagnostic ignored "-Woverride-init"
static handler *const table[256] = {
    [0 ... 255] = error,
    OTHERS(LIST)[CALL] = call,
    [RETURN] = leave,
    [RESUME] = resume,
    [RESUME_CHECK] = resume_check,
    [INSTRUMENTED_RESUME] = instrumented_resume,
};

static INLINED long evaluator(struct thread *thread, struct code *code, int is_thrown) {
    uint8_t *next = code->bytecode;
    /* Not a tail call, since the real one has a frame of its own to keep. */
    if (is_thrown) return throws++, work += error(ARGUMENTS);
    return work += start_frame(ARGUMENTS);
}

APART long evaluate(struct thread *thread, struct code *code, int is_thrown) {
    return evaluator(thread, code, is_thrown);
}

APART static long send(struct thread *thread, struct code *code, int is_thrown) {
#ifdef INLINE_EVALUATOR
    return evaluator(thread, code, is_thrown);
#else
    return evaluate(thread, code, is_thrown);
#endif
}

extern char __executable_start[];
static volatile long sites[MOST_SITES], hits[MOST_SITES];

static void on_step(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    for (int site = 0; site < MOST_SITES; site++) hits[site] += info->si_addr == __executable_start + sites[site];
}

APART static void toggle_stepping(void) {
    __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() ^ 0x100);
}

int main(int count, char **arguments) {
    if (count > MOST_SITES) return 1;
    for (int site = 1; site < count; site++) sites[site] = atol(arguments[site]);
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_step, .sa_flags = SA_SIGINFO}, NULL);
    struct code watched = {.bytecode = {INSTRUMENTED_RESUME, RETURN}};
    struct code inner = {.callee = &watched, .bytecode = {RESUME, 0x10, CALL}};
    struct code outer = {.callee = &inner, .bytecode = {RESUME, CALL}};
    struct thread thread = {0};
    toggle_stepping();
    for (int turn = 0; turn < 20; turn++) {
        thread.eval_breaker = turn % 3 == 2;
        watched.bytecode[0] = INSTRUMENTED_RESUME;
        send(&thread, &outer, turn % 5 == 4);
    }
    toggle_stepping();
    printf("%ld %ld %ld", starts, reruns, throws);
    for (int site = 1; site < count; site++) printf(" %ld", hits[site]);
    return 0;
}
