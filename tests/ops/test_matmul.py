"""`ops.matmul` against NumPy, and every way through its kernel."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from projects import call_until_tuned

import tunewell as tw
from tunewell import ops
from tunewell.ops.gemm import kernel

pytestmark = pytest.mark.usefixtures("primed")

VIEWS = {
    "contiguous": lambda x: x,
    "transposed": np.asfortranarray,
    "rows of a wider one": lambda x: np.hstack([x, x])[:, : x.shape[1]],
    "every other row, transposed": lambda x: np.asfortranarray(np.repeat(x, 2, axis=0))[::2],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
}


def whole_numbers(*shape):
    """Their products and sums are exact, in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


def test_it_is_tuned_in_the_background(spent):
    a, b = whole_numbers(40, 50), whole_numbers(50, 60)
    with tw.options(mode="background", budget=3):
        call_until_tuned(lambda: np.testing.assert_array_equal(ops.matmul(a, b), a @ b))
    with tw.options(mode="strict"):
        ops.matmul(a, b)
    assert (spent("searches"), spent("trials") > 1) == (1, True)


def test_any_shape_and_view_matches_numpy():
    size = st.one_of(st.integers(0, 20), st.integers(21, 300))

    @settings(max_examples=16, deadline=None, derandomize=True, database=None)
    @given(size, size, size, st.sampled_from(list(VIEWS)), st.sampled_from(list(VIEWS)))
    def check(m, n, k, left, right):
        a, b = whole_numbers(m, k), whole_numbers(k, n)
        product = ops.matmul(VIEWS[left](a), VIEWS[right](b))
        np.testing.assert_array_equal(product, a @ b, strict=True)

    with tw.options(mode="serve"):
        check()


def test_a_shape_is_tuned_once_for_arrays_and_tensors_of_any_strides(spent):
    a, b = whole_numbers(3, 20), whole_numbers(20, 9)
    for view in VIEWS.values():
        np.testing.assert_array_equal(ops.matmul(view(a), np.asfortranarray(b)), a @ b)
    assert spent("searches") == 2  # a as it is, and transposed
    x, w = torch.tensor(a), torch.nn.Parameter(torch.tensor(b.T.copy()))
    negated = torch.complex(x, -x).conj().imag
    for left in x, x.T.contiguous().T, x.repeat(1, 2)[:, :20], x[:1].expand(3, 20), negated:
        product = ops.matmul(left, w.T)
        assert type(product) is torch.Tensor and not product.requires_grad
        assert torch.equal(product, left @ w.T)
    assert type(ops.matmul(a, w.T)) is np.ndarray
    assert torch.equal(ops.matmul(x[:, :0], w.T[:0]), torch.zeros(3, 9))
    assert spent("trials") > 2 and spent("searches") == 0


def test_each_number_of_threads_has_its_own_decision_unless_the_product_is_small(spent, set_threads):
    large, small = torch.ones(96, 96), torch.ones(5, 5)
    with tw.options(budget=1):
        for threads, searches in (1, 2), (2, 1), (1, 0):
            set_threads(threads)
            ops.matmul(large, large), ops.matmul(small, small)
            assert spent("searches") == searches


def test_every_config_that_may_win_is_right():
    problem = {"m": 5, "n": 19, "k": 35, "transposed_a": False, "transposed_b": True, "threads": 1}
    tried = kernel.matmul.resolve(*kernel.inputs(problem)).measurements
    assert {each.status for each in tried} == {"ok"}
    assert {each.config["METHOD"] for each in tried} == {"DOTS", "PACK_ONE"}


def test_every_shape_has_a_config_and_few_enough_to_try_them_all():
    from tunewell.core.space import outline_of

    outline = outline_of(kernel.SPACE)
    (can_win,), names = outline.constraints, list(outline.parameters)
    values = itertools.product(*(each.values for each in outline.parameters.values()))
    configs = [dict(zip(names, each, strict=True)) for each in values]
    random = np.random.default_rng(0)
    for _ in range(60):
        sizes = random.choice([1, 2, 3, 4, 15, 17, 32, 33, 64, 127, 129, 300, 5000], 3).tolist()
        flags, threads = random.choice([False, True], 2).tolist(), int(random.choice([1, 2, 16]))
        problem = dict(zip(kernel.KEY, (*sizes, *flags, threads), strict=True))
        assert 1 <= sum(can_win(problem | config) for config in configs) <= 64, problem


