// The forward pass, and with BACKWARD the gradient of the input. shape.h and blocks.h explain the words.
//
// Each thread packs its own weights and source and writes its own results, so none waits for another.

#include "shape.h"

enum {
    MOST_TILE = CLAMP((REGISTERS - 1 - RUN * PANEL_VECTORS) / PANEL_VECTORS, 1, 16),
    MOST_POSITIONS = 2048,
    THICK = 0,
    IS_ONE_RUN = RUN == K_W && PHASES == 1,
    // Whether a vector that would overhang a group's channels moves back, so that it can be stored whole.
    MOVES_BACK = TARGET_LAST && !DIRECT && !WINOGRAD && OUT > LANES && OUT % PANEL,
};

#include "blocks.h"

enum { TICKS = MIN((long)CHUNK_SLABS * CHUNK_PANELS * TILES * PHASES * SPREAD * ROWS, 8192) };

#include "ahead.h"

// The taps along one axis that fall on the source: where each is in the window, and in a panel's weights.
typedef struct {
    long source, weight;
} Tap;

#define TAPS_ALONG(A)  \
    struct {           \
        long count;    \
        Tap at[K_##A]; \
    }

// `PLACE` turns `read`, a source position, into its place in the window, or is negative where it is padding.
#define LIST_TAPS(list, A, position, PLACE, weights_apart)                                                 \
    (list).count = 0;                                                                                      \
    for (long k = 0; k < K_##A; k++) {                                                                     \
        long reached = BACKWARD ? (position) + P_##A - k * L_##A : (position) * S_##A - P_##A + k * L_##A; \
        long read = BACKWARD ? reached / S_##A : reached, place = PLACE;                                   \
        if (place >= 0 && !(BACKWARD && reached % S_##A))                                                  \
            (list).at[(list).count++] = (Tap){place, k * (weights_apart)};                                 \
    }

typedef TAPS_ALONG(H) RowTaps;

typedef struct {
    FLOATS(window, CHUNK_SLABS * WINDOW_SLAB);
    FLOATS(weights, CHUNK_SLABS * CHUNK_PANELS * PANEL_WEIGHTS);
    FLOATS(biases, (CHUNK_SLABS * CHUNK_PANELS + 1) * PANEL);  // The last panel is zeros.
    FLOATS(staged, (long)ROWS * SPREAD * COLUMNS * PANEL);  // results that cannot be stored as whole vectors
    TAPS_ALONG(D) planes;
    RowTaps rows[ROWS];
    TAPS_ALONG(W) columns;
    Ahead ahead;
    int has_non_finite;
} Scratch;

// Of a panel's vector, counted from the panel's first channel.
INLINE long first_lane(long index, long channels) {
    return MOVES_BACK ? MIN(index * LANES, channels - LANES) : index * LANES;
}

// `weights` is [output][input][tap], or with `weights_last` [output][tap][input].
OUTLINE void pack_weights(const float *weights, long weights_last, const float *bias, Range channels, float *to,
                          float *to_bias) {
    long tap_step = weights_last ? X_C : 1, input_step = weights_last ? 1 : TAPS;
    long output_step = (long)X_C * TAPS, in_step = BACKWARD ? output_step : input_step;
    // Whichever axis lies together is read in runs.
    int by_taps = TAPS > 1 && !weights_last;
    long runs = by_taps ? IN : TAPS, length = by_taps ? TAPS : IN;
    for (long v = 0; v < PANEL; v += LANES) {
        long rows[LANES];
        for (long l = 0; l < LANES; l++) {
            long channel = channels.first + MIN(first_lane(v / LANES, channels.count) + l, channels.count - 1);
            to_bias[v + l] = bias[channel];
            rows[l] = BACKWARD ? channel / OUT * IN * output_step + channel % OUT * input_step
                               : channel * output_step;
        }
        for (long run = 0; run < runs; run++) {
            gather_lanes(weights + run * (by_taps ? in_step : tap_step), rows, by_taps ? 1 : in_step, length,
                         to + v + run * (by_taps ? PANEL : IN * PANEL), by_taps ? IN * PANEL : PANEL);
        }
    }
    if (WINOGRAD) spread_weights(to);
}

INLINE void add_taps(int width, const float *source, const float *weights, vector sums[TILE][PANEL_VECTORS]) {
    ROLLED for (long i = 0; i < IN; i++, source += CHANNEL_PITCH, weights += PANEL) {
        vector filter[RUN][PANEL_VECTORS];
        UNROLLED for (int k = 0; k < RUN; k++) {
            const float *tap = weights + (BACKWARD ? RUN - 1L - k : k) * IN * PANEL;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) filter[k][v] = load_once(tap + v * LANES);
        }
        UNROLLED for (int visit = 0; visit < VISITS(width); visit++) {
            vector value = source_value(source + visit * VISIT_PITCH);
            UNROLLED for (int k = 0; k < RUN; k++) {
                int t = column_met(visit, k, width);
                if (t < 0) continue;
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] += value * filter[k][v];
            }
            keep_alive(value);
        }
    }
}

typedef struct {
    float *at;
    long row_step, column_step;
} View;

typedef struct {
    const float *source, *weights, *bias;
    View target;
    long rows, columns, channels;
} Strip;

// `width` columns of one phase, in every row of the band. Inlined, so that the sums are registers.
INLINE void compute_strip(int width, Scratch *scratch, Strip strip) {
    for (long row = 0; row < strip.rows; row++) {
        fetch_ahead(&scratch->ahead);
        vector sums[TILE][PANEL_VECTORS];
        UNROLLED for (int t = 0; t < width; t++) {
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = ((const vector *)strip.bias)[v];
        }
        const RowTaps *rows = &scratch->rows[row];
        for (const Tap *d = scratch->planes.at; d < scratch->planes.at + scratch->planes.count; d++) {
            for (const Tap *h = rows->at; h < rows->at + rows->count; h++) {
                for (long j = 0; j < (IS_ONE_RUN || WINOGRAD ? 1 : scratch->columns.count); j++) {
                    Tap w = IS_ONE_RUN ? (Tap){0, 0} : scratch->columns.at[j];
                    add_taps(width, strip.source + d->source + h->source + w.source,
                             strip.weights + d->weight + h->weight + w.weight, sums);
                }
            }
        }
        float *to = strip.target.at + row * strip.target.row_step;
        UNROLLED for (int t = 0; t < width; t++, to += strip.target.column_step) {
            if (!WINOGRAD && TARGET_W % PHASES && t >= strip.columns) break;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                *(vector *)(to + first_lane(v, strip.channels)) = sums[t][v];
        }
    }
}

OUTLINE void compute_full_strip(Scratch *scratch, const Strip *strip) {
    compute_strip(TILE, scratch, *strip);
}

OUTLINE void compute_last_strip(Scratch *scratch, const Strip *strip) {
    compute_strip(TAIL, scratch, *strip);
}

OUTLINE void store_staged(const float *staged, const Block *block, long channels, float *to) {
    int is_one_run = COLUMNS == TARGET_W;
    long runs = is_one_run ? 1 : block->rows.count,
         length = block->columns.count * (is_one_run ? block->rows.count : 1);
    for (long run = 0; run < runs; run++, staged += COLUMNS * PANEL) {
        if (!TARGET_LAST) {
            for (long v = 0; v < channels; v += LANES) {
                float *rows = to + v * TARGET_VOLUME + run * TARGET_W;
                scatter_lanes(staged + v, PANEL, length, rows, TARGET_VOLUME, channels - v);
            }
            continue;
        }
        // Only the last panel comes here, so the size is a constant.
        for (long j = 0; j < length; j++) {
            size_t bytes = sizeof(float) * ((DIRECT ? TARGET_C : OUT) % PANEL);
            __builtin_memcpy(to + (run * TARGET_W + j) * TARGET_C, staged + j * PANEL, bytes);
        }
    }
}

INLINE void compute_panel(Scratch *scratch, const Block *block, const float *slab, const float *weights,
                          const float *bias, Range channels, float *target) {
    target += target_offset(block, block->planes.first, channels.first);
    int is_staged = !TARGET_LAST || (!MOVES_BACK && channels.count < PANEL);
    View result = is_staged ? (View){scratch->staged, COLUMNS * PANEL, PANEL}
                            : (View){target, (long)TARGET_W * TARGET_C, TARGET_C};
    View sums = WINOGRAD ? (View){scratch->staged, SPREAD * COLUMNS * PANEL, PANEL} : result;
    long width = block->columns.count, columns = CEIL(width, PHASES);
    for (long phase = 0; phase < (WINOGRAD ? 4 : MIN(PHASES, width)); phase++) {
        // Both of Winograd's columns add the second term once.
        const float *start = WINOGRAD && phase != 1 ? scratch->biases + CHUNK_SLABS * CHUNK_PANELS * PANEL : bias;
        if (WINOGRAD) {
            scratch->columns.at[0] = (Tap){phase * PITCH, phase * IN * PANEL};
        } else {
            LIST_TAPS(scratch->columns, W, block->columns.first + phase, (read - block->left) * PITCH,
                      IN * PANEL)
        }
        for (long t = 0; t < columns; t += TILE) {
            long column = phase + t * PHASES * SPREAD;
            View to = {sums.at + column * sums.column_step, sums.row_step,
                       sums.column_step * PHASES * SPREAD};
            Strip strip = {slab + t * STEP * PITCH, weights, start, to, block->rows.count,
                           CEIL(width - column, PHASES), channels.count};
            if (!TAIL || t + TILE <= columns) compute_full_strip(scratch, &strip);
            else compute_last_strip(scratch, &strip);
        }
    }
    for (long row = 0; WINOGRAD && row < block->rows.count; row++) {
        scratch->has_non_finite |= join_terms(sums.at + row * sums.row_step, width,
                                              result.at + row * result.row_step, result.column_step);
    }
    if (is_staged) store_staged(scratch->staged, block, channels.count, target);
}

OUTLINE void compute_chunk(Scratch *scratch, Chunk chunk, Range sheets, long samples, const float *source,
                           const float *weights, long weights_last, const float *bias, float *target) {
    long panels = chunk.slabs.count * chunk.panels.count;
    for (long p = 0; p < panels; p++) {
        pack_weights(weights, weights_last, bias, chunk_channels(chunk, p), scratch->weights + p * PANEL_WEIGHTS,
                     scratch->biases + p * PANEL);
    }
    __builtin_memset(scratch->biases + CHUNK_SLABS * CHUNK_PANELS * PANEL, 0, sizeof(float) * PANEL);
    scratch->has_non_finite |= has_non_finite(scratch->weights, panels * PANEL_WEIGHTS);
    for (Block block = {0}; take_block(&block, &sheets);) {
        fill_window(&block, chunk.slabs, source, samples, scratch->window);
        aim_ahead(&scratch->ahead, block, sheets, chunk, source, target);
        LIST_TAPS(scratch->planes, D, block.planes.first,
                  read >= 0 && read < SOURCE_D ? read % SLOTS * WINDOW_PLANE : -1,
                  (long)K_H * PACKED_K_W * IN * PANEL)
        for (long row = 0; row < block.rows.count; row++) {
            LIST_TAPS(scratch->rows[row], H, block.rows.first + row,
                      read < SOURCE_H ? (read - block.top) * WINDOW_ROW : -1, (long)PACKED_K_W * IN * PANEL)
        }
        for (long p = 0; p < panels; p++) {
            compute_panel(scratch, &block, scratch->window + p / chunk.panels.count * WINDOW_SLAB,
                          scratch->weights + p * PANEL_WEIGHTS, scratch->biases + p * PANEL,
                          chunk_channels(chunk, p), target);
        }
    }
}

// The sizes from `groups` to `y_last` are only the key: macros have their values.
int convolve(long n, long groups, long x_c, long y_c, long x_d, long x_h, long x_w, long k_d, long k_h,
             long k_w, long s_d, long s_h, long s_w, long p_d, long p_h, long p_w, long l_d, long l_h,
             long l_w, long x_last, long y_last, long weights_last, long threads, const float *source,
             const float *weights, const float *bias, float *target) {
    long sheets = sheet_count(n);
    int outcome = 0;
#pragma omp parallel num_threads(threads) if (repays_threads(n)) reduction(| : outcome)
    {
        long team = omp_get_num_threads();
        // Sharing every chunk evens the load out, but then each thread packs all the weights.
        int shares_chunks = sheets >= 4 * team && n * TARGET_VOLUME >= 2048 * team;
        Range own = own_share(shares_chunks ? sheets : CHUNKS * sheets);
        void *memory = reserve(sizeof(Scratch));
        Scratch *scratch = aligned(memory);
        if (memory) list_lines(&scratch->ahead), scratch->has_non_finite = 0;
        for (long chunk = 0; memory && chunk < CHUNKS; chunk++) {
            Range part = overlap(own, shares_chunks ? 0 : chunk * sheets, sheets);
            if (part.count > 0)
                compute_chunk(scratch, chunk_at(chunk), part, n, source, weights, weights_last, bias, target);
        }
        outcome = !memory ? NO_MEMORY : scratch->has_non_finite ? NOT_FINITE : 0;
        __builtin_free(memory);
    }
    return outcome;
}
