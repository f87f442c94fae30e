"""Each solver's configs, and the problems that they are worth trying on. The C files say what they mean.

No default is named, so the first valid config of the first valid solver runs untuned. Hence the best
guess leads every list. Most constraints only spare the search configs that are slow or the same as others.
"""

from __future__ import annotations

import os

import tunewell as tw

_OUTPUTS = [f"((x_{a} + 2 * p_{a} - (k_{a} - 1) * l_{a} - 1) // s_{a} + 1)" for a in "dhw"]
_POSITIONS = " * ".join(["n", *_OUTPUTS])
_IS_POINTWISE = "groups * k_d * k_h * k_w == 1 and p_d + p_h + p_w == 0"

# The arrays' element counts.
SIZES = {
    "x": "n * groups * x_c * x_d * x_h * x_w",
    "y": f"groups * y_c * {_POSITIONS}",
    "weight": "groups * y_c * x_c * k_d * k_h * k_w",
    "x_bias": "groups * x_c",
    "y_bias": "groups * y_c",
}


def spaces(is_backward: bool, is_for_weights: bool) -> dict[str, tw.Space]:
    general = _general_spaces(is_backward, is_for_weights)
    if is_for_weights:
        del general["winograd"]
        # It is better to pack the side with fewer channels, unless those leave most of a vector empty.
        worthwhile = "VECTORS == 3 or SWAP == (16 <= y_c < x_c or x_c < min(y_c, 16))"
        parameters = {"VECTORS": [4, 3], "SWAP": [0, 1], "CACHE": [128]}
        return {"pointwise": tw.Space(parameters, where=[_IS_POINTWISE, worthwhile]), **general}
    fits_depthwise = [
        "x_c == y_c == 1 and groups >= 16 and x_last and y_last",
        "k_w <= 7 and k_w == 2 * p_w + 1 and l_w == 1 and s_w <= 2",
        *["s_d * s_h * s_w == 1"] * is_backward,
    ]
    return {
        "pointwise": tw.Space({"VECTORS": [4, 3], "CACHE": [24]}, where=[_IS_POINTWISE]),
        "depthwise": tw.Space({"COLUMNS": [16, 28], "CACHE": [96, 384]}, where=fits_depthwise),
        **general,
    }


def _general_spaces(is_backward: bool, is_for_weights: bool) -> dict[str, tw.Space]:
    """Of the solvers that pack their source, and are compiled for each shape."""
    read, written = ("y_c", "x_c") if is_backward else ("x_c", "y_c")
    blocks = {"CHANNELS": [128, 512, 32, 16], "CACHE": [256, 96, 768]}
    # Channels-last memory wants long runs of channels, and the plain format few at a time.
    shared = [
        f"not ({_IS_POINTWISE})",
        "CHANNELS == 32 or groups > 1 and 2 * max(x_c, y_c) <= max(CHANNELS, 32)",
        "CHANNELS <= 32 or (x_last or y_last) and 4 * groups * max(x_c, y_c) > CHANNELS",
        "CHANNELS >= 32 or not (x_last and y_last)",
    ]
    if is_for_weights:
        blocks["split_k"] = _splits()
        most = f"min({_POSITIONS} // 64, 2**22 // ({SIZES['weight']}))"
        # The second keeps a split that was tuned on few cores from leaving most of many idle.
        shared += [f"split_k <= max({most}, 1)", f"2 * split_k >= min(device.units, {most} + 1, 256)"]

    slide, vectors = {"SLIDE": [1, 0]}, {"VECTORS": [2, 3, 4, 1]}
    can_slide = "1 < k_w <= 7 and l_w == 1 and " + ("s_w == 1" if is_backward else "s_w < k_w")
    sliding = f"not SLIDE or {can_slide}"
    filled = f"VECTORS == 1 or {written} > 8 * (VECTORS - 1)"
    is_narrow = f"groups > 1 and {written} <= 4 and {read} <= 32"
    fits_winograd = "k_w == 3 and s_w == l_w == 1 and x_w >= 4 and min(x_c, y_c) >= 8"
    is_slim = f"groups > 1 and {written} < 16 and {read} <= 8"
    # A third solver for one problem would leave a short search no trial for PyTorch's routine.
    has_two_others = f"{is_slim} and {fits_winograd} and {not is_for_weights}"
    return {
        "winograd": tw.Space(
            vectors | blocks,
            where=[*shared, fits_winograd, filled, f"VECTORS > 1 or {written} <= 16"],
        ),
        "implicit_gemm": tw.Space(
            slide | vectors | blocks,
            where=[
                *shared,
                f"not ({is_narrow} or {has_two_others})",
                sliding,
                filled,
                f"VECTORS <= {1 if is_for_weights else 2} if SLIDE else VECTORS > 1 or {written} <= 16",
            ],
        ),
        "direct": tw.Space(
            slide | blocks,
            where=[
                *shared,
                f"{is_narrow} or {is_slim}",
                sliding,
                f"SLIDE or s_w > 1 or not ({can_slide})",
            ],
        ),
    }


def _splits() -> list[int]:
    """From about two parts for each core downwards, then the rest."""
    wanted = 2 * (os.cpu_count() or 1)
    return sorted((2**power for power in range(8)), key=lambda parts: -parts if parts <= wanted else parts)
