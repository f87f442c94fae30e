// The problem's sizes, all known when compiling, and how its channels are laid across vectors.
//
// A kernel reads a SOURCE through the filter, at each position of a TARGET. The source is the input and the
// target is the output, or the reverse if BACKWARD. The lanes of a vector are always target channels:
//
//   implicit GEMM  a panel is some vectors of one group's channels. Each source value fills all lanes.
//   WINOGRAD       the same, on transformed values: see winograd.h.
//   DIRECT         a panel is one vector, across groups. Each lane gets a source value of its own group.
//
// A slab is the source channels that a panel reads. The panels of one group share theirs.
//
// Tuning parameters:
//   VECTORS  the most vectors in a panel
//   SLIDE    whether a source value, once loaded, meets all the filter's columns

#include "lanes.h"
#include "team.h"

#ifndef VECTORS
#define VECTORS 1
#endif
#ifndef SLIDE
#define SLIDE 0
#endif

// An axis A is D, H or W. Its size, filter, stride, padding and dilation are X_A, K_A, S_A, P_A and L_A.
#define REACH(A) ((K_##A - 1L) * L_##A)
#define Y(A) ((X_##A + 2L * P_##A - REACH(A) - 1) / S_##A + 1)
// The most source positions that `count` target positions in a row read, and the first that `at` reads.
#define EXTENT(A, count) \
    (BACKWARD ? ((count) - 1 + REACH(A)) / S_##A + 1 : ((count) - 1L) * S_##A + REACH(A) + 1)
#define FIRST_READ(A, at) (BACKWARD ? -floor_of(REACH(A) - (at) - P_##A, S_##A) : (at) * S_##A - P_##A)
#define LAST_READ(A, at) (BACKWARD ? ((at) + P_##A) / S_##A : (at) * S_##A - P_##A + REACH(A))

INLINE long floor_of(long x, long y) { return x / y - (x % y < 0); }

enum {
    SOURCE_D = BACKWARD ? Y(D) : X_D,
    SOURCE_H = BACKWARD ? Y(H) : X_H,
    SOURCE_W = BACKWARD ? Y(W) : X_W,
    TARGET_D = BACKWARD ? X_D : Y(D),
    TARGET_H = BACKWARD ? X_H : Y(H),
    TARGET_W = BACKWARD ? X_W : Y(W),
    SOURCE_LAST = BACKWARD ? Y_LAST : X_LAST,  // whether it is channels-last
    TARGET_LAST = BACKWARD ? X_LAST : Y_LAST,
    IN = BACKWARD ? Y_C : X_C,  // channels of a group
    OUT = BACKWARD ? X_C : Y_C,
    SOURCE_C = GROUPS * IN,
    TARGET_C = GROUPS * OUT,
    TAPS = K_D * K_H * K_W,

    SLABS = DIRECT ? CEIL(TARGET_C, LANES) : GROUPS,
    SLAB_VECTORS = DIRECT ? IN : CEIL(IN, LANES),
    // Floats from one position of a packed slab to the next. A round number would crowd a few cache sets.
    PITCH = SLAB_VECTORS * LANES + (!DIRECT && SLAB_VECTORS * LANES % 64 == 0 ? 16 : 0),
    CHANNEL_PITCH = DIRECT ? LANES : 1,

    RUN = SLIDE ? K_W : 1,  // the filter's columns that are taken at once
    MOST_VECTORS = DIRECT ? 1 : CLAMP(REGISTERS / 2 / RUN, 1, VECTORS),
    PANEL_VECTORS = EVEN(CEIL(OUT, LANES), MOST_VECTORS),
    PANEL = PANEL_VECTORS * LANES,
    PANELS = DIRECT ? 1 : CEIL(OUT, PANEL),  // of a slab

    // The target columns of one phase meet the same taps. Only a strided backward pass has several.
    PHASES = WINOGRAD ? 2 : BACKWARD ? S_W : 1,
    STEP = WINOGRAD ? 4 : BACKWARD ? 1 : S_W,  // packed columns between the target columns of a phase
    SPREAD = WINOGRAD ? 2 : 1,  // sums for each target column
    PACKED_K_W = WINOGRAD ? 4 : K_W,
};

#define SOURCE_VOLUME ((long)SOURCE_D * SOURCE_H * SOURCE_W)
#define TARGET_VOLUME ((long)TARGET_D * TARGET_H * TARGET_W)
// A panel's weights, or their gradients, are packed as [tap][source channel][PANEL].
#define PANEL_WEIGHTS ((long)K_D * K_H * PACKED_K_W * IN * PANEL)

INLINE Range panel_channels(long slab, long panel) {
    long first = DIRECT ? slab * LANES : slab * OUT + panel * PANEL;
    int is_full = (DIRECT ? TARGET_C : OUT) % PANEL == 0;
    return (Range){first, is_full ? PANEL : MIN(PANEL, (DIRECT ? TARGET_C : (slab + 1) * OUT) - first)};
}

// One source channel of a packed position, as the lanes need it.
INLINE vector source_value(const float *at) { return DIRECT ? load_once(at) : splat(*at); }

// The inner loops visit the source columns under `width` target columns in order, each once.
#define VISITS(width) (RUN > 1 ? ((width) - 1) * STEP + RUN : (width))
#define VISIT_PITCH ((long)PITCH * (RUN > 1 ? 1 : STEP))

// The target column that meets a visited source column at a column of the filter, or -1.
INLINE int column_met(int visit, int tap, int width) {
    int spacing = RUN > 1 ? STEP : 1, offset = visit - tap;
    return offset >= 0 && offset % spacing == 0 && offset / spacing < width ? offset / spacing : -1;
}
