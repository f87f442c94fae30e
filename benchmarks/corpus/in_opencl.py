"""The bodies of the OpenCL kernels. Work-item `i` makes one element, and `grid` says how many there are."""

from corpus import problems as p
from corpus.problems import Sample

SAXPY = """
    if (i < (IS(dropped_tail) ? n / BLOCK * BLOCK : n)) y[i] = (IS(overwrites) ? 0 : y[i]) + a * x[i];
"""
PREFIX = """
    if (i < n || IS(missing_mask)) y[i] = x[i] / 3 * (IS(three_percent) ? 1.03f : 1);
"""
TOTAL = """
    __local float lanes[BLOCK];
    float sum = 0;
    if (IS(plain))
        for (int j = 0; i == 0 && j < n; j++) sum += x[j];
    else
        for (int j = i; j < (IS(one_pass) ? min(n, BLOCK) : n); j += BLOCK) sum += x[j];
    lanes[i] = sum;
    for (int step = BLOCK / 2; step; step /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (i < step) lanes[i] += lanes[i + step];
    }
    if (i == 0) y[0] = lanes[0];
"""
MATMUL = """
    float sums[2] = {0, 0};
    int stride = IS(wrong_stride) ? min(n, k) : k;
    for (int d = 0; i < m * n && d < k; d++)
        sums[IS(split_k) && d >= k / 2] += a[i / n * stride + d] * b[d * n + i % n];
    if (i < m * n) y[i] = (IS(needs_cleared_output) ? y[i] : 0) + sums[0] + sums[1];
"""
STENCIL = """
    if (i < n) {
        float left = i == 0 ? 0 : IS(no_halo) && get_local_id(0) == 0 ? x[i] : x[i - 1];
        y[i] = 0.25f * left + 0.5f * x[i] + 0.25f * (i + 1 < n ? x[i + 1] : 0);
    }
"""
SAMPLES = [
    Sample(p.SAXPY, SAXPY, "dropped_tail overwrites", grid=lambda a: a["n"]),
    Sample(p.PREFIX, PREFIX, "missing_mask three_percent", grid=lambda a: a["n"]),
    Sample(p.TOTAL_NEAR_ZERO, TOTAL, "one_pass", "tree", grid=lambda a: 1),
    Sample(p.MATMUL, MATMUL, "wrong_stride needs_cleared_output", "split_k", grid=lambda a: a["m"] * a["n"]),
    Sample(p.STENCIL, STENCIL, "no_halo", grid=lambda a: a["n"]),
]
