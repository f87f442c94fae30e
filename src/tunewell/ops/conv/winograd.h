// Winograd's F(2, 3) along the width: two target columns from four products, where the filter takes six.
//
// For source columns a, b, c, d under a filter f, g, h, the two are p + q + r and q - r - s, with
//
//   p = (a - c) f    q = (b + c) (f + g + h) / 2    r = (c - b) (f - g + h) / 2    s = (b - d) h
//
// Each of the four terms is summed over channels, planes and rows as a phase of the implicit GEMM.

// Turns a packed row of 2 * pairs + 2 columns into each pair's four terms, in place, from the end.
OUTLINE void spread_source(float *row, long pairs) {
    for (long pair = pairs - 1; pair >= 0; pair--) {
        vector *from = (vector *)(row + 2 * pair * PITCH), *to = (vector *)(row + 4 * pair * PITCH);
        for (long v = 0, next = PITCH / LANES; v < SLAB_VECTORS; v++) {
            vector a = from[v], b = from[v + next], c = from[v + 2 * next], d = from[v + 3 * next];
            to[v] = a - c, to[v + next] = b + c, to[v + 2 * next] = c - b, to[v + 3 * next] = b - d;
        }
    }
}

// The same for a panel's weights, from three taps a row to four.
OUTLINE void spread_weights(float *weights) {
    for (long row = (long)K_D * K_H - 1, next = (long)IN * PANEL_VECTORS; row >= 0; row--) {
        vector *from = (vector *)weights + 3 * row * next, *to = (vector *)weights + 4 * row * next;
        for (long v = 0; v < next; v++) {
            vector f = from[v + (BACKWARD ? 2 * next : 0)], g = from[v + next],
                   h = from[v + (BACKWARD ? 0 : 2 * next)];
            to[v] = f, to[v + next] = (f + h + g) * 0.5f, to[v + 2 * next] = (f + h - g) * 0.5f,
            to[v + 3 * next] = h;
        }
    }
}

// Turns a row of summed terms, each a PANEL, into `columns` of the target. `to` may be `terms`.
// Returns whether one of them is not finite.
OUTLINE int join_terms(const float *terms, long columns, float *to, long column_step) {
    indices found = {0};
    for (long column = 0; column < columns; column += 2, terms += 4 * PANEL, to += 2 * column_step) {
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            const vector *from = (const vector *)terms + v;
            vector p = from[0], q = from[PANEL_VECTORS], r = from[2 * PANEL_VECTORS],
                   s = from[3 * PANEL_VECTORS];
            ((vector *)to)[v] = p + q + r;
            found |= non_finite_lanes(p + q + r);
            if (column + 1 == columns) continue;
            ((vector *)(to + column_step))[v] = q - r - s;
            found |= non_finite_lanes(q - r - s);
        }
    }
    return has_any(found);
}
