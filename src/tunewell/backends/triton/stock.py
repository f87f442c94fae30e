"""Leaves in home what a bundle needs of one launch: its binary, and drafts of those for other lengths."""

from __future__ import annotations

import itertools
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import triton

from tunewell.backends.triton.lengths import other_lengths, relations
from tunewell.core.records import Build, Config, canonical, digest
from tunewell.toolchain.binaries import Binary, Shelf
from tunewell.toolchain.triton_binaries import Request, image_of
from tunewell.toolchain.triton_drafts import draft_of

MOST_VARIANTS = 32  # for one launch. `tunewell bundle` compiles each.
_MOST_SIGNATURES = 8  # Each costs the process that tunes one run of Triton's front end.
_MOST_GUESSES = 200
_MOST_REMEMBERED = 4096

_Found = tuple[Request | None, Any]  # With the compiled kernel, if there is one.


class Warmup(NamedTuple):
    """A launch that only compiles. `kernel` is a jitted function, or the heuristics over one."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self) -> Any:
        return self.kernel.run(*self.args, **{**self.kwargs, "warmup": True})

    def named(self) -> dict[str, Any]:
        return {**dict(zip(self.kernel.arg_names, self.args, strict=False)), **self.kwargs}

    def with_values(self, changed: Mapping[str, Any], above: Iterable[Any]) -> Warmup:
        """`above` are the heuristics that the launch has been through already, which are asked again."""
        args = tuple(map(changed.get, self.kernel.arg_names, self.args))
        kwargs = {name: changed.get(name, value) for name, value in self.kwargs.items()}
        made = Warmup(self.kernel, args + self.args[len(args) :], kwargs)
        for heuristics in above:
            for name, heuristic in heuristics.values.items():
                if name in kwargs and name not in changed:
                    kwargs[name] = heuristic(made.named())
        return made


def calls_under_way(*functions: str) -> list[dict[str, Any]]:
    """The local variables of this thread's calls of functions with these qualified names, outermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return [each.f_locals for each in reversed(frames) if each.f_code.co_qualname in functions]


class Label(NamedTuple):
    """What `tunewell bundle` picks binaries by. Those of a `config` go only with a decision that names it."""

    kernel: str
    build: Build | None
    key: Collection[str]
    config: Config | None = None
    is_for_checks: bool = False  # Whether others are checked against it, so that every decision needs it.


class Stock:
    def __init__(self, jitted: Any, request_of: Callable[[Warmup], _Found]) -> None:
        self._jitted, self._request_of = jitted, request_of
        self._done: set[tuple[object, ...]] = set()

    def add(self, warmup: Warmup, label: Label, shelf: Shelf, found: _Found | None = None) -> None:
        """Drafts take time, so they are made only in the modes whose calls wait for a search."""
        request, compiled = found or self._request_of(warmup)
        if request is None or request.is_customised:
            return
        integers, may_wait = self._integers(warmup.named()), shelf.mode in ("tune", "retune")
        about = self._about(request, label)
        binary_key, draft_key = digest(canonical(about)), digest(canonical([about, relations(integers)]))
        if not self._is_new(shelf.cache.folder, draft_key, may_wait, compiled is None):
            return
        if shelf.shipped(request.variant) or not shelf.cache.is_writable():
            return
        if compiled is not None and not shelf.cache.get(binary_key):
            shelf.cache.put(binary_key, Binary(image_of(compiled), about))
        if may_wait and not shelf.cache.get(draft_key):
            requests = _likeliest(request, self._guessed(warmup, other_lengths(integers, label.key)))
            if len(requests) > 1 or compiled is None:
                image, variants = draft_of(requests)
                shelf.cache.put(draft_key, Binary(image, about | {"triton": "draft", "variants": variants}))

    def _is_new(self, *task: object) -> bool:
        if task in self._done:
            return False
        if len(self._done) >= _MOST_REMEMBERED:
            self._done.clear()
        self._done.add(task)
        return True

    def _about(self, request: Request, label: Label) -> dict[str, Any]:
        target = request.target
        return {
            "triton": "binary",
            "variant": request.variant,
            "needs": [],
            "kernel": label.kernel,
            "build": label.build and list(label.build),
            "config": label.config,
            "for_checks": label.is_for_checks,
            "arch": f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch),
            "revision": digest(self._jitted.src, triton.__version__)[:16],
            "program": digest(os.path.abspath(sys.argv[0] if sys.argv else ""))[:16],
        }

    def _integers(self, named: Mapping[str, Any]) -> dict[str, int]:
        variable = [each.name for each in self._jitted.params if not each.is_constexpr]
        return {name: named[name] for name in variable if type(named.get(name)) is int}

    def _guessed(self, warmup: Warmup, guesses: Iterator[Mapping[str, int]]) -> Iterator[Request]:
        """Each goes through the kernel's heuristics, which may set other constants for other lengths."""
        seen, wrappers = set(), [each["self"] for each in calls_under_way("Heuristics.run")]
        above = [each for each in wrappers if each.arg_names == self._jitted.arg_names]
        for guess in itertools.islice(guesses, _MOST_GUESSES):
            if (items := frozenset(guess.items())) not in seen:
                seen.add(items)
                try:
                    request, _ = self._request_of(warmup.with_values(guess, above))
                except Exception:  # A heuristic may refuse a length.
                    continue
                if request:
                    yield request


def _likeliest(met: Request, guessed: Iterator[Request]) -> list[Request]:
    requests, signatures = {met.variant: met}, {met.signature}
    for request in guessed:
        has_room = request.signature in signatures or len(signatures) < _MOST_SIGNATURES
        if has_room and request.settings == met.settings:
            signatures.add(request.signature)
            requests.setdefault(request.variant, request)
        if len(requests) >= MOST_VARIANTS:
            break
    return list(requests.values())
