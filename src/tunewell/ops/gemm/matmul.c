// c = a @ b in float32, built for one shape: a is M x K and b is K x N, each row-major unless TRANSPOSED.
//
// Tuning parameters:
//   METHOD    IN_PLACE, PACK_ONE or PACK_BOTH: outer products, with so many operands copied; or DOTS
//   SWAP      compute the transpose of c
//   VECTORS   across the tile that stays in registers. Its rows fill the registers that this CPU has
//   DEPTH     the steps of k taken at once
//   BAND      the columns taken at once; a DEPTH x BAND block of the right operand stays in the L2 cache
//   THREADED  use more than one thread
//
// Each thread packs its own operands and writes its own part of c, so none waits for another, and the
// result does not depend on their number.

#define IN_PLACE 0
#define PACK_ONE 1
#define PACK_BOTH 2
#define DOTS 3

// Reading in place takes a whole vector, so a narrow product gets narrow ones.
#if METHOD == IN_PLACE && !defined(LANES)
#if (SWAP ? M : N) < 8
#define LANES 4
#elif (SWAP ? M : N) < 16 && defined(__AVX512F__)
#define LANES 8
#endif
#endif

#include "../conv/lanes.h"
#include "view.h"
#include "transpose.h"
#if METHOD == DOTS
#include "dots.h"
#else
#include "outer.h"
#endif

enum { MOST_ON_STACK = 8192, LEAST_SHARE = 1 << 16 };  // floats; multiply-adds that repay a thread

// The shape is known, so the tiles at the edges are built for their size too.
#define TILE(name, rows, columns) \
    OUTLINE void name(long steps, const float *x, const float *y, float *z, int add) { \
        multiply_tile(rows, columns, K % STEPS ? steps : STEPS, x, y, z, K > STEPS && add); \
    }
TILE(inner_tile, ROWS, COLUMNS)
TILE(bottom_tile, HEIGHT % ROWS, COLUMNS)
TILE(right_tile, ROWS, WIDTH % COLUMNS)
TILE(corner_tile, HEIGHT % ROWS, WIDTH % COLUMNS)

INLINE void any_tile(long rows, long columns, long steps, const float *x, const float *y, float *z, int add) {
    int is_bottom = HEIGHT % ROWS && rows < ROWS, is_right = WIDTH < COLUMNS || (WIDTH % COLUMNS && columns < COLUMNS);
    if (is_bottom && is_right) corner_tile(steps, x, y, z, add);
    else if (is_bottom) bottom_tile(steps, x, y, z, add);
    else if (is_right) right_tile(steps, x, y, z, add);
    else inner_tile(steps, x, y, z, add);
}

// Returns 1 if there is no memory for the packed copies.
OUTLINE int multiply_share(long thread, long threads, const float *x, const float *y, float *z) {
    const long strips = CEIL(HEIGHT, ROWS), panels = CEIL(WIDTH, COLUMNS);
    // Cut z into bands of columns: narrow enough for the cache, and so that each thread's share is about
    // square, which takes the least packing.
    long bands = CEIL(panels, BAND_PANELS);
    while (bands < MIN(threads, panels) && WIDTH / bands >= HEIGHT * bands / threads) bands++;
    if (bands > threads) bands = MIN(panels, CEIL(bands, threads) * threads);

    _Alignas(64) float nearby[SCRATCH <= MOST_ON_STACK ? SCRATCH + 1 : 1];
    char *memory = SCRATCH > MOST_ON_STACK ? __builtin_malloc(sizeof(float) * SCRATCH + 63) : 0;
    if (SCRATCH > MOST_ON_STACK && !memory) return 1;
    float *scratch = memory ? (float *)(memory + -(__SIZE_TYPE__)memory % 64) : nearby;

    // The tiles, counted band by band, are dealt out in equal runs, rounded to whole strips.
    long from = panels * strips * thread / threads, to = panels * strips * (thread + 1) / threads;
    if (bands % threads == 0 && strips < 16) {  // Evening them out would cost a second pass over a band of y.
        from = panels * thread / threads * strips, to = panels * (thread + 1) / threads * strips;
    }
    for (long band = 0; band < bands; band++) {
        long left = panels * band / bands, right = panels * (band + 1) / bands;
        long top = (from - left * strips) / (right - left), bottom = (to - left * strips) / (right - left);
        Part part = {
            x, y, z,
            .row = MAX(0, top * ROWS), .row_end = MIN(bottom * ROWS, HEIGHT),
            .column = left * COLUMNS, .column_end = MIN(right * COLUMNS, WIDTH),
        };
        if (part.row < part.row_end) multiply_part(part, scratch);
    }
    if (memory) __builtin_free(memory);
    return 0;
}

// The first five arguments have become the constants above.
int matmul(long m, long n, long k, _Bool transposed_a, _Bool transposed_b, long threads,
           const float *a, const float *b, float *c) {
    const float *x = SWAP ? b : a, *y = SWAP ? a : b;
    if (!THREADED || threads < 2) return multiply_share(0, 1, x, y, c);
    // Reading a float takes about as long as four multiply-adds.
    long shares = MIN(threads, MAX(2, MAX(M, 4) * MAX(N, 4) * K / LEAST_SHARE));
    int starved = 0;
    // The whole team starts even so, since OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel for num_threads(threads) reduction(| : starved)
    for (long share = 0; share < shares; share++) starved |= multiply_share(share, shares, x, y, c);
    return starved;
}
