// Vectors as wide as the CPU's, and moves between their lanes and strided memory.

#if defined(__AVX512F__)
#define NATIVE_LANES 16
#elif defined(__AVX__)
#define NATIVE_LANES 8
#else
#define NATIVE_LANES 4
#endif

// Any width runs on any CPU, if slowly, so that each can be tested everywhere.
#ifndef LANES
#define LANES NATIVE_LANES
#endif

#if defined(__x86_64__) && !defined(__clang__) && LANES == NATIVE_LANES
#define GCC_X86 1
#else
#define GCC_X86 0
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

// Unless told otherwise, Clang splits 512-bit vectors in two on Intel's processors.
#ifdef __clang__
#define FULL_WIDTH __attribute__((min_vector_width(32 * LANES)))
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define FULL_WIDTH
#define UNROLLED _Pragma("GCC unroll 128")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define INLINE FULL_WIDTH __attribute__((always_inline)) static inline
#define OUTLINE FULL_WIDTH __attribute__((noinline, unused)) static

#define MIN(x, y) ((x) < (y) ? (x) : (y))
#define MAX(x, y) ((x) > (y) ? (x) : (y))
#define CLAMP(x, least, most) MIN(MAX(x, least), most)
#define CEIL(x, y) (((x) + (y) - 1) / (y))
// The size of the pieces when `whole` is cut evenly into pieces of at most `most`.
#define EVEN(whole, most) CEIL(whole, CEIL(whole, most))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int indices __attribute__((vector_size(4 * LANES)));

typedef union {
    quad parts[LANES / 4];
    vector whole;
} Quads;

#if LANES == 16
#define EACH_QUAD(F) F(0), F(4), F(8), F(12)
#elif LANES == 8
#define EACH_QUAD(F) F(0), F(4)
#else
#define EACH_QUAD(F) F(0)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, F) __builtin_shufflevector(a, b, EACH_QUAD(F))
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, F) __builtin_shuffle(a, b, (indices){EACH_QUAD(F)})
#define PICK(a, b, ...) __builtin_shuffle(a, b, (int __attribute__((vector_size(16)))){__VA_ARGS__})
#endif

// Volatile, to be loaded once: when it tunes for AMD, GCC would load it again for each use.
INLINE vector load_once(const float *from) { return *(const volatile vector *)from; }

// Stops GCC from putting a sum in the register of a factor that it is done with, and later moving it back.
INLINE void keep_alive(vector factor) {
#if GCC_X86
    __asm__ volatile("" : : "v"(factor));
#endif
}

INLINE vector splat(float value) { return value - (vector){0}; }

OUTLINE void load_short(const float *from, long count, vector *to) {
    *to = (vector){0};
    __builtin_memcpy(to, from, sizeof(float) * MAX(count, 0));
}

// Lanes at or past `end` are not read.
INLINE vector load_before(const float *from, const float *end) {
    if (__builtin_expect(end - from >= LANES, 1)) return *(const vector *)from;
    vector part;
    load_short(from, end - from, &part);
    return part;
}

// A lane is 0 if its value is finite. So the bitwise or of many says whether all of them were.
INLINE indices non_finite_lanes(vector values) { return (indices)(values - values); }

INLINE int has_any(indices lanes) {
    int any = 0;
    for (int l = 0; l < LANES; l++) any |= lanes[l];
    return any != 0;
}

OUTLINE int has_non_finite(const float *from, long count) {
    indices found = {0};
    for (long j = 0; j < count; j += LANES) found |= non_finite_lanes(load_before(from + j, from + count));
    return has_any(found);
}

// Transposes each 4 x 4 square of four vectors. Every instruction set does that without crossing lanes.
INLINE void transpose_quads(vector v[4]) {
#define LOW_SINGLES(q) q, LANES + q, q + 1, LANES + q + 1
#define HIGH_SINGLES(q) LOW_SINGLES(q + 2)
#define LOW_PAIRS(q) q, q + 1, LANES + q, LANES + q + 1
#define HIGH_PAIRS(q) LOW_PAIRS(q + 2)
    vector a = SHUFFLE(v[0], v[1], LOW_SINGLES), b = SHUFFLE(v[0], v[1], HIGH_SINGLES);
    vector c = SHUFFLE(v[2], v[3], LOW_SINGLES), d = SHUFFLE(v[2], v[3], HIGH_SINGLES);
    v[0] = SHUFFLE(a, c, LOW_PAIRS), v[1] = SHUFFLE(a, c, HIGH_PAIRS);
    v[2] = SHUFFLE(b, d, LOW_PAIRS), v[3] = SHUFFLE(b, d, HIGH_PAIRS);
}

