// A product of matrices, z = start + a @ b, whose sizes are known only when it runs.
//
// `a` is read in place, a float at a time. `b` is packed, a band of columns at a time, into panels of a few
// vectors. Where a tile would overhang z, its last rows or vectors move back, and compute some values twice.
//
// Tuning parameters:
//   VECTORS  the most vectors in a panel, 3 or 4. It is one fewer on a CPU with 16 registers
//   CACHE    the KiB for a band
//
// The kernel says whether it computes a chain of products, whose operands are worth fetching early (FETCHES_NEXT).

#include "lanes.h"
#include "team.h"

enum {
    ACROSS = VECTORS - (REGISTERS < 32),
    TILE_ROWS = MIN((REGISTERS - 1) / ACROSS - 1, 8),  // More would leave no registers for their addresses.
};

typedef struct {
    const float *at;
    long row_step, column_step;  // One of them is 1, or for `start` 0.
} Matrix;

typedef struct {
    size_t start, end;  // Addresses, since it may reach past an array.
} Span;

typedef struct {
    long rows, columns, steps;
    Matrix a, b, start;
    float *z;
    long z_step;
    Span next[2];  // What the next product will read. Each step of a tile fetches a line of it.
} Product;

INLINE Matrix transposed(Matrix matrix) { return (Matrix){matrix.at, matrix.column_step, matrix.row_step}; }

INLINE long panel_vectors(long columns) { return EVEN(CEIL(columns, LANES), ACROSS); }
INLINE long panel_count(long columns) { return CEIL(columns, panel_vectors(columns) * LANES); }
INLINE long tile_count(long rows) { return CEIL(rows, TILE_ROWS); }

INLINE long band_panels(long steps, long columns) {
    return CLAMP(CACHE * 256L / (steps * panel_vectors(columns) * LANES), 1, panel_count(columns));
}

// Enough for a band of any product with at most so many steps.
INLINE void *reserve_band(long steps) { return reserve(MAX(CACHE * 1024L, steps * ACROSS * sizeof(vector))); }

// The first column of a vector.
INLINE long column_of(long index, long columns) { return MAX(MIN(index * LANES, columns - LANES), 0); }

// Lays the vectors from `first` to `end` out as [panel][step][vector].
OUTLINE void pack_band(const Product *product, long first, long end, long across, vector *band) {
    Matrix b = product->b;
    long steps = product->steps, columns = product->columns;
    if (b.column_step == 1 && columns >= LANES) {
        for (long k = 0; k < steps; k++) {
            const float *row = b.at + k * b.row_step;
            vector *to = band + k * across;
            for (long v = first; v < end; v += across, to += steps * across) {
                UNROLLED for (int j = 0; j < ACROSS; j++) {
                    if (j < across) to[j] = *(const vector *)(row + MIN((v + j) * LANES, columns - LANES));
                }
            }
        }
        return;
    }
    for (long v = 0; v < end - first; v++) {
        long places[LANES], column = column_of(first + v, columns);
        for (long l = 0; l < LANES; l++) places[l] = MIN(column + l, columns - 1) * b.column_step;
        vector *to = band + v / across * across * steps + v % across;
        gather_lanes(b.at, places, b.row_step, steps, (float *)to, across * LANES);
    }
}

// With few steps, a tile would wait for the lines that it stores to. The tiles move along z's longer side.
INLINE void fetch_later_tile(int vectors, const Product *product, long row, const long *columns) {
    long later = product->rows > product->columns ? 2 * TILE_ROWS * product->z_step : ACROSS * LANES;
    const float *to = product->z + row * product->z_step + later;
    UNROLLED for (int i = 0; i < TILE_ROWS; i++, to += product->z_step) {
        UNROLLED for (int v = 0; v < vectors; v++) __builtin_prefetch(to + columns[v], 1);
    }
}

