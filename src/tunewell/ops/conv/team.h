// What every kernel here shares: its outcome, its threads and its scratch memory.

#include <stddef.h>

// What a kernel returns, as bits. Padding and Winograd's differences can turn an infinity into NaN, so a kernel
// reports where that may have happened, and the caller computes the result again.
enum { NO_MEMORY = 1, NOT_FINITE = 2 };

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void);
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#endif

// Waking other threads takes as long as about this many vector operations.
enum { LEAST_SHARED = 50000 };

typedef struct {
    long first, count;
} Range;

INLINE Range share(long part, long parts, long whole) {
    long first = whole * part / parts;
    return (Range){first, whole * (part + 1) / parts - first};
}

INLINE Range own_share(long whole) { return share(omp_get_thread_num(), omp_get_num_threads(), whole); }

// What `range` has of the `size` items from `first` on, counted from there. Its count may be negative.
INLINE Range overlap(Range range, long first, long size) {
    long start = MAX(range.first - first, 0);
    return (Range){start, MIN(range.first + range.count - first, size) - start};
}

// Memory from `malloc`, which is quicker to reuse than that from `aligned_alloc`.
INLINE void *reserve(size_t bytes) { return __builtin_malloc(bytes + 63); }
INLINE void *aligned(void *memory) { return (char *)memory + -(size_t)memory % 64; }
