// One channel a group, channels-last, forward and with BACKWARD for the gradient of the input.
//
// Such a layer does too little with each value to repay packing, so the source is read in place. A tile is some
// columns of one row, under one vector of channels. Where a tile or a vector would overhang, it moves back, and
// computes some values twice. The padding along the width is half the filter, and BACKWARD has no stride.
//
// Tuning parameters:
//   COLUMNS  the most columns in a tile
//   CACHE    the KiB for the source that a band of tiles reads. A thread takes a band through all the planes.

#include "shape.h"

// Going backward is going forward with the filter reversed.
#define BEFORE(A) (BACKWARD ? REACH(A) - P_##A : P_##A)

enum {
    TILE = EVEN(TARGET_W, MIN(COLUMNS, REGISTERS - 1 - K_W)),
    ROW_TILES = CEIL(TARGET_W, TILE),
    PLANE_TILES = TARGET_H * ROW_TILES,
    BAND = EVEN(PLANE_TILES, MAX(CACHE * 256L / ((long)K_D * S_H * S_W * TILE * GROUPS), 1)),
    BANDS = CEIL(PLANE_TILES, BAND),
    LAST_INNER = (SOURCE_W + BEFORE(W) - K_W) / S_W + 1 - TILE,  // the last tile that meets no padding
    VISITED = (TILE - 1) * S_W + K_W,
};
_Static_assert(GROUPS >= LANES && (ROW_TILES < 3 || LAST_INNER * S_W >= BEFORE(W)), "no tile fits this layer");

// The taps along an axis that fall on the source.
INLINE Range taps_inside(long first_read, long taps, long dilation, long size) {
    long first = first_read < 0 ? CEIL(-first_read, dilation) : 0;
    return (Range){first, MIN(floor_of(size - 1 - first_read, dilation) + 1, taps) - first};
}

INLINE long channel_of(long slab) { return MIN(slab * LANES, GROUPS - LANES); }

typedef struct {
    const float *source;  // under the first tap that is inside, at the tile's first column
    const vector *weights;
    const float *bias;
    float *target;
    long planes, rows;  // of the filter
} Tile;

// It meets the same padding as the tile that starts at the column `like`.
INLINE void compute_tile(long like, const Tile *tile) {
    for (long slab = 0; slab < SLABS; slab++) {
        long channel = channel_of(slab);
        vector sums[TILE], bias = *(const vector *)(tile->bias + channel);
        UNROLLED for (int t = 0; t < TILE; t++) sums[t] = bias;
        UNROLLED for (long t = TILE; t < 2 * TILE; t++) __builtin_prefetch(tile->target + t * GROUPS + channel, 1);
        ROLLED for (long d = 0; d < tile->planes; d++) {
            ROLLED for (long h = 0; h < tile->rows; h++) {
                const float *row = tile->source + (d * L_D * SOURCE_H + h * L_H) * SOURCE_W * GROUPS + channel;
                const float *taps = (const float *)(tile->weights + slab * TAPS + (d * K_H + h) * K_W);
                vector filter[K_W];
                UNROLLED for (int k = 0; k < K_W; k++) filter[k] = load_once(taps + k * LANES);
                UNROLLED for (int visit = 0; visit < VISITED; visit++) {
                    long column = like * S_W + visit - BEFORE(W);
                    if (column < 0 || column >= SOURCE_W || visit % S_W >= K_W) continue;
                    vector value = load_once(row + (visit - BEFORE(W)) * GROUPS);
                    UNROLLED for (int k = 0; k < K_W; k++) {
                        int offset = visit - k;
                        if (offset >= 0 && offset % S_W == 0 && offset / S_W < TILE)
                            sums[offset / S_W] += value * filter[k];
                    }
                    keep_alive(value);
                }
            }
        }
        UNROLLED for (int t = 0; t < TILE; t++) *(vector *)(tile->target + t * (long)GROUPS + channel) = sums[t];
    }
}

OUTLINE void compute_sheet(long sheet, const float *source, const vector *weights, const float *bias,
                           float *target) {
    long plane = sheet % TARGET_D, band = sheet / TARGET_D % BANDS, sample = sheet / TARGET_D / BANDS;
    long front = plane * S_D - BEFORE(D);
    Range planes = taps_inside(front, K_D, L_D, SOURCE_D);
    source += (sample * SOURCE_D + front + planes.first * L_D) * SOURCE_H * SOURCE_W * GROUPS;
    target += (sample * TARGET_D + plane) * TARGET_H * TARGET_W * GROUPS;
    for (long index = band * BAND; index < MIN((band + 1) * BAND, PLANE_TILES); index++) {
        long row = index / ROW_TILES, place = index % ROW_TILES, top = row * S_H - BEFORE(H);
        long column = place == ROW_TILES - 1 ? TARGET_W - TILE : place ? MIN(place * TILE, LAST_INNER) : 0;
        Range rows = taps_inside(top, K_H, L_H, SOURCE_H);
        Tile tile = {source + ((top + rows.first * L_H) * SOURCE_W + column * S_W) * GROUPS,
                     weights + (planes.first * K_H + rows.first) * K_W,
                     bias,
                     target + (row * TARGET_W + column) * GROUPS,
                     planes.count,
                     rows.count};
        if (K_W == 1 || !place) compute_tile(0, &tile);
        else if (ROW_TILES > 2 && place < ROW_TILES - 1) compute_tile(LAST_INNER, &tile);
        else if (ROW_TILES > 1) compute_tile(TARGET_W - TILE, &tile);
    }
}

// As [slab][tap]. With one channel a group, both of the weights' formats are the same.
OUTLINE void pack_weights(const float *weights, vector *to) {
    long rows[LANES];
    for (long l = 0; l < LANES; l++) rows[l] = l * TAPS;
    for (long slab = 0; slab < SLABS; slab++, to += TAPS) {
        gather_lanes(weights + channel_of(slab) * TAPS, rows, 1, TAPS, (float *)(BACKWARD ? to + TAPS - 1 : to),
                     BACKWARD ? -LANES : LANES);
    }
}

// The sizes from `groups` to `y_last` are only the key: macros have their values.
int convolve(long n, long groups, long x_c, long y_c, long x_d, long x_h, long x_w, long k_d, long k_h,
             long k_w, long s_d, long s_h, long s_w, long p_d, long p_h, long p_w, long l_d, long l_h,
             long l_w, long x_last, long y_last, long weights_last, long threads, const float *source,
             const float *weights, const float *bias, float *target) {
    void *memory = reserve(sizeof(vector) * SLABS * TAPS);
    if (!memory) return NO_MEMORY;
    pack_weights(weights, aligned(memory));
    long sheets = n * BANDS * TARGET_D;
#pragma omp parallel for num_threads(threads) if ((double)n * TARGET_VOLUME * SLABS * (TAPS + 8) > LEAST_SHARED)
    for (long sheet = 0; sheet < sheets; sheet++) compute_sheet(sheet, source, aligned(memory), bias, target);
    __builtin_free(memory);
    return has_non_finite(weights, (long)GROUPS * TAPS) ? NOT_FINITE : 0;
}
