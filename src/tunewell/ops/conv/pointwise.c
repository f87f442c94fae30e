// A filter of one tap, forward and with BACKWARD for the gradient of the input, as a product of matrices.
//
// No size is compiled in, so one binary serves every layer. The vectors lie along the target's last axis.

enum { FETCHES_NEXT = 0 };

#include "product.h"
#include "strided.h"

int convolve(long n, long groups, long x_c, long y_c, long x_d, long x_h, long x_w, long k_d, long k_h,
             long k_w, long s_d, long s_h, long s_w, long p_d, long p_h, long p_w, long l_d, long l_h,
             long l_w, long x_last, long y_last, long weights_last, long threads, const float *source,
             const float *weights, const float *bias, float *target) {
    Input input = {n, x_c, x_last, {x_d, x_h, x_w}, {s_d, s_h, s_w}};
    void *copy = reserve_copy(&input);
    if (!copy) return NO_MEMORY;
    const float *from = is_strided(&input) && !BACKWARD ? aligned(copy) : source;
    float *to = is_strided(&input) && BACKWARD ? aligned(copy) : target;
    long in = BACKWARD ? y_c : x_c, out = BACKWARD ? x_c : y_c, volume = met_volume(&input);
    int source_last = (BACKWARD ? y_last : x_last) || volume == 1;
    int target_last = (BACKWARD ? x_last : y_last) || volume == 1;
    if (source_last && target_last) volume *= n, n = 1;
    Matrix filter = BACKWARD ? (Matrix){weights, out, 1} : (Matrix){weights, 1, in}, start = {bias, 0, 1};
    int outcome = 0, is_shared = (double)n * volume * (in + 8) * out > LEAST_SHARED * LANES;
#pragma omp parallel num_threads(threads) if (is_shared) reduction(| : outcome)
    {
        if (from != source) copy_met(&input, source, aligned(copy));
        long rows = target_last ? volume : out, columns = target_last ? out : volume;
        Range tiles = {0, tile_count(rows)}, panels = {0, panel_count(columns)};
        // Threads that share rows each pack all of b, and those that share columns each read all of a.
        int shares_rows = rows > columns || n * panels.count < omp_get_num_threads();
        long units = shares_rows ? tiles.count : panels.count;
        Range own = own_share(n * units);
        void *memory = reserve_band(in);
        outcome = memory ? 0 : NO_MEMORY;
        for (long sample = own.first / units; memory && sample * units < own.first + own.count; sample++) {
            Matrix x = positions_of(from + sample * volume * in, source_last, in, volume);
            Product product = {rows, columns, in, x, filter, start, to + sample * volume * out, columns};
            if (!target_last)
                product.a = transposed(filter), product.b = transposed(x), product.start = transposed(start);
            Range part = overlap(own, sample * units, units);
            multiply(&product, shares_rows ? part : tiles, shares_rows ? panels : part, aligned(memory));
        }
        __builtin_free(memory);
        if (to != target) {
#pragma omp barrier
            spread_met(&input, to, bias, target);
        }
    }
    __builtin_free(copy);
    return outcome;
}
