// Tiles of outer products: each step adds a column of x, a float at a time, times a row of y, in vectors.

// Vectors must be whole and lie side by side, so some matrices cannot be read in place.
#define PACKS_Y (METHOD != IN_PLACE || Y_COLUMN != 1 || WIDTH < LANES)
#define FETCHES_Y (!PACKS_Y && STEPS > 8 && WIDTH > 4 * COLUMNS && K * WIDTH > 65536)
#define PACKS_X (METHOD == PACK_BOTH)

enum {
    ACROSS = MIN(VECTORS, CEIL(WIDTH, LANES)),
    COLUMNS = ACROSS * LANES,
    // As many as leave registers for a row of y and a float of x.
    MOST_ROWS = MAX(1, MIN(12, (REGISTERS - 1) / ACROSS - 1)),
    ROWS = EVEN(HEIGHT, MOST_ROWS),
    STEPS = EVEN(K, DEPTH),
    BAND_PANELS = CEIL(MIN(WIDTH, BAND), COLUMNS),
    // Rows that take turns on a panel while it is in the L1 cache. A packed block of y streams from L2
    // at full speed, so there one strip is enough, unless its copy would use a sliver of each cache line.
    GROUP = MIN(CEIL(HEIGHT, ROWS), !PACKS_Y ? CEIL(64, ROWS) : X_STEP != 1 ? 8 : 1) * ROWS,

    // A copy of x keeps its direction. The extra line spreads a strip's rows over the cache's sets.
    STRIP_ROW = X_STEP == 1 ? STEPS + LINE : 1,
    STRIP_STEP = X_STEP == 1 ? 1 : ROWS,
    STRIP = X_STEP == 1 ? ROWS * STRIP_ROW : ROWS * STEPS,
    PANEL = STEPS * COLUMNS,
    BLOCK = PACKS_Y ? BAND_PANELS * PANEL : 0,
    SCRATCH = BLOCK + (PACKS_X ? GROUP / ROWS * STRIP : 0),
};

INLINE void pack_panel(int columns, long steps, const float *y, float *panel) {
    ROLLED for (long p = 0; p < steps; p++) {
        float *to = panel + p * COLUMNS;
        // Left as they are, the spare lanes could hold denormals, which are slow.
        if (columns % LANES) ((vector *)to)[columns / LANES] = (vector){0};
        if (Y_COLUMN != 1) continue;
        const float *from = y + p * Y_STEP;
        UNROLLED for (int v = 0; v < columns / LANES; v++) ((vector *)to)[v] = ((const vector *)from)[v];
        int done = columns - columns % LANES;
        __builtin_memcpy(to + done, from + done, sizeof(float) * (columns - done));
    }
    if (Y_COLUMN != 1) transpose(columns, steps, y, Y_COLUMN, panel, COLUMNS, 0);
}

// Lays y out as panels one tile wide, each in the order it is read.
OUTLINE void pack_block(long steps, long width, const float *y, float *block) {
    // A few rows at a time keep both the reads and the writes in long runs.
    long run = Y_COLUMN == 1 ? 8 : steps;
    for (long p = 0; p < steps; p += run) {
        for (long j = 0; j < width; j += COLUMNS) {
            const float *from = y + p * Y_STEP + j * Y_COLUMN;
            float *to = block + j * STEPS + p * COLUMNS;
            if (WIDTH % COLUMNS && width - j < COLUMNS) pack_panel(WIDTH % COLUMNS, MIN(run, steps - p), from, to);
            else pack_panel(COLUMNS, MIN(run, steps - p), from, to);
        }
    }
}

OUTLINE void pack_strips(long rows, long steps, const float *x, float *strips) {
    if (X_STEP == 1) {
        for (long i = 0; i < rows; i++) __builtin_memcpy(strips + i * STRIP_ROW, x + i * X_ROW, sizeof(float) * steps);
        return;
    }
    for (long p = 0; p < steps; p++) {
        const float *from = x + p * X_STEP;
        float *to = strips + p * ROWS;
        for (long i = 0; i < rows / ROWS; i++, from += ROWS, to += STRIP) {
            __builtin_memcpy(to, from, sizeof(float) * ROWS);
        }
        if (rows % ROWS) __builtin_memcpy(to, from, sizeof(float) * (HEIGHT % ROWS));
    }
}