// The tile whose corner is at `row` and at the vector `first`. Inlined, so that the sums are registers.
INLINE void multiply_tile(int vectors, const Product *product, long row, long first, long across,
                          const vector *panel) {
    long last = MIN(product->rows - row, TILE_ROWS) - 1, columns[ACROSS];
    UNROLLED for (int v = 0; v < vectors; v++) columns[v] = column_of(first + v, product->columns);
    vector sums[TILE_ROWS][ACROSS];
    Matrix start = product->start, a = product->a;
    const float *starts = start.at + row * start.row_step;
    if (start.column_step) {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = *(const vector *)(starts + columns[v]);
            starts += i < last ? start.row_step : 0;
        }
    } else {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = splat(*starts);
            starts += i < last ? start.row_step : 0;
        }
    }
    if (!FETCHES_NEXT) fetch_later_tile(vectors, product, row, columns);
    long places[TILE_ROWS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++) places[i] = MIN(i, last) * a.row_step;
    const float *from = a.at + row * a.row_step;
    size_t line = product->next[0].start;
    ROLLED for (long k = product->steps; k > 0; k--, from += a.column_step, panel += across, line += 64) {
        if (FETCHES_NEXT) __builtin_prefetch((const void *)line, 0, 2);
        vector factors[ACROSS];
        UNROLLED for (int v = 0; v < vectors; v++) factors[v] = load_once((const float *)(panel + v));
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            vector value = splat(from[places[i]]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += value * factors[v];
            keep_alive(value);
        }
    }
    long z_step = product->z_step;
    float *to = product->z + row * z_step;
    UNROLLED for (int i = 0; i < TILE_ROWS; i++, to += z_step) {
        if (i > last) break;
        UNROLLED for (int v = 0; v < vectors; v++) *(vector *)(to + columns[v]) = sums[i][v];
    }
}

OUTLINE void multiply_any_tile(const Product *product, long row, long first, long vectors, long across,
                               const vector *panel) {
    if (vectors == 1) multiply_tile(1, product, row, first, across, panel);
    else if (ACROSS > 2 && vectors == 2) multiply_tile(2, product, row, first, across, panel);
    else if (ACROSS > 3 && vectors == 3) multiply_tile(3, product, row, first, across, panel);
    else multiply_tile(ACROSS, product, row, first, across, panel);
}

// A z that is narrower than a vector is computed aside.
OUTLINE void multiply_narrow_tile(const Product *product, long row, const vector *panel) {
    float aside[TILE_ROWS][LANES] = {{0}};
    Matrix start = product->start;
    Product wide = *product;
    wide.rows = MIN(product->rows - row, TILE_ROWS), wide.a.at += row * wide.a.row_step;
    wide.start = (Matrix){wide.z = aside[0], wide.z_step = LANES, 1};
    for (long j = 0; j < wide.columns; j++) {
        for (long i = 0; i < wide.rows; i++)
            aside[i][j] = start.at[(row + i) * start.row_step + j * start.column_step];
    }
    multiply_any_tile(&wide, 0, 0, 1, 1, panel);
    for (long j = 0; j < wide.columns; j++) {
        for (long i = 0; i < wide.rows; i++) product->z[(row + i) * product->z_step + j] = aside[i][j];
    }
}

// Computes the part of z that some rows of tiles have in some panels. `start` must not be z, or a vector that
// moves back would add its terms twice.
OUTLINE void multiply(Product *product, Range tiles, Range panels, vector *band) {
    long across = panel_vectors(product->columns), vectors = CEIL(product->columns, LANES);
    long each = band_panels(product->steps, product->columns) * across;
    long stop = MIN((panels.first + panels.count) * across, vectors);
    for (long first = panels.first * across; first < stop && tiles.count > 0; first += each) {
        long end = MIN(first + each, stop);
        pack_band(product, first, end, across, band);
        for (long tile = tiles.first; tile < tiles.first + tiles.count; tile++) {
            for (long v = first; v < end; v += across) {
                const vector *panel = band + (v - first) * product->steps;
                if (product->columns < LANES) multiply_narrow_tile(product, tile * TILE_ROWS, panel);
                else multiply_any_tile(product, tile * TILE_ROWS, v, MIN(across, end - v), across, panel);
                Span *next = product->next;
                if (FETCHES_NEXT && next->start < next->end && (next->start += 64 * product->steps) >= next->end)
                    next[0] = next[1], next[1].end = 0;
            }
        }
    }
}

// One sample of an activation, with a row for each position.
INLINE Matrix positions_of(const float *at, long is_last, long channels, long volume) {
    return is_last ? (Matrix){at, channels, 1} : (Matrix){at, 1, volume};
}
