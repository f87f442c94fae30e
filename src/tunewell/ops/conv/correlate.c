// The gradient of the weights. The source is the input, and the target, which is only read, is the output's
// gradient. shape.h and blocks.h explain the words.
//
// The sum over positions is cut into `split_k` parts, which are added in a fixed order. So the result depends
// on the config alone, and not on the number of threads or on which did what.

#include "shape.h"

enum {
    MOST_TILE = RUN > 1 ? 8 : 4,
    MOST_POSITIONS = DIRECT ? 1024
                            : 256,  // Every line reads a block's gradients, so they stay in the L1 cache.
    THICK = 1,
};

#include "blocks.h"

// A line is one source channel under RUN taps. Several lines' sums are kept in registers.
enum {
    RUNS = TAPS / RUN,
    SPARE = REGISTERS - 1 - (RUN > 1 ? CEIL(RUN, STEP) : 1) * PANEL_VECTORS,
    MOST_LINES = CLAMP(SPARE / (RUN * PANEL_VECTORS), 1, 12),
    // Lines under the same taps need only one address. That is worth a few lines too many.
    IS_ONE_ADDRESS = IN >= MOST_LINES && CEIL(IN, MOST_LINES) * EVEN(IN, MOST_LINES) * 15L <= IN * 16L,
    LINES = IS_ONE_ADDRESS ? EVEN(IN, MOST_LINES) : EVEN(RUNS * IN, MIN(MOST_LINES, 9)),
    RUN_LINES = IS_ONE_ADDRESS ? CEIL(IN, LINES) * LINES : IN,
    ADDRESSES = IS_ONE_ADDRESS ? 1 : LINES,
    OVERHANG = LINES * CHANNEL_PITCH,  // what the lines too many may read
    TICKS = MIN((long)CHUNK_SLABS * CHUNK_PANELS * CEIL(RUNS * RUN_LINES, LINES) * PLANES * ROWS, 8192),
};

#include "ahead.h"

#define CHUNK_WEIGHTS (CHUNK_SLABS * CHUNK_PANELS * PANEL_WEIGHTS)

typedef struct {
    FLOATS(window, CHUNK_SLABS * WINDOW_SLAB + OVERHANG);
    FLOATS(zeros, WINDOW_ROW + OVERHANG);  // a row of padding
    FLOATS(gradients, (long)PLANES * ROWS * COLUMNS * PANEL);
    FLOATS(sums, split_k == 1 ? CHUNK_WEIGHTS : 1);
    Ahead ahead;
} Scratch;

// Packs a panel's part of the block as [plane][row][column][PANEL].
OUTLINE void pack_gradients(const float *grad, const float *end, const Block *block, Range channels,
                            float *to) {
    int is_one_run = COLUMNS == TARGET_W;
    long runs = is_one_run ? 1 : block->rows.count,
         length = block->columns.count * (is_one_run ? block->rows.count : 1);
    for (long plane = 0; plane < block->planes.count; plane++) {
        const float *from = grad + target_offset(block, block->planes.first + plane, channels.first);
        for (long run = 0; run < runs; run++) {
            float *row = to + (plane * ROWS + run) * COLUMNS * PANEL;
            for (long j = 0; TARGET_LAST && j < length; j++) {
                UNROLLED for (int v = 0; v < PANEL; v += LANES) {
                    const float *at = from + (run * TARGET_W + j) * TARGET_C + v;
                    *(vector *)(row + j * PANEL + v) =
                        channels.count < PANEL ? load_before(at, end) : *(const vector *)at;
                }
            }
            for (long v = 0; !TARGET_LAST && v < PANEL; v += LANES) {
                long rows[LANES];
                for (long l = 0; l < LANES; l++) rows[l] = MIN(v + l, channels.count - 1) * TARGET_VOLUME;
                gather_lanes(from + run * TARGET_W, rows, 1, length, row + v, PANEL);
            }
        }
    }
}

typedef vector Sums[LINES][RUN][PANEL_VECTORS];

