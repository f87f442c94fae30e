// Cuts the work into blocks that stay in a core's cache, and packs the source for them.
//
// A chunk is the channels that are taken at once, and a band is the rows and columns. A thread takes a chunk
// through a band plane by plane. Its window is a ring of the source planes in reach, so that each is packed
// once. Packing pads the columns with zeros and converts the layout, so the inner loops know of neither.
//
// Tuning parameters:
//   CHANNELS  the most channels in a chunk of several slabs
//   CACHE     the KiB for a window, and as many again for a chunk's weights
//
// The kernel says how many target columns a tile may have (MOST_TILE), how many positions a block may have
// (MOST_POSITIONS), and whether a block may have several planes (THICK).

#include "winograd.h"

#define BUDGET (CACHE * 1024L / 4)

enum {
    CHUNK_PANELS = EVEN(PANELS, CLAMP(BUDGET / PANEL_WEIGHTS, 1, PANELS)),
    MOST_SLABS = MIN(CHANNELS / (DIRECT ? LANES : MAX(IN, OUT)), BUDGET / (PANELS * PANEL_WEIGHTS)),
    CHUNK_SLABS = EVEN(SLABS, MAX(MOST_SLABS, 1)),
    SLAB_CHUNKS = CEIL(PANELS, CHUNK_PANELS),
    CHUNKS = CEIL(SLABS, CHUNK_SLABS) * SLAB_CHUNKS,

    FITTING = BUDGET /
        ((long)CHUNK_SLABS * PITCH * MIN(REACH(D) + 1, SOURCE_D) * (BACKWARD ? 1 : S_H) * STEP / SPREAD +
         PANEL),
    POSITIONS = MIN(FITTING, MOST_POSITIONS),
    OVERLAP = EXTENT(H, 1) - (BACKWARD ? 1 : S_H),
    LEAST_ROWS = MIN(OVERLAP > 0 ? 2 + OVERLAP : 1, TARGET_H),  // or most rows would be packed several times
    PHASE_COLUMNS = CEIL(TARGET_W, PHASES),
    TILE = EVEN(PHASE_COLUMNS, MOST_TILE),
    TAIL = PHASE_COLUMNS % TILE,
    TILES = EVEN(CEIL(PHASE_COLUMNS, TILE), MAX(POSITIONS / LEAST_ROWS / PHASES / TILE, 1)),
    COLUMNS = MIN(TILES * TILE, PHASE_COLUMNS) * PHASES,
    ROWS = EVEN(TARGET_H, MAX(POSITIONS / COLUMNS, LEAST_ROWS)),
    PLANES = THICK ? EVEN(TARGET_D, MAX(POSITIONS / ROWS / COLUMNS, 1)) : 1,
    BANDS_ACROSS = CEIL(TARGET_W, COLUMNS),
    BANDS = CEIL(TARGET_H, ROWS) * BANDS_ACROSS,

    SLOTS = MIN(EXTENT(D, PLANES), SOURCE_D),
    WINDOW_ROWS = MIN(EXTENT(H, ROWS), SOURCE_H),
    WINDOW_COLUMNS = EXTENT(W, COLUMNS),
};

// A window is [slab][slot][row][column][PITCH]. The extra line spreads the slabs over the cache's sets.
#define WINDOW_ROW ((WINOGRAD ? 2L * COLUMNS : WINDOW_COLUMNS) * (long)PITCH)
#define WINDOW_PLANE (WINDOW_ROWS * WINDOW_ROW)
#define WINDOW_SLAB ((CEIL(SLOTS * WINDOW_PLANE, 16) | 1) * 16)

#define FLOATS(name, count) _Alignas(64) float name[count]

typedef struct {
    Range slabs, panels;
} Chunk;

typedef struct {
    long sample;
    Range planes, rows, columns;  // of the target
    long top, left;               // the source row and column at which the window starts
    long unpacked;                // the first source plane that the window has not yet held
} Block;

INLINE Range piece(long index, long size, long whole) {
    return size >= whole ? (Range){0, whole} : (Range){index * size, MIN(size, whole - index * size)};
}

INLINE Chunk chunk_at(long index) {
    return (Chunk){piece(index / SLAB_CHUNKS, CHUNK_SLABS, SLABS),
                   piece(index % SLAB_CHUNKS, CHUNK_PANELS, PANELS)};
}

// Of a chunk's panels, counted slab by slab.
INLINE Range chunk_channels(Chunk chunk, long index) {
    return panel_channels(chunk.slabs.first + index / chunk.panels.count,
                          chunk.panels.first + index % chunk.panels.count);
}

// Work is dealt out in sheets: one plane of one band of one sample.
INLINE long sheet_count(long samples) { return samples * BANDS * TARGET_D; }

// Moves `block`, which starts as zeros, on to the first of `sheets`, and takes those that it covers off them.
INLINE int take_block(Block *block, Range *sheets) {
    if (sheets->count <= 0) return 0;
    long plane = sheets->first % TARGET_D, band = sheets->first / TARGET_D % BANDS;
    block->sample = sheets->first / TARGET_D / BANDS;
    block->planes = (Range){plane, MIN(MIN(PLANES, TARGET_D - plane), sheets->count)};
    block->rows = piece(band / BANDS_ACROSS, ROWS, TARGET_H);
    block->columns = piece(band % BANDS_ACROSS, COLUMNS, TARGET_W);
    block->top = MAX(FIRST_READ(H, block->rows.first), 0);
    block->left = FIRST_READ(W, block->columns.first);
    if (!plane) block->unpacked = 0;
    sheets->first += block->planes.count, sheets->count -= block->planes.count;
    return 1;
}

