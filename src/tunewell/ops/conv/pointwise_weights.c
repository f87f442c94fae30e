// The gradient of the weights of a filter of one tap, as a product of matrices. One binary serves every layer.
//
// The sum over positions is cut into parts that follow from the sizes alone, and are added in a fixed order.
//
// Tuning parameter, besides those of product.h:
//   SWAP  whether the vectors lie along the output's channels, and not the input's

enum { FETCHES_NEXT = 1 };

#include "product.h"
#include "strided.h"

enum { MOST_STEPS = 128, LEAST_PART = 1024, MOST_PARTS = 128, MOST_SUMS = 1 << 22 };

// The positions after these, if they lie together, as they do in channels-last memory.
INLINE Span following(const float *at, long position_step, long positions) {
    size_t bytes = position_step > 1 ? sizeof(float) * position_step * positions : 0;
    return (Span){(size_t)at + bytes, (size_t)at + 2 * bytes};
}

// Adds the terms of some positions, for some rows of tiles. The sums go to and fro between `sums` and `spare`,
// and end in `sums`.
OUTLINE void sum_part(Product whole, long volume, Range positions, Range tiles, float *sums, float *spare,
                      vector *band) {
    static const float zero = 0;
    Product product = whole;
    product.start = (Matrix){&zero, 0, 0}, product.z = spare;
    for (long at = positions.first, end = at + positions.count; at < end; at += product.steps) {
        long sample = at / volume, position = at % volume;
        product.steps = EVEN(MIN(end - at, volume - position), MOST_STEPS);
        product.a.at = whole.a.at + sample * volume * whole.rows + position * whole.a.column_step;
        product.b.at = whole.b.at + sample * volume * whole.columns + position * whole.b.row_step;
        product.next[0] = following(product.a.at, whole.a.column_step, product.steps);
        product.next[1] = following(product.b.at, whole.b.row_step, product.steps);
        product.z = product.z == sums ? spare : sums;
        multiply(&product, tiles, (Range){0, panel_count(whole.columns)}, band);
        product.start = (Matrix){product.z, whole.columns, 1};
    }
    Range rows = overlap((Range){tiles.first * TILE_ROWS, tiles.count * TILE_ROWS}, 0, whole.rows);
    long first = rows.first * whole.columns;
    if (product.z != sums)
        __builtin_memcpy(sums + first, spare + first, sizeof(float) * rows.count * whole.columns);
}

// Adds up some rows of the parts, which lie `size` apart, into the first.
OUTLINE void add_parts(float *sums, long count, long parts, long size) {
    for (long part = 1; part < parts; part++) {
        const float *from = sums + part * size;
        long j = 0;
        for (; j + LANES <= count; j += LANES) *(vector *)(sums + j) += *(const vector *)(from + j);
        for (; j < count; j++) sums[j] += from[j];
    }
}

int correlate(long n, long groups, long x_c, long y_c, long x_d, long x_h, long x_w, long k_d, long k_h,
              long k_w, long s_d, long s_h, long s_w, long p_d, long p_h, long p_w, long l_d, long l_h,
              long l_w, long x_last, long y_last, long weights_last, long threads, const float *x,
              const float *grad, float *gradient) {
    Input input = {n, x_c, x_last, {x_d, x_h, x_w}, {s_d, s_h, s_w}};
    long volume = met_volume(&input), positions = n * volume, size = x_c * y_c;
    long parts = MAX(MIN(MIN(positions / LEAST_PART, MOST_SUMS / size), MOST_PARTS), 1);
    void *copy = reserve_copy(&input), *shared = reserve(sizeof(float) * parts * size);
    if (!copy || !shared) return __builtin_free(copy), __builtin_free(shared), NO_MEMORY;
    if (volume == 1 || (x_last && y_last)) volume = positions, x_last = y_last = 1;
    Matrix inputs = positions_of(is_strided(&input) ? aligned(copy) : x, x_last, x_c, volume);
    Matrix outputs = positions_of(grad, y_last, y_c, volume);
    long rows = SWAP ? x_c : y_c, columns = SWAP ? y_c : x_c, tiles = tile_count(rows);
    Product whole = {rows, columns, 0, transposed(SWAP ? inputs : outputs), SWAP ? outputs : inputs};
    whole.z_step = columns;
    float *sums = aligned(shared);
    int outcome = 0, is_shared = (double)positions * size > LEAST_SHARED * LANES;
#pragma omp parallel num_threads(threads) if (is_shared) reduction(| : outcome)
    {
        if (is_strided(&input)) copy_met(&input, x, aligned(copy));
        void *band = reserve_band(MOST_STEPS), *spare = reserve(sizeof(float) * size);
        outcome = band && spare ? 0 : NO_MEMORY;
        Range own = own_share(parts * tiles);
        for (long part = 0; !outcome && part < parts; part++) {
            Range some = overlap(own, part * tiles, tiles);
            if (some.count <= 0) continue;
            sum_part(whole, volume, share(part, parts, positions), some, sums + part * size, aligned(spare),
                     aligned(band));
        }
#pragma omp barrier
        own = own_share(rows);
        const float *from = sums + own.first * columns;
        add_parts(sums + own.first * columns, own.count * columns, parts, size);
        if (!SWAP) __builtin_memcpy(gradient + own.first * columns, from, sizeof(float) * own.count * columns);
        for (long j = 0; SWAP && j < columns; j++) {
            for (long i = 0; i < own.count; i++) gradient[j * rows + own.first + i] = from[i * columns + j];
        }
        __builtin_free(band), __builtin_free(spare);
    }
    __builtin_free(copy), __builtin_free(shared);
    return outcome;
}