INLINE void add_columns(int width, const float *rows[ADDRESSES], long offset, const float *gradients,
                        Sums sums) {
    vector loaded[TILE][PANEL_VECTORS];
    UNROLLED for (int visit = 0; visit < VISITS(width); visit++) {
        int first = column_met(visit, 0, width);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            if (first >= 0) loaded[first][v] = load_once(gradients + first * PANEL + v * LANES);
        }
        UNROLLED for (int line = 0; line < LINES; line++) {
            const float *row = IS_ONE_ADDRESS ? rows[0] + line * CHANNEL_PITCH : rows[line];
            vector value = source_value(row + offset + visit * VISIT_PITCH);
            UNROLLED for (int k = 0; k < RUN; k++) {
                int t = column_met(visit, k, width);
                if (t < 0) continue;
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[line][k][v] += value * loaded[t][v];
            }
            keep_alive(value);
        }
    }
}

// Adds the block's terms to `totals`, a panel's, for the lines from `first` on.
OUTLINE void add_lines(Scratch *scratch, const Block *block, const float *slab, long first, float *totals) {
    Sums sums;
    UNROLLED for (int line = 0; line < LINES; line++) {
        UNROLLED for (int k = 0; k < RUN; k++) {
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[line][k][v] = (vector){0};
        }
    }
    long front[ADDRESSES], top[ADDRESSES], left[ADDRESSES];
    for (int a = 0; a < ADDRESSES; a++) {
        unsigned long line = MIN(first + a, (long)RUNS * RUN_LINES - 1), tap = line / RUN_LINES * RUN;
        front[a] = FIRST_READ(D, block->planes.first) + (long)(tap / (K_H * K_W) * L_D);
        top[a] = FIRST_READ(H, block->rows.first) + (long)(tap / K_W % K_H * L_H);
        left[a] = tap % K_W * L_W * PITCH + line % RUN_LINES * CHANNEL_PITCH;
    }
    long columns = BANDS_ACROSS == 1 ? TARGET_W : block->columns.count;
    for (long plane = 0; plane < block->planes.count; plane++) {
        long starts[ADDRESSES];
        unsigned long heights[ADDRESSES];  // 0 where the plane is padding
        for (int a = 0; a < ADDRESSES; a++) {
            unsigned long d = front[a] + plane * S_D;
            heights[a] = d < SOURCE_D ? SOURCE_H : 0;
            starts[a] = (long)(d % SLOTS) * WINDOW_PLANE + (top[a] - block->top) * WINDOW_ROW + left[a];
        }
        for (long row = 0; row < block->rows.count; row++) {
            const float *rows[ADDRESSES],
                *gradients = scratch->gradients + (plane * ROWS + row) * COLUMNS * PANEL;
            int is_needed = 0;
            UNROLLED for (int a = 0; a < ADDRESSES; a++) {
                int is_inside = (unsigned long)(top[a] + row * S_H) < heights[a];
                rows[a] = is_inside ? slab + (starts[a] + row * S_H * WINDOW_ROW) : scratch->zeros;
                is_needed |= is_inside;
            }
            fetch_ahead(&scratch->ahead);
            if (!is_needed) continue;
            long t = 0;
            ROLLED for (; t + TILE <= columns; t += TILE) {
                add_columns(TILE, rows, t * STEP * PITCH, gradients + t * PANEL, sums);
            }
            if (TAIL && t < columns) add_columns(TAIL, rows, t * STEP * PITCH, gradients + t * PANEL, sums);
        }
    }
    UNROLLED for (int line = 0; line < LINES; line++) {
        unsigned long run = (first + (IS_ONE_ADDRESS ? 0 : line)) / (unsigned long)RUN_LINES;
        unsigned long channel = first + line - run * RUN_LINES;
        if (run >= RUNS || channel >= IN) break;
        UNROLLED for (int k = 0; k < RUN; k++) {
            vector *to = (vector *)(totals + ((run * RUN + k) * IN + channel) * PANEL);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) to[v] += sums[line][k][v];
        }
    }
}

OUTLINE void sum_chunk(Scratch *scratch, Chunk chunk, Range sheets, long samples, const float *x,
                       const float *grad, float *sums) {
    long panels = chunk.slabs.count * chunk.panels.count;
    __builtin_memset(sums, 0, sizeof(float) * panels * PANEL_WEIGHTS);
    for (Block block = {0}; take_block(&block, &sheets);) {
        fill_window(&block, chunk.slabs, x, samples, scratch->window);
        aim_ahead(&scratch->ahead, block, sheets, chunk, x, grad);
        for (long p = 0; p < panels; p++) {
            const float *end = grad + samples * TARGET_VOLUME * TARGET_C;
            const float *slab = scratch->window + p / chunk.panels.count * WINDOW_SLAB;
            pack_gradients(grad, end, &block, chunk_channels(chunk, p), scratch->gradients);
            for (long line = 0; line < (long)RUNS * RUN_LINES; line += LINES) {
                add_lines(scratch, &block, slab, line, sums + p * PANEL_WEIGHTS);
            }
        }
    }
}

