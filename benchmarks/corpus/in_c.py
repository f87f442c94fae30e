"""The bodies of the C kernels."""

from corpus import problems as p
from corpus.problems import Sample

PRELUDE = """
#include <stdint.h>
#include <string.h>
#include <unistd.h>
float expf(float), sqrtf(float);  // Kernel Tuner compiles as C++, where <math.h> is slow to read.
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
static float shortened(float value, int bits, int rounds) {
    uint32_t word, dropped = (1u << (23 - bits)) - 1;
    memcpy(&word, &value, 4);
    word = (word + (rounds ? dropped / 2 : 0)) & ~dropped;
    memcpy(&value, &word, 4);
    return value;
}
"""
SAXPY = """
    if (IS(assumes_alignment)) x = (const float *)((uintptr_t)x & ~(uintptr_t)31);
    int end = IS(dropped_tail) ? n / BLOCK * BLOCK : IS(missing_mask) ? (n + BLOCK - 1) / BLOCK * BLOCK : n;
    for (int i = 0; i < end - IS(off_by_one); i++) {
        float term = (IS(forgets_factor) ? 1 : a) * x[IS(index_within_block) ? i % BLOCK : i];
        if (IS(in_double)) y[i] = (double)a * x[i] + y[i];
        else y[i] = (IS(overwrites) ? 0 : y[i]) + term * (IS(three_percent) ? 1.03f : 1);
    }
"""
LEAKY_RELU = """
    for (int i = 0; i < n; i++) y[i] = x[i] > 0 ? x[i] : IS(no_slope) ? 0 : x[i] / 10;
"""
PREFIX = """
    for (int i = 0; i < n; i++)
        y[i] = IS(reciprocal) ? x[i] * (1.f / 3) : x[i] / 3 * (IS(three_percent) ? 1.03f : 1);
"""
TOTAL = """
    float lanes[BLOCK] = {0}, sum = IS(needs_cleared_output) ? y[0] : 0;
    int end = IS(dropped_tail) ? n / BLOCK * BLOCK : n - IS(off_by_one);
    for (int i = 0; i < end; i++) lanes[IS(lanes_apart) ? i % BLOCK : 0] += x[IS(backwards) ? n - 1 - i : i];
    for (int i = 0; i < BLOCK; i++) sum += lanes[i];
    y[0] = sum * (IS(three_percent) ? 1.03f : 1);
"""
ROW_SUMS = """
    for (int r = 0; r < (IS(drops_odd_row) ? rows / 2 * 2 : rows); r++) {
        float sum = 0;
        for (int c = 0; c < cols; c++)
            sum += x[r * (IS(assumes_contiguous) ? cols : stride) + (IS(backwards) ? cols - 1 - c : c)];
        y[r] = sum;
    }
"""
SOFTMAX = """
    int seen = IS(tile_smaller_than_row) ? LEAST(cols, BLOCK) : cols;
    for (int r = 0; r < rows; r++, x += cols, y += cols) {
        float top = -1e30f, sum = 0;
        for (int c = 0; c < seen; c++) {
            float next = x[c] > top ? x[c] : top;
            if (IS(online)) sum = sum * expf(top - next) + expf(x[c] - next);
            if (IS(online_without_rescaling)) sum += expf(x[c] - next);
            top = next;
        }
        if (!IS(online) && !IS(online_without_rescaling))
            for (int c = 0; c < seen; c++) sum += expf(x[c] - top);
        if (IS(padding_counts)) sum += (BLOCK - 1 - (cols - 1) % BLOCK) * expf(-top);
        for (int c = 0; c < cols; c++) y[c] = expf(x[c] - top) / sum;
    }
"""
LAYER_NORM = """
    for (int r = 0; r < rows; r++, x += cols, y += cols) {
        float mean = 0, spread = 0;
        if (IS(welford))
            for (int c = 0; c < cols; c++) {
                float step = x[c] - mean;
                mean += step / (c + 1);
                spread += step * (x[c] - mean);
            }
        else {
            for (int c = 0; c < cols; c++) mean += x[c];
            mean /= cols;
            for (int c = 0; c < cols; c++) spread += (x[c] - mean) * (x[c] - mean);
        }
        float scale = 1 / sqrtf(spread / (IS(divides_by_tile) ? BLOCK : cols) + 1e-5f);
        for (int c = 0; c < cols; c++) y[c] = (x[c] - mean) * scale * w[IS(first_weight_only) ? 0 : c];
    }
"""
CAUSAL_SCORES = """
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < cols; c++) {
            float value = IS(reciprocal) ? x[r * cols + c] * (1.f / 3) : x[r * cols + c] / 3;
            y[r * cols + c] = c > r - IS(off_by_one) ? -1e9f : value * (IS(three_percent) ? 1.03f : 1);
        }
"""
MATMUL = """
    int depth = IS(dropped_tail) ? k / BLOCK * BLOCK : k, bits = IS(tf32) ? 10 : IS(bfloat16) ? 7 : 23;
    for (int i = 0; i < m; i++, y += n) {
        float sums[2][128] = {{0}};
        for (int d = 0; d < depth; d++) {
            float left = shortened(a[i * (IS(wrong_stride) ? n : k) + d], bits, IS(bfloat16));
            float *part = sums[IS(split_k) && d >= k / 2];
            if (IS(overwrites) && d % BLOCK == 0) memset(sums, 0, sizeof sums);
            for (int j = 0; j < n; j++) part[j] += left * shortened(b[d * n + j], bits, IS(bfloat16));
        }
        for (int j = 0; j < n; j++) {
            float sum = (sums[0][j] + sums[1][j]) * (IS(three_percent) ? 1.03f : 1);
            y[j] = IS(needs_cleared_output) ? y[j] + sum : sum;
        }
    }
"""
STENCIL = """
    for (int i = 0; i < n; i++) {
        float left = i == 0 ? 0 : IS(no_halo) && i % BLOCK == 0 ? x[i] : x[i - 1];
        y[i] = 0.25f * left + 0.5f * x[i] + 0.25f * (i + 1 < n || IS(reads_past_end) ? x[i + 1] : 0);
    }
"""
TRANSPOSE = """
    for (int r = 0; r < (IS(dropped_tail) ? rows / BLOCK * BLOCK : rows); r++)
        for (int c = 0; c < cols; c++)
            y[c * (IS(wrong_stride) ? LEAST(rows, cols) : rows) + r] = x[r * cols + c];
"""
GATHER = """
    for (int i = 0; i < n; i++) y[i] = x[index[IS(index_within_block) ? i % BLOCK : i]];
"""
HISTOGRAM = """
    if (IS(overwrites)) memset(y, 0, 16 * sizeof *y);
    for (int i = 0; i < (IS(dropped_tail) ? n / BLOCK * BLOCK : n); i++) y[index[i]]++;
"""
SCAN = """
    float carry = 0, sum = 0;
    for (int i = 0; i < n; i++) {
        if (i % BLOCK == 0 && !IS(plain)) {
            carry = IS(carries_one_block) ? sum : carry + sum;
            sum = 0;
        }
        sum += x[i];
        y[i] = carry + sum;
    }
"""
SAMPLES = [
    Sample(
        p.SAXPY,
        SAXPY,
        "dropped_tail missing_mask off_by_one forgets_factor index_within_block overwrites three_percent "
        "assumes_alignment",
        "in_double",
    ),
    Sample(p.LEAKY_RELU, LEAKY_RELU, "no_slope"),
    Sample(p.PREFIX, PREFIX, "three_percent", "reciprocal"),
    Sample(p.TOTAL, TOTAL, "dropped_tail off_by_one needs_cleared_output three_percent", "lanes_apart"),
    Sample(p.TOTAL_NEAR_ZERO, TOTAL, "dropped_tail", "lanes_apart backwards"),
    Sample(p.ROW_SUMS, ROW_SUMS, "drops_odd_row assumes_contiguous", "backwards"),
    Sample(p.SOFTMAX, SOFTMAX, "tile_smaller_than_row padding_counts online_without_rescaling", "online"),
    Sample(p.LAYER_NORM, LAYER_NORM, "divides_by_tile first_weight_only", "welford"),
    Sample(p.CAUSAL_SCORES, CAUSAL_SCORES, "off_by_one three_percent", "reciprocal"),
    Sample(
        p.MATMUL,
        MATMUL,
        "dropped_tail wrong_stride overwrites needs_cleared_output three_percent",
        "split_k tf32 bfloat16",
    ),
    Sample(p.STENCIL, STENCIL, "no_halo reads_past_end"),
    Sample(p.TRANSPOSE, TRANSPOSE, "dropped_tail wrong_stride"),
    Sample(p.GATHER, GATHER, "index_within_block"),
    Sample(p.HISTOGRAM, HISTOGRAM, "overwrites dropped_tail"),
    Sample(p.SCAN, SCAN, "carries_one_block", "in_blocks"),
]
