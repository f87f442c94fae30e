"""Finds a kernel by the name that a record gives it, for `tunewell tune` and for its workers."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewell.runtime.finder import load_module
from tunewell.runtime.tunable import Tunable


def namesake(
    kernels: Sequence[Tunable], name: str, module: str, layout: Mapping[str, Any] | None
) -> Tunable | None:
    """One of `kernels`, or for a miss's `layout`, an imported Triton kernel that knows nothing of tunewell.

    A module may have another name where it is served, so it only settles which of several is meant.
    """
    called = [each for each in kernels if each.name == name]
    found = min(called, key=lambda each: each._declaration.module != module, default=None)
    if layout and "triton" in sys.modules and "grid" in layout:
        from tunewell.triton.misses import adopted_namesake

        found = adopted_namesake(name, layout) or found
    if found:
        found._follow_rules()
    return found


def submodules_of(packages: Sequence[str], kernels: Collection[str]) -> list[str]:
    """The modules within these packages whose files define these Triton kernels, each `module.function`.

    The names may come from a log. So they are looked up as files, and nothing is imported on their word.
    """
    found = []
    for package in packages:
        for kernel in (each for each in kernels if re.fullmatch(rf"{re.escape(package)}(\.\w+){{2,}}", each)):
            *inside, function = kernel.removeprefix(f"{package}.").split(".")
            places = [Path(each, *inside) for each in vars(load_module(package)).get("__path__", ())]
            files = [file for each in places for file in (each.with_suffix(".py"), each / "__init__.py")]
            texts = [file.read_bytes() for file in files if os.path.isfile(file)]
            if any(b"triton" in text and f"def {function}(".encode() in text for text in texts):
                found.append(kernel.rpartition(".")[0])
    return list(dict.fromkeys(found))
