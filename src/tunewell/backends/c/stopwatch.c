/* Times a kernel from C, where the cost of Python's own call cannot hide a short one. */
#define _POSIX_C_SOURCE 199309L
#include <string.h>
#include <time.h>

typedef void (*entry_point)(const long long *slots, long long *result);
typedef struct { long long to, from, bytes; } copy;

/* memcpy sends a large block round the cache, and the kernel would then find its data colder than in use. */
enum { PIECE = 1 << 16 };

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void restore(const copy *copies, int count) {
    for (const copy *each = copies; each < copies + count; each++)
        for (long long at = 0; at < each->bytes; at += PIECE)
            memcpy((char *)(size_t)each->to + at, (char *)(size_t)each->from + at,
                   each->bytes - at < PIECE ? each->bytes - at : PIECE);
}

/* Nanoseconds for one call. Every call starts from the same data, so each is timed alone. */
__attribute__((visibility("default")))
double tunewell_time(entry_point entry, const long long *slots, int calls, const copy *copies, int count) {
    long long result[2], total = 0, reading = 1000000;
    if (!count) {
        long long start = now();
        for (int call = 0; call < calls; call++) entry(slots, result);
        return (double)(now() - start) / calls;
    }
    for (int trial = 0; trial < 16; trial++) {
        long long start = now(), cost = now() - start;
        if (cost < reading) reading = cost;
    }
    for (int call = 0; call < calls; call++) {
        restore(copies, count);
        long long start = now();
        entry(slots, result);
        total += now() - start;
    }
    double mean = (double)total / calls - reading;
    return mean > 1 ? mean : 1;
}