INLINE void transpose_square(quad v[4]) {
    quad a = PICK(v[0], v[1], 0, 4, 1, 5), b = PICK(v[0], v[1], 2, 6, 3, 7);
    quad c = PICK(v[2], v[3], 0, 4, 1, 5), d = PICK(v[2], v[3], 2, 6, 3, 7);
    v[0] = PICK(a, c, 0, 1, 4, 5), v[1] = PICK(a, c, 2, 3, 6, 7);
    v[2] = PICK(b, d, 0, 1, 4, 5), v[3] = PICK(b, d, 2, 3, 6, 7);
}

// Four floats from every fourth of `rows`, side by side. GCC makes slow code of the plain form.
INLINE vector join_quads(const float *from, const long *rows) {
#define QUAD(q) (*(const quad *)(from + rows[q]))
#if GCC_X86 && LANES == 16
    vector joined = __builtin_ia32_ps512_ps(QUAD(0));
    joined = __builtin_ia32_insertf32x4_mask(joined, QUAD(4), 1, joined, -1);
    joined = __builtin_ia32_insertf32x4_mask(joined, QUAD(8), 2, joined, -1);
    return __builtin_ia32_insertf32x4_mask(joined, QUAD(12), 3, joined, -1);
#elif GCC_X86 && LANES == 8
    return __builtin_ia32_vinsertf128_ps256(__builtin_ia32_ps256_ps(QUAD(0)), QUAD(4), 1);
#else
    return (Quads){{EACH_QUAD(QUAD)}}.whole;
#endif
}

// Lane l of the vector at to[j * to_step] becomes from[rows[l] + j * step], for each j below `count`.
INLINE void gather_lanes(const float *from, const long *rows, long step, long count, float *to,
                         long to_step) {
    if (step == 1 && count >= 4) {
        for (long next = 0; next < count; next += 4) {
            long j = MIN(next, count - 4);  // the last four overlap, rather than read too far
            vector v[4];
            UNROLLED for (int r = 0; r < 4; r++) v[r] = join_quads(from + j, rows + r);
            transpose_quads(v);
            UNROLLED for (int r = 0; r < 4; r++) *(vector *)(to + (j + r) * to_step) = v[r];
        }
        return;
    }
#define SINGLES(q) from[rows[q]], from[rows[q + 1]], from[rows[q + 2]], from[rows[q + 3]]
    for (long j = 0; j < count; j++, from += step)
        *(vector *)(to + j * to_step) = (vector){EACH_QUAD(SINGLES)};
}

// to[l * row + j] becomes lane l of the vector at from[j * step], for l below `lanes` and j below `count`.
INLINE void scatter_lanes(const float *from, long step, long count, float *to, long row, long lanes) {
    if (count < 4) {
        for (long l = 0; l < MIN(lanes, LANES); l++) {
            for (long j = 0; j < count; j++) to[l * row + j] = from[j * step + l];
        }
        return;
    }
    // Rows that lie a round number apart share a set of the cache, and would evict each other's lines.
    if (__builtin_constant_p(row) && row % 512 == 0) {
        for (long l = 0; l < MIN(lanes, LANES); l += 4) {
            for (long next = 0; next < count; next += 4) {
                long j = MIN(next, count - 4);
                quad v[4];
                UNROLLED for (int r = 0; r < 4; r++) v[r] = *(const quad *)(from + (j + r) * step + l);
                transpose_square(v);
                UNROLLED for (int r = 0; r < 4; r++) {
                    if (l + r < lanes) *(quad *)(to + (l + r) * row + j) = v[r];
                }
            }
        }
        return;
    }
    for (long next = 0; next < count; next += 4) {
        long j = MIN(next, count - 4);
        vector v[4];
        UNROLLED for (int r = 0; r < 4; r++) v[r] = *(const vector *)(from + (j + r) * step);
        transpose_quads(v);
        UNROLLED for (int l = 0; l < LANES; l++) {
            if (l < lanes) *(quad *)(to + l * row + j) = (Quads){.whole = v[l % 4]}.parts[l / 4];
        }
    }
}
