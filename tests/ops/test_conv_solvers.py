"""Each solver, at each vector width, against the NumPy reference. test_conv.py ties that to PyTorch."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tunewell.ops.conv import solvers
from tunewell.ops.conv.geometry import geometry_of
from tunewell.ops.conv.problem import problem_of
from tunewell.ops.conv.solvers import BACKWARD_DATA, BACKWARD_WEIGHT, FORWARD

pytestmark = pytest.mark.usefixtures("primed")

# A cache of 2 KiB cuts even these small problems into many chunks and bands, with ragged last ones.
DIRECT = {"solver": "direct", "CHANNELS": 32, "CACHE": 2, "SLIDE": 1}
GEMM = {**DIRECT, "solver": "implicit_gemm", "VECTORS": 1}
TILED = {**GEMM, "SLIDE": 0, "VECTORS": 2}
WINOGRAD = {"solver": "winograd", "CHANNELS": 32, "CACHE": 2, "VECTORS": 2}
IN_PLACE = {"solver": "depthwise", "COLUMNS": 16, "CACHE": 2}
PRODUCT = {"solver": "pointwise", "VECTORS": 4, "CACHE": 1}

DEPTHWISE = geometry_of((2, 43, 4, 9, 37), (43, 1, 3, 3, 3), padding=1, groups=43)
PAIRS = geometry_of((1, 22, 5, 6, 19), (22, 2, 3, 2, 5), (2, 1, 2), (1, 2, 2), (1, 2, 1), 11)
THREES = geometry_of((2, 15, 3, 7, 9), (10, 3, 1, 3, 2), (2, 3, 4), (0, 4, 1), (1, 1, 3), 5)
GROUPED = geometry_of((2, 26, 3, 7, 35), (42, 13, 2, 3, 3), padding=(1, 1, 2), groups=2)
STRIDED = geometry_of((1, 19, 6, 9, 31), (37, 19, 3, 3, 2), (2, 2, 3), 1, (2, 1, 2))
HALVING = geometry_of((1, 17, 5, 9, 70), (17, 1, 2, 3, 5), (2, 3, 2), (3, 1, 2), (2, 2, 1), 17)
ROUND = geometry_of((1, 3, 2, 16, 16), (19, 3, 1, 3, 3), padding=(0, 1, 1))  # Its rows share cache sets.

# A direction, a geometry, whether x, y and the weights are channels-last, and a config.
CASES = [
    (FORWARD, DEPTHWISE, (1, 1, 0), DIRECT),
    (FORWARD, PAIRS, (0, 0, 1), DIRECT),
    (FORWARD, GROUPED, (1, 1, 1), WINOGRAD),
    (FORWARD, STRIDED, (0, 0, 0), TILED),
    (BACKWARD_DATA, THREES, (1, 1, 1), {**DIRECT, "SLIDE": 0}),
    (BACKWARD_DATA, GROUPED, (0, 0, 0), WINOGRAD),
    (BACKWARD_DATA, GROUPED, (1, 1, 0), GEMM),
    (BACKWARD_DATA, STRIDED, (1, 1, 1), TILED),
    (BACKWARD_WEIGHT, DEPTHWISE, (0, 1, 0), {**DIRECT, "split_k": 8}),
    (BACKWARD_WEIGHT, PAIRS, (1, 0, 0), {**DIRECT, "split_k": 1}),
    (BACKWARD_WEIGHT, GROUPED, (1, 1, 0), {**GEMM, "split_k": 2}),
    (BACKWARD_WEIGHT, STRIDED, (0, 0, 0), {**TILED, "split_k": 1}),
    (FORWARD, HALVING, (1, 1, 0), IN_PLACE),
    (BACKWARD_DATA, DEPTHWISE, (1, 1, 0), IN_PLACE),
    (FORWARD, ROUND, (0, 0, 0), TILED),
]
# One binary serves all of these. They have one position, narrow and ragged sides, strides, and several parts.
POINTWISE = [
    geometry_of((3, 5, 1, 1, 1), (37, 5, 1, 1, 1)),
    geometry_of((2, 70, 1, 3, 2), (3, 70, 1, 1, 1)),
    geometry_of((2, 19, 5, 7, 9), (83, 19, 1, 1, 1), (2, 3, 2)),
    geometry_of((2, 1, 3, 3, 3), (16, 1, 1, 1, 1), 3),
    geometry_of((3, 33, 3, 17, 19), (21, 33, 1, 1, 1)),
]
PRODUCTS = [(FORWARD, PRODUCT), (BACKWARD_DATA, {**PRODUCT, "VECTORS": 3})]
PRODUCTS += [(BACKWARD_WEIGHT, {**PRODUCT, "VECTORS": 3, "SWAP": swap}) for swap in (0, 1)]
CASES += [
    (direction, geometry, (*are_last, 0), config)
    for geometry, are_last, (direction, config) in itertools.product(
        POINTWISE, itertools.product([0, 1], repeat=2), PRODUCTS
    )
]


def arguments_of(direction, geometry, are_last, threads=3):
    problem = problem_of(geometry, *are_last, threads)
    # Copies end where their memory does, so that AddressSanitizer sees a read past them.
    arrays = [
        np.asarray(each).copy() for each in solvers.made_up(direction, problem._asdict())[len(problem) :]
    ]
    return [*problem, *arrays]


def assert_exact(cases, flags, threads=3):
    declared = {name: solvers.declare(each, flags) for name, each in solvers.DIRECTIONS.items()}

    def check(case):
        direction, geometry, are_last, config = case
        arguments = arguments_of(direction, geometry, are_last, threads)
        want = direction.reference(*arguments)[[*direction.arrays][-1]]
        assert declared[direction.name].run(config, *arguments) == 0
        np.testing.assert_array_equal(arguments[-1], want, f"{direction.name} {geometry} {config}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, cases))


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_solver_is_exact_at_every_vector_width(lanes):
    assert_exact(CASES, [f"-DLANES={lanes}"])


@pytest.mark.needs("clang")
def test_clang_builds_them_too(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    assert_exact(CASES[::3], ["-fno-openmp"])  # Its OpenMP library is a package of its own.


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs a compiler for x86")
def test_they_compile_to_whole_avx512_vectors():
    direction, geometry, _, config = CASES[0]
    op = solvers.declare(direction, ["-march=skylake-avx512"])
    assembly = op.inspect(config, problem_of(geometry, False, False, False, 1)._asdict()).assembly
    assert any("vfmadd" in line and "zmm" in line for line in assembly.splitlines())


def test_address_sanitizer_finds_nothing():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {"CC": "gcc", "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    ran = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")


def test_pytorchs_routine_takes_the_same_arguments():
    threads = pytest.importorskip("torch").get_num_threads()
    assert_exact([(*case[:3], {"solver": "pytorch"}) for case in CASES], [], threads)


@pytest.mark.parametrize(
    ("filters", "config"),
    [
        ((1, 3, 3, 3), {**DIRECT, "split_k": 1}),
        ((1, 3, 3, 3), {**DIRECT, "split_k": 128}),
        ((43, 1, 1, 1), {**PRODUCT, "SWAP": 0}),
    ],
)
def test_the_weights_gradient_repeats_bit_for_bit_on_any_threads(filters, config):
    geometry = geometry_of((3, 43, 9, 16, 20), (43, *filters), padding="same", groups=43 // filters[0])
    *sizes, _, x, grad, gradient = arguments_of(BACKWARD_WEIGHT, geometry, (1, 1, 0))
    x, grad = np.random.default_rng(0).standard_normal((2, x.size), np.float32)
    results = set()
    for threads in 1, 2, 2, 3, 7:
        solvers.backward_weight.run(config, *sizes, threads, x, grad, gradient)
        results.add(gradient.tobytes())
    assert len(results) == 1
    want = BACKWARD_WEIGHT.reference(*sizes, 1, x, grad, gradient)["gradient"]
    np.testing.assert_allclose(gradient, want, rtol=1e-4, atol=2e-3)


if __name__ == "__main__":
    del os.environ["LD_PRELOAD"]  # It would slow the compiler.
    assert_exact(CASES, ["-O1", "-fsanitize=address"])