// A piece of the next strips is fetched for each panel, so that they are near when they are packed.
INLINE void fetch_piece(long panel, long rows, long steps, const float *x) {
    const long lines = X_STEP == 1 ? rows : steps, length = X_STEP == 1 ? steps : rows;
    const long each = CEIL(X_STEP == 1 ? GROUP : STEPS, BAND_PANELS);
    for (long i = panel * each; i < MIN(lines, (panel + 1) * each); i++) {
        for (long q = 0; q < length; q += LINE) __builtin_prefetch(x + i * MAX(X_ROW, X_STEP) + q, 0, 2);
    }
}

INLINE void multiply_tile(int rows, int columns, long steps, const float *x, const float *y, float *z, int add) {
    const long x_row = PACKS_X ? STRIP_ROW : X_ROW, x_step = PACKS_X ? STRIP_STEP : X_STEP;
    const int vectors = CEIL(columns, LANES);
    // In place, a last vector that would overhang y is moved back, and its first lanes are dropped.
    const int back = PACKS_Y ? 0 : vectors * LANES - columns;
    // Where those lanes are in this tile and are never added to, storing them again does no harm.
    const int stores_back = back && K == STEPS && columns > LANES;
    const int whole = Z_COLUMN != 1 ? 0 : stores_back ? vectors : columns / LANES;

    vector sums[ROWS][ACROSS];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] = (vector){0};
        if (PACKS_Y && Z_COLUMN == 1 && HEIGHT * WIDTH > 16384) {
            UNROLLED for (int j = 0; j < columns; j += LINE) __builtin_prefetch(z + i * Z_ROW + j, 1);
            __builtin_prefetch(z + i * Z_ROW + columns - 1, 1);
        }
    }
    ROLLED for (long p = 0; p < steps; p++, x += x_step, y += PACKS_Y ? COLUMNS : Y_STEP) {
        vector row[ACROSS];
        // The CPU follows only a few rows by itself.
        UNROLLED for (int j = 0; FETCHES_Y && j < columns; j += LINE) __builtin_prefetch(y + 2 * COLUMNS + j, 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const float *from = y + v * LANES - (v == vectors - 1 ? back : 0);
            row[v] = rows > 1 ? load_once(from) : *(const vector *)from;
        }
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) sums[i][v] += x[i * x_row] * row[v];
        }
    }

    _Alignas(64) float aside[ROWS][COLUMNS + LANES];
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (int v = whole; v < vectors; v++) {
            *(vector *)(aside[i] + LANES + v * LANES - (v == vectors - 1 ? back : 0)) = sums[i][v];
        }
        UNROLLED for (int v = 0; v < whole; v++) {
            vector *to = (vector *)(z + i * Z_ROW + MIN(v * LANES, columns - LANES));
            if (add) *to += sums[i][v];
            else *to = sums[i][v];
        }
    }
    if (Z_COLUMN != 1) return transpose(rows, columns, aside[0] + LANES, COLUMNS + LANES, z, Z_COLUMN, add);
    ROLLED for (int i = 0; whole < vectors && i < rows; i++) {
        float *to = z + i * Z_ROW + whole * LANES, *from = aside[i] + LANES + whole * LANES;
        if (add) for (int j = 0; j < columns % LANES; j++) to[j] += from[j];
        else __builtin_memcpy(to, from, sizeof(float) * (columns % LANES));
    }
}

INLINE void multiply_part(Part part, float *scratch) {
    float *block = scratch, *strips = scratch + BLOCK;
    long width = part.column_end - part.column;
    for (long p = 0; p < K; p += STEPS) {
        long steps = MIN(STEPS, K - p);
        const float *y = part.y + p * Y_STEP + part.column * Y_COLUMN;
        if (PACKS_Y) pack_block(steps, width, y, block);
        for (long top = part.row; top < part.row_end; top += GROUP) {
            long rows = MIN(GROUP, part.row_end - top);
            const float *x = part.x + top * X_ROW + p * X_STEP;
            if (PACKS_X) pack_strips(rows, steps, x, strips);
            for (long j = 0; j < width; j += COLUMNS) {
                if (PACKS_X) fetch_piece(j / COLUMNS, MIN(GROUP, part.row_end - top - GROUP), steps, x + GROUP * X_ROW);
                for (long i = 0; i < rows; i += ROWS) {
                    const float *strip = PACKS_X ? strips + i / ROWS * STRIP : x + i * X_ROW;
                    const float *panel = PACKS_Y ? block + j * STEPS : y + j;
                    float *z = part.z + (top + i) * Z_ROW + (part.column + j) * Z_COLUMN;
                    any_tile(rows - i, width - j, steps, strip, panel, z, p > 0);
                }
            }
        }
    }
}
