/* Publishes OpenTelemetry's process context and thread context. Built with -DLOADER it loads a library built from this. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "spin.h"

#ifndef LOADER
struct record {
    uint8_t trace_id[16], span_id[8], valid, flags;
    uint16_t attribute_bytes;
    char attributes[8];
};

__thread struct record *volatile otel_thread_ctx_v1;
#ifdef LARGE
/* Too large for the room that glibc keeps for libraries beside the thread's descriptor. */
__thread char large[1 << 16];
#endif

static void publish_keys(void) {
    static const char payload[] = "\x12\x31\x0a\x1dthreadlocal.attribute_key_map"
                                  "\x12\x10\x2a\x0e\x0a\x03\x0a\x01x\x0a\x07\x0a\x05route";
    int file = memfd_create("OTEL_CTX", 0);
    if (ftruncate(file, 32)) abort();
    uint64_t *header = mmap(NULL, 32, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    memcpy(header, "OTEL_CTX", 8);
    header[1] = 2 | (sizeof payload - 1) << 32;
    header[3] = (uint64_t)payload;
    header[2] = 1;
}

FRAME static void traced(void) { spin(0.1); }
FRAME static void invalid(void) { spin(0.05); }

static void *waiting(void *unused) {
    static struct record record = {{[15] = 2}, {[7] = 2}, 1, 0, 7, "\x01\x05/wait"};
    otel_thread_ctx_v1 = &record;
    puts("ready");
    fflush(stdout);
    pause();
    return unused;
}

/* Works once for each line of input. */
int serve(void) {
    publish_keys();
    pthread_t thread;
    pthread_create(&thread, NULL, waiting, NULL);
    /* Static, since some versions of glibc lose vector registers as they make a thread's block. */
    static struct record record = {{0xab, [15] = 1}, {[7] = 1}, 0, 0, 7, "\x01\x05/work"};
    volatile uint8_t *valid = &record.valid;
    otel_thread_ctx_v1 = &record;
    while (getchar() != EOF) {
        *valid = 1;
        traced();
        *valid = 0;
        invalid();
        puts("done");
        fflush(stdout);
    }
    otel_thread_ctx_v1 = NULL;
    return 0;
}

int main(void) { return serve(); }
#else
int main(int count, char **arguments) {
    int (*serve)(void) = dlsym(dlopen(arguments[count - 1], RTLD_NOW), "serve");
    return serve();
}
#endif