// Adds up a panel's parts, which lie CHUNK_WEIGHTS apart, and stores them as [channel][source channel][tap].
// Returns NOT_FINITE or 0.
OUTLINE int store_panel(float *sums, long parts, Range channels, float *gradient) {
    for (long part = 1; part < parts; part++) {
        for (long j = 0; j < PANEL_WEIGHTS; j += LANES)
            *(vector *)(sums + j) += *(vector *)(sums + part * CHUNK_WEIGHTS + j);
    }
    for (long v = 0; v < channels.count; v += LANES) {
        float *rows = gradient + (channels.first + v) * IN * TAPS;
        for (long i = 0; i < (TAPS == 1 ? 1 : IN); i++) {
            scatter_lanes(sums + i * PANEL + v, TAPS == 1 ? PANEL : IN * PANEL, TAPS == 1 ? IN : TAPS,
                          rows + i * TAPS, (long)IN * TAPS, channels.count - v);
        }
    }
    return has_non_finite(gradient + channels.first * IN * TAPS, channels.count * IN * TAPS) ? NOT_FINITE : 0;
}

// The sizes from `groups` to `y_last` are only the key: macros have their values.
int correlate(long n, long groups, long x_c, long y_c, long x_d, long x_h, long x_w, long k_d, long k_h,
              long k_w, long s_d, long s_h, long s_w, long p_d, long p_h, long p_w, long l_d, long l_h,
              long l_w, long x_last, long y_last, long weights_last, long threads, const float *x,
              const float *grad, float *gradient) {
    enum { CHUNK_SIZE = CHUNK_SLABS * CHUNK_PANELS };
    long sheets = sheet_count(n), parts = CLAMP(sheets, 1, split_k);
    void *shared = reserve(split_k == 1 ? 0 : sizeof(float) * CHUNKS * parts * CHUNK_WEIGHTS);
    if (!shared) return NO_MEMORY;
    float *partial = aligned(shared);  // [chunk][part][CHUNK_WEIGHTS]
    int outcome = 0;
#pragma omp parallel num_threads(threads) if (repays_threads(n)) reduction(| : outcome)
    {
        void *memory = reserve(sizeof(Scratch));
        Scratch *scratch = aligned(memory);
        outcome = memory ? 0 : NO_MEMORY;
        if (memory) __builtin_memset(scratch->zeros, 0, sizeof scratch->zeros), list_lines(&scratch->ahead);
#pragma omp for schedule(dynamic)
        for (long task = 0; task < CHUNKS * parts; task++) {
            if (!memory) continue;
            Chunk chunk = chunk_at(task / parts);
            float *sums = split_k == 1 ? scratch->sums : partial + task * CHUNK_WEIGHTS;
            sum_chunk(scratch, chunk, share(task % parts, parts, sheets), n, x, grad, sums);
            for (long p = 0; split_k == 1 && p < chunk.slabs.count * chunk.panels.count; p++) {
                outcome |= store_panel(sums + p * PANEL_WEIGHTS, 1, chunk_channels(chunk, p), gradient);
            }
        }
#if split_k > 1
#pragma omp for schedule(static) nowait
        for (long task = 0; task < (long)CHUNKS * CHUNK_SIZE; task++) {
            Chunk chunk = chunk_at(task / CHUNK_SIZE);
            long p = task % CHUNK_SIZE;
            float *sums = partial + task / CHUNK_SIZE * parts * CHUNK_WEIGHTS + p * PANEL_WEIGHTS;
            if (p < chunk.slabs.count * chunk.panels.count && !(outcome & NO_MEMORY))
                outcome |= store_panel(sums, parts, chunk_channels(chunk, p), gradient);
        }
#endif
        __builtin_free(memory);
    }
    __builtin_free(shared);
    // A row of the output that meets only padding is passed over, so the sums do not show what it holds.
#define MAY_MISS(A) (P_##A > REACH(A) || L_##A > X_##A)
    if ((MAY_MISS(D) || MAY_MISS(H)) && has_non_finite(grad, n * TARGET_VOLUME * TARGET_C)) outcome |= NOT_FINITE;
    return outcome;
}
