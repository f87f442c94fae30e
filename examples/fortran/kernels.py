"""A Fortran stencil whose tiles and compiler flags are tuned together. `make` tunes, exports and builds."""

import numpy as np

import tunewell as tw


def inputs(problem):
    n = problem["n"]
    u = np.random.default_rng(0).random((n + 8,) * 3, np.float32).T  # Transposed, it is in Fortran order.
    return n, u, np.zeros((n,) * 3, np.float32, order="F")


space = tw.Space(
    {
        "TILE_J": [1024, 32, 8],
        "TILE_K": [1024, 32],
        "VECTORS": tw.Flags([None, "-mprefer-vector-width=512"]),
        "LOOPS": tw.Flags([None, "-funroll-loops", "-ffast-math"]),
    }
)
laplacian = tw.Kernel("laplacian", tw.Fortran("stencil.f90"), space=space, key=["n"], inputs=inputs)