def test_data_on_which_no_order_of_summing_agrees_is_still_multiplied(spent):
    a = np.random.default_rng(0).standard_normal((1, 500), np.float32) * 1e4
    a, b = np.hstack([a, -a[:, ::-1]]), np.ones((1000, 1), np.float32)
    assert abs(ops.matmul(a, b)) < 1
    assert ops.matmul(np.ones_like(a), b) == 1000 and spent("searches") == 1


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.ones((2, 3), "f"), np.ones((4, 5), "f"), "a is 2 x 3 and b is 4 x 5"),
        (np.ones((2, 0), "f"), np.ones((4, 0), "f"), "a is 2 x 0 and b is 4 x 0"),
        (np.ones((2, 2)), np.ones((2, 2), "f"), r"a is float64.*a.astype\(np.float32\)"),
        (np.ones((2, 2), "f"), np.ones((2, 2), ">f"), "b is >f4"),
        (np.ones((2, 2), "f"), np.ones(2, "f"), r"b has the shape \(2,\)"),
        (torch.ones(2, 2, 2), torch.ones(2, 2), r"a has the shape \(2, 2, 2\)"),
        (torch.ones(2, 2), torch.ones(2, 2).half(), r"b.float\(\)"),
        (torch.ones(2, 2, device="meta"), torch.ones(2, 2), "on meta.*torch.matmul"),
        ([[1.0]], np.ones((1, 1), "f"), "not a list"),
    ],
)
def test_what_is_no_pair_of_matrices_is_refused(a, b, words, spent):
    with pytest.raises(tw.ArgumentError, match=words):
        ops.matmul(a, b)
    assert spent("compiles") == 0


# Its arrays are exactly as long as they must be, so the sanitizer sees any step outside.
CHECKER = """
#include <stdlib.h>
#include "matmul.c"
static float *whole_numbers(long count) {
    float *values = malloc(sizeof(float) * count);
    for (long i = 0; i < count; i++) values[i] = rand() % 17 - 8;
    return values;
}
int main(void) {
    float *a = whole_numbers(M * K), *b = whole_numbers(K * N), *c = whole_numbers(M * N);
    a[M * K - 1] = __builtin_inff();  // It must reach its own row of c, and no other.
    for (long threads = 1; threads <= 5; threads += 2) {
        for (long i = 0; i < M * N; i++) c[i] = 0.5;
        if (matmul(M, N, K, TRANSPOSED_A, TRANSPOSED_B, threads, a, b, c)) return 2;
        for (long i = 0; i < M * N; i++) {
            float sum = 0, *row = a + i / N * A_ROW, *column = b + i % N * B_COLUMN;
            for (long p = 0; p < K; p++) sum += row[p * A_STEP] * column[p * B_STEP];
            if (c[i] != sum && (c[i] == c[i] || sum == sum)) return 1;
        }
    }
    free(a), free(b), free(c);
}
"""
NAMES = "LANES M N K TRANSPOSED_A TRANSPOSED_B METHOD SWAP VECTORS DEPTH BAND"
# Each has ragged edges, and several blocks along k. The lanes are those of NEON, AVX2 and AVX-512.
SANITIZED = [
    "8 13 43 19 0 0 IN_PLACE 0 2 8 4096",
    "4 21 3 37 1 0 IN_PLACE 1 3 32 4096",
    "16 5 70 19 0 1 PACK_ONE 0 4 8 64",
    "8 101 75 70 1 0 PACK_BOTH 0 2 32 32",
    "4 50 91 301 1 1 PACK_BOTH 1 2 256 128",
    "8 5 11 67 1 1 DOTS 0 1 32 4096",
    "16 9 1 37 0 0 DOTS 1 2 32 4096",
]


def test_the_kernel_stays_in_bounds_under_address_sanitizer(tmp_path):
    (tmp_path / "checker.c").write_text(CHECKER)

    def build_and_run(values):
        program = tmp_path / values.replace(" ", "_")
        macros = [f"-D{name}={value}" for name, value in zip(NAMES.split(), values.split(), strict=True)]
        flags = ["-O1", "-fopenmp", "-fsanitize=address", "-w", f"-I{Path(kernel.__file__).parent}"]
        subprocess.run(
            ["cc", *flags, *macros, "-DTHREADED=1", tmp_path / "checker.c", "-o", program], check=True
        )
        ran = subprocess.run(
            [program], capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
        )
        assert ran.returncode == 0, f"{values}\n{ran.stderr}"

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(build_and_run, SANITIZED))
