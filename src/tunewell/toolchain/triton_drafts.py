"""Drafts: binaries that only a bundle will need, kept as the output of Triton's front end.

The front end needs the user's Python, and takes a few percent of a compile. So it runs in the process that
tunes, and `tunewell bundle` does the rest, with neither the kernel's source nor a GPU.
"""

from __future__ import annotations

import copy
import functools
import json
import re
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend

from tunewell.core.files import scratch_root
from tunewell.core.state import count
from tunewell.toolchain.triton_binaries import LIBRARIES, Request, image_of, settings_digest
from tunewell.toolchain.triton_faults import with_one_retry

# Whether an integer is a multiple of 16 shows only in an attribute of its argument, so one text serves both
# cases. In that text the attribute holds this number plus the argument's index.
_MARK = 7_000_000
_MARKED = re.compile(r" \{tt\.divisibility = (7\d{6}) : i32\}")


class _Stop(Exception):
    """Ends a compile after its front end."""


def draft_of(requests: Sequence[Request]) -> tuple[bytes, list[str]]:
    """A draft of requests that share their settings, and the variants of those that the front end took."""
    texts: dict[str, str | None] = {}
    variants = {}
    for request in requests:
        integers = _integers(request.source) if len(requests) > 1 else []  # Alone, it shares no text.
        if request.signature not in texts:
            texts[request.signature] = _front_end(request, integers)
        if texts[request.signature]:
            divisible = [index for index in integers if request.source.attrs.get((index,))]
            variants[request.variant] = [request.signature, divisible]
    draft = {
        "name": request.source.name,
        "first_stage": request.source.ext,
        "language": request.source.language.name,
        "target": vars(request.target),
        "options": {name: value for name, value in request.options.items() if name != LIBRARIES},
        "settings": request.settings,
        "texts": texts,
        "variants": variants,
    }
    return zlib.compress(json.dumps(draft).encode(), 1), list(variants)


def _integers(source: Any) -> list[int]:
    return [index for index, kind in enumerate(source.signature.values()) if kind in ("i32", "i64", "u64")]


def _front_end(request: Request, integers: list[int]) -> str | None:
    def stop(*arguments: Any) -> None:
        raise _Stop(str(type(source).make_ir(source, *arguments)))

    source = copy.copy(request.source)
    source.attrs = source.attrs | {(index,): [["tt.divisibility", _MARK + index]] for index in integers}
    source.hash = lambda: "draft"  # Triton makes a folder in its cache for each hash, even an empty one.
    source.make_ir = stop
    try:
        triton.compile(source, target=request.target, options=request.options)
    except _Stop as stopped:
        return str(stopped)
    except triton.CompilationError:
        pass
    return None


class Draft:
    """What `draft_of` made, perhaps on another machine."""

    def __init__(self, image: bytes) -> None:
        self._fields = fields = json.loads(zlib.decompress(image))
        self.target = GPUTarget(**fields["target"])
        self._options = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in fields["options"].items()
        }

    def suits_this_triton(self) -> bool:
        """Whether a compile here gives what the process that wrote the draft would have got."""
        try:
            options = vars(make_backend(self.target).parse_options(dict(self._options)))
            return bool(settings_digest(self.target, options) == self._fields["settings"])
        except Exception:  # Another Triton may lack this backend, its assembler or an option.
            return False

    def jobs(self) -> dict[str, Callable[[], bytes]]:
        """For each variant, a function that compiles it and returns its image."""
        return {name: functools.partial(self._image, name) for name in self._fields["variants"]}

    def _image(self, variant: str) -> bytes:
        kernel, is_new = self.compile(variant, variant)
        if is_new:
            count("compiles")
        return image_of(kernel)

    def compile(self, variant: str, source_hash: str) -> tuple[Any, bool]:
        """The kernel, and whether Triton's cache lacked it. That cache knows the source by this hash."""
        signature, divisible = self._fields["variants"][variant]
        text = _MARKED.sub(
            lambda found: " {tt.divisibility = 16 : i32}" if int(found[1]) - _MARK in divisible else "",
            self._fields["texts"][signature],
        )
        if re.search(r"tt\.divisibility = 7\d{6}\b", text):  # The compiler would believe that number.
            raise ValueError("This Triton writes an argument's attributes in a form that is not known.")
        source = _Parsed(self._fields, source_hash, text)
        kernel = with_one_retry(lambda: triton.compile(source, target=self.target, options=self._options))
        return kernel, source.was_read


class _Parsed(ASTSource):  # type: ignore[misc]
    """Triton's own source for a file of IR skips the first stage, which this text has not been through."""

    def __init__(self, fields: dict[str, Any], source_hash: str, text: str) -> None:
        self.name = re.sub(r"\W", "_", fields["name"])  # Triton names its cache's files by these two.
        self.ext = re.sub(r"\W", "_", fields["first_stage"])
        self.language = Language[fields["language"]]
        self._hash, self._text, self.was_read = source_hash, text, False

    def hash(self) -> str:
        return self._hash

    def make_ir(self, *arguments: Any) -> Any:
        self.was_read = True
        return parsed_module(self._text, context=arguments[-1])


def parsed_module(text: str, context: Any) -> Any:
    with tempfile.TemporaryDirectory(prefix="tunewell-", dir=scratch_root()) as folder:
        (path := Path(folder, "kernel.mlir")).write_text(text, encoding="utf-8")
        module = ir.parse_mlir_module(str(path), context)
    module.context = context
    return module