// Of the block's first position in a plane of the target.
INLINE long target_offset(const Block *block, long plane, long channel) {
    long position = (plane * TARGET_H + block->rows.first) * TARGET_W + block->columns.first;
    long within = TARGET_LAST ? position * TARGET_C + channel : channel * TARGET_VOLUME + position;
    return block->sample * TARGET_VOLUME * TARGET_C + within;
}

// A stride longer than the filter passes over some rows and planes.
#define IS_READ(A, at) (BACKWARD || ((at) + P_##A) % S_##A <= REACH(A))

// Whether one load and one fixed shuffle of a channels-last position give a vector of its slab.
enum { IS_LOADABLE = SOURCE_LAST && (!DIRECT || (LANES % OUT == 0 && IN <= OUT)) };

INLINE void pack_position(const float *from, const float *end, long slab, float *to) {
    if (!DIRECT) {
        for (long v = 0; v < SLAB_VECTORS; v++) {
            const float *at = from + slab * IN + v * LANES;
            ((vector *)to)[v] = IN % LANES ? load_before(at, end) : *(const vector *)at;
        }
        return;
    }
    const float *at = from + slab * (LANES / OUT) * IN;
    vector all = IN != OUT || SOURCE_C % LANES ? load_before(at, end) : *(const vector *)at;
    UNROLLED for (int i = 0; i < MIN(IN, LANES); i++) {
#define OWN(l) all[((l) / OUT * IN + i) % LANES]
#define OWN_QUAD(q) OWN(q), OWN(q + 1), OWN(q + 2), OWN(q + 3)
        ((vector *)to)[i] = (vector){EACH_QUAD(OWN_QUAD)};
    }
}

// `from` and `to` are at the first column of row 0 that is not padding.
OUTLINE void pack_plane(const float *from, const float *end, Range slabs, Range rows, long columns,
                        float *to) {
    enum { COLUMN = SOURCE_LAST ? SOURCE_C : 1 };
    if (IS_LOADABLE) {
        for (long h = rows.first; h < rows.first + rows.count; h++, to += WINDOW_ROW) {
            if (!IS_READ(H, h)) continue;
            for (long w = 0; w < columns; w++) {
                for (long s = 0; s < slabs.count; s++) {
                    const float *position = from + (h * SOURCE_W + w) * COLUMN;
                    pack_position(position, end, slabs.first + s, to + s * WINDOW_SLAB + w * PITCH);
                }
            }
        }
        return;
    }
    for (long slab = slabs.first; slab < slabs.first + slabs.count; slab++, to += WINDOW_SLAB) {
        for (long v = 0; v < SLAB_VECTORS; v++) {
            long channels[LANES];
            for (long l = 0; l < LANES; l++) {
                long channel = DIRECT ? MIN(slab * LANES + l, TARGET_C - 1) / OUT * IN + v
                                      : slab * IN + MIN(v * LANES + l, IN - 1);
                channels[l] = SOURCE_LAST ? channel : channel * SOURCE_VOLUME;
            }
            for (long r = 0, h = rows.first; r < rows.count; r++, h++) {
                if (!IS_READ(H, h)) continue;
                const float *row = from + h * SOURCE_W * COLUMN;
                gather_lanes(row, channels, COLUMN, columns, to + r * WINDOW_ROW + v * LANES, PITCH);
            }
        }
    }
}

// Volatile, or the compiler would call memset for each few bytes.
INLINE void clear_columns(float *row, long first, long end) {
    for (long j = first * PITCH; j < end * PITCH; j += LANES) *(volatile vector *)(row + j) = (vector){0};
}

OUTLINE void pad_columns(long slabs, long rows, Range kept, float *plane) {
    for (long s = 0; s < slabs; s++) {
        for (long r = 0; r < rows; r++) {
            float *row = plane + s * WINDOW_SLAB + r * WINDOW_ROW;
            clear_columns(row, 0, kept.first);
            clear_columns(row, kept.first + kept.count, WINDOW_COLUMNS);
        }
    }
}

// Packs the source planes that `block` reads and the window lacks.
INLINE void fill_window(Block *block, Range slabs, const float *source, long samples, float *window) {
    long bottom = MIN(LAST_READ(H, block->rows.first + block->rows.count - 1), SOURCE_H - 1);
    long last = MIN(LAST_READ(D, block->planes.first + block->planes.count - 1), SOURCE_D - 1);
    Range rows = {block->top, bottom + 1 - block->top};
    Range kept = {CLAMP(-block->left, 0, WINDOW_COLUMNS), 0};
    kept.count = CLAMP(SOURCE_W - block->left, kept.first, WINDOW_COLUMNS) - kept.first;
    for (long d = MAX(FIRST_READ(D, block->planes.first), block->unpacked); d <= last; d++) {
        if (!IS_READ(D, d)) continue;
        long position = d * SOURCE_H * SOURCE_W + CLAMP(block->left, 0, SOURCE_W);
        const float *from =
            source + block->sample * SOURCE_VOLUME * SOURCE_C + position * (SOURCE_LAST ? SOURCE_C : 1);
        float *plane = window + d % SLOTS * WINDOW_PLANE;
        pad_columns(slabs.count, rows.count, kept, plane);
        pack_plane(from, source + samples * SOURCE_VOLUME * SOURCE_C, slabs, rows, kept.count,
                   plane + kept.first * PITCH);
        for (long s = 0; WINOGRAD && s < slabs.count; s++) {
            for (long r = 0; r < rows.count; r++)
                spread_source(plane + s * WINDOW_SLAB + r * WINDOW_ROW, COLUMNS / 2);
        }
    }
    block->unpacked = MAX(block->unpacked, last + 1);
}

INLINE int repays_threads(long samples) {
    return samples * (double)TARGET_VOLUME * SLABS * PANELS * (PANEL_WEIGHTS / LANES + 8) > LEAST_SHARED;
}
