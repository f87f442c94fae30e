"""The configs of matmul.c, and the few dozen of them that can win on a given shape."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import tunewell as tw

_WHOLE = 4096  # as a DEPTH or a BAND: as good as no limit
_LEAST_THREADED, _MOST_UNTHREADED = 2**19, 2**22  # multiply-adds; between them, the clock decides
_CACHED = 2**17  # floats that stay in any L2 cache


class _View(NamedTuple):
    """The product as view.h has it: x of rows x steps, times y of steps x columns."""

    rows: int
    columns: int
    steps: int
    x_is_transposed: bool
    y_is_transposed: bool


def _work(m: int, n: int, k: int) -> int:
    """In multiply-adds. Reading a float takes about as long as four."""
    return (m if m > 4 else 4) * (n if n > 4 else 4) * k  # `max` would take as long as a small product.


def repays_threads(m: int, n: int, k: int) -> bool:
    return _work(m, n, k) >= _LEAST_THREADED


def _can_win(given: Mapping[str, Any]) -> bool:
    m, n, k, a, b = (given[name] for name in ("m", "n", "k", "transposed_a", "transposed_b"))
    is_shared = given["threads"] > 1 and repays_threads(m, n, k)
    if not is_shared if given["THREADED"] else is_shared and _work(m, n, k) > _MOST_UNTHREADED:
        return False
    view = _View(n, m, k, not b, not a) if given["SWAP"] else _View(m, n, k, a, b)
    method, vectors, block = given["METHOD"], given["VECTORS"], (given["DEPTH"], given["BAND"])
    if method == "DOTS":
        return vectors <= 2 and block == (_WHOLE, _WHOLE) and _suits_dots(view)
    # Storing c transposed must be repaid: by not transposing a large b, or by filling the vectors.
    if given["SWAP"] and not (b and (a or 4 <= m <= 256)) and not n < min(m, 32):
        return False
    return vectors in _tile_widths(view) and block in _distinct(_blocks(method, view), view)


def _suits_dots(view: _View) -> bool:
    is_along_k = view.y_is_transposed or view.columns == 1
    most_rows = min(16 if view.x_is_transposed else 64, max(view.columns, 4))
    return is_along_k and view.steps >= 16 and view.rows <= most_rows


def _tile_widths(view: _View) -> list[int]:
    """Few rows need a wide tile to keep the adders busy. A vector is taken to hold eight floats or more."""
    first, *wider = (4, 8) if view.rows <= 2 else (2, 3, 4)
    return [first, *(each for each in wider if view.columns > 8 * max(first, each // 2 + 1))]


def _blocks(method: str, view: _View) -> list[tuple[int, int]]:
    """Each is a DEPTH and a BAND."""
    has_vectors = not view.y_is_transposed or view.columns == 1
    size = view.steps * view.columns
    if method == "IN_PLACE":
        if not has_vectors or (view.rows > 32 and size > _CACHED):
            return []
        # A large y is best read a few rows at a time, from end to end.
        return [(depth, _WHOLE) for depth in ((256, 32, 8) if view.rows <= 32 and size > 2**13 else (256,))]
    if method == "PACK_ONE":
        if has_vectors and view.rows < 4:
            return []
        if view.columns <= 128:
            return [(256, 128), (1024, 128)]
        return [(256, 256), (64, 1024) if view.rows <= 128 else (512, 256)]
    if view.rows <= 32 or view.columns < (16 if view.x_is_transposed else 128):
        return []
    if min(view.rows, view.columns) < 256:
        return [(256, 256)]
    usual = [(256, 256), (512, 256), (512, 128), (256, 512), (512, 512)]
    # A huge product has time for only a few trials, so none goes to the block for the smallest caches.
    return usual if view.rows * size > 2**33 else [(128, 128), *usual]


def _distinct(blocks: list[tuple[int, int]], view: _View) -> list[tuple[int, int]]:
    """Blocks that cover the whole of y are all alike, so the first stands for the rest."""
    covered = [(min(depth, view.steps), min(band, view.columns)) for depth, band in blocks]
    return [block for at, block in enumerate(blocks) if covered.index(covered[at]) == at]


# The default is the first that is valid: so one that copies least, with blocks that fit any CPU's caches.
SPACE = tw.Space(
    {
        "SWAP": [False, True],
        "METHOD": ["DOTS", "IN_PLACE", "PACK_BOTH", "PACK_ONE"],
        "VECTORS": [1, 2, 3, 4, 8],
        "DEPTH": [128, 256, 8, 32, 64, 512, 1024, _WHOLE],
        "BAND": [128, 256, 512, 1024, _WHOLE],
        "THREADED": [False, True],
    },
    where=[_can_win],
)
