"""Stands between a jitted function and Triton's compiler, which is asked only when a launch has no binary.

So it sees every compile, at no cost to a warm launch. It answers from a bundle where it can, counts and logs
the rest, and leaves in home what `tunewell bundle` needs.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import triton
from triton.runtime.errors import OutOfResources

from tunewell.backends.triton.stock import Label, Stock, Warmup, calls_under_way
from tunewell.core.errors import FormatError, warn_once
from tunewell.core.records import Build, digest
from tunewell.core.state import ForkSafeLock, count
from tunewell.core.version import __version__
from tunewell.toolchain.binaries import Shelf
from tunewell.toolchain.python_code import portable_digest
from tunewell.toolchain.triton_binaries import Request, kernel_from
from tunewell.toolchain.triton_code import binary_digest
from tunewell.toolchain.triton_memory import limited_to
from tunewell.toolchain.triton_process import compile_apart

_ATTRIBUTE = "_tunewell_compiler"
_attaching = ForkSafeLock()


class Owner(NamedTuple):
    """The kernel that a jitted function is compiled for. A plain `triton.jit` kernel has no build."""

    name: str
    shelf: Callable[[], Shelf]
    build: Callable[[], Build] | None = None
    key: Collection[str] = ()


class _Candidate(NamedTuple):
    """Says that this thread builds a config which tunewell chose. With no `shelf`, it only asks about one."""

    shelf: Shelf | None = None
    shared_memory: int | None = None


_candidate: contextvars.ContextVar[_Candidate | None] = contextvars.ContextVar("candidate", default=None)


class _Asked(Exception):
    """Ends a warm-up that was made only to learn what it would compile. Its argument is the `Request`."""


class _Uncached(Exception):
    """Ends a compile that Triton's cache did not answer."""


def attach(jitted: Any, owner: Owner) -> Compiler | None:
    """The function's compiler, which from now on works for `owner`. None under the interpreter."""
    if not isinstance(jitted, triton.JITFunction):
        return None
    with _attaching:
        if (compiler := compiler_of(jitted)) is None:
            compiler = vars(jitted)[_ATTRIBUTE] = Compiler(jitted, owner)
        compiler.owner = owner
    return compiler


def compiler_of(jitted: Any) -> Compiler | None:
    compiler: Compiler | None = vars(jitted).get(_ATTRIBUTE)
    return compiler if compiler and compiler.jitted is jitted else None  # A copy has its original's.


def attach_to_all(owner_of: Callable[[Any], Owner]) -> None:
    """Also serves the jitted functions that nobody attaches, unless they have been launched already."""
    tritons = triton.compiler.compile

    @functools.wraps(tritons)
    def compile_attached(src: Any, *args: Any, **kwargs: Any) -> Any:
        jitted = src.fn if isinstance(src, triton.compiler.ASTSource) else None
        is_its_own_call = jitted is not None and vars(jitted).get("compile") is compile_attached
        if is_its_own_call and not args and (compiler := attach(jitted, owner_of(jitted))):
            return compiler(src, **kwargs)
        return tritons(src, *args, **kwargs)

    triton.compiler.compile = compile_attached


class Compiler:
    """It takes the place of the attribute `compile` of one `JITFunction`."""

    def __init__(self, jitted: Any, owner: Owner) -> None:
        self.jitted, self.owner = jitted, owner
        self.stock = Stock(jitted, self.request_of)
        self._codes: dict[str, str] = {}  # Our digest of the function for each of Triton's.
        self._requests: dict[int, Request] = {}  # For the kernels in Triton's memory, by their source's id.
        self._shared_memory: dict[str, int] = {}  # What the variants need that were found too large.
        self._tritons = vars(jitted).get("compile", triton.compiler.compile)
        set_up_device = jitted.device_caches.default_factory

        def set_up_and_stay() -> Any:
            """Triton sets `compile` again for each new device."""
            caches = set_up_device()
            self._tritons, jitted.compile = triton.compiler.compile, self
            return caches

        jitted.device_caches.default_factory, jitted.compile = set_up_and_stay, self

    def __deepcopy__(self, memo: object) -> Compiler:
        return self

    def build(self, warmup: Warmup, shelf: Shelf, shared_memory: int) -> Any:
        """A candidate's binary. It may raise `OutOfResources` if that needs more than `shared_memory`."""
        return _run_as(_Candidate(shelf, shared_memory), warmup)

    def request_of(self, warmup: Warmup) -> tuple[Request | None, Any]:
        """What the warm-up would compile, and the kernel if that is in Triton's memory. Nothing is built."""
        try:
            kernel = _run_as(_Candidate(), warmup)
        except _Asked as asked:
            return asked.args[0], None
        return kernel and self._requests.get(id(kernel.src)), kernel

    def is_compiled(self, warmup: Warmup, shelf: Shelf) -> bool:
        """Whether `build` would find its answer in memory, a bundle or Triton's cache."""
        request, kernel = self.request_of(warmup)
        if kernel is not None or request is None or request.is_customised:
            return kernel is not None
        return bool(self._known_size(request, shelf) or shelf.shipped(request.variant)) or _is_cached(request)

    def __call__(self, source: Any, target: Any, options: Mapping[str, Any], **rest: Any) -> Any:
        request, candidate = Request(source, target, options, self._code()), _candidate.get()
        if candidate and not candidate.shelf:
            raise _Asked(request)
        shelf = (candidate and candidate.shelf) or self.owner.shelf()
        if request.is_customised:
            return self._compiled(request, shelf, rest)
        kernel = self._shipped(request, shelf)
        if kernel is None and candidate and candidate.shared_memory:
            kernel = self._compiled_if_it_fits(request, shelf, rest, candidate.shared_memory)
        elif kernel is None:
            kernel = self._compiled(request, shelf, rest)
        self._requests[id(source)] = request
        if not candidate:
            self._stock_launch(request, kernel, shelf)
        return kernel

    def _code(self) -> str:
        # Triton's key also notes the globals that each launch then tests for changes.
        if (key := self.jitted.cache_key) not in self._codes:
            self._codes[key] = binary_digest(self.jitted, portable_digest)
        return self._codes[key]

    def _shipped(self, request: Request, shelf: Shelf) -> Any:
        if (binary := shelf.shipped(request.variant)) is None:
            return None
        try:
            kernel = kernel_from(binary.image, request)
        except (FormatError, OSError) as error:
            warn_once(
                ("unloadable", self.owner.name),
                f"A bundled binary of {self.owner.name} cannot be used, so it is compiled: {error}. Make the "
                "bundle again, and see that a temporary folder can be written.",
            )
            return None
        count("binary_hits")
        return kernel

    def _compiled_if_it_fits(
        self, request: Request, shelf: Shelf, rest: Mapping[str, Any], limit: int
    ) -> Any:
        if (size := self._known_size(request, shelf)) > limit:
            raise OutOfResources(size, limit, "shared memory")
        try:
            if shelf.is_background and not _is_cached(request):
                compile_apart(request, limit, shelf.seconds)
            with limited_to(limit, request.target):
                kernel = self._compiled(request, shelf, rest)
        except OutOfResources as error:
            if error.name == "shared memory":
                self._note_size(request, shelf, error.required)
            raise
        if kernel.metadata.shared > limit:
            self._note_size(request, shelf, kernel.metadata.shared)
        return kernel

    def _known_size(self, request: Request, shelf: Shelf) -> int:
        """The shared memory that it needs, if that was too much for some GPU. Otherwise 0."""
        size = self._shared_memory.get(request.variant)
        return size or int(shelf.cache.notes(_size_key(request)).get("bytes", 0))

    def _note_size(self, request: Request, shelf: Shelf, size: int) -> None:
        """By variant, since a config may well fit where lengths are odd and its loads are not pipelined."""
        self._shared_memory[request.variant] = size
        shelf.cache.keep_notes(_size_key(request), {"bytes": size})

    def _compiled(self, request: Request, shelf: Shelf, rest: Mapping[str, Any]) -> Any:
        """Triton runs its front end only if its own cache has no answer, which tells a compile from a hit."""
        source, started = request.source, []

        def make_ir(*arguments: Any) -> Any:
            started.append(time.perf_counter())
            return type(source).make_ir(source, *arguments)

        source.make_ir = make_ir
        try:
            kernel = self._tritons(source, target=request.target, options=request.options, **rest)
        finally:
            del source.make_ir
        if started:
            count("compiles")
        if started and shelf.mode in ("serve", "strict"):
            logging.getLogger("tunewell").warning(
                "Triton compiled %s(%s) while serving, which took %.1f s. No bundle has that binary for this "
                "source, Triton and GPU. Make such a call where you tune, and run `tunewell bundle` again.",
                *(self.owner.name, request, time.perf_counter() - started[0]),
            )
        return kernel

    def _stock_launch(self, request: Request, kernel: Any, shelf: Shelf) -> None:
        """For a launch that no search prepared. Triton passes its arguments to no hook, so they are read."""
        owner, runs = self.owner, calls_under_way("JITFunction.run")
        launch = next((each for each in runs if each.get("self") is self.jitted), {})
        # An autotuner's warm-up, and Triton's own tuning, compile configs that are never launched again.
        is_trial = calls_under_way("Autotuner._bench", "Autotuner.warmup")
        if "kwargs" in launch and not is_trial and not (launch.get("warmup") and owner.build):
            with contextlib.suppress(Exception):  # The launch itself needs none of this.
                label = Label(owner.name, owner.build and owner.build(), owner.key)
                warmup = Warmup(self.jitted, launch["args"], {**launch["kwargs"], "grid": None})
                self.stock.add(warmup, label, shelf, (request, kernel))


def _is_cached(request: Request) -> bool:
    """Whether Triton's own cache has the binary."""

    def stop(*arguments: Any) -> None:
        raise _Uncached

    source = copy.copy(request.source)
    source.make_ir = stop
    try:
        triton.compile(source, target=request.target, options=request.options)
    except _Uncached:
        return False
    return True


def _size_key(request: Request) -> str:
    return digest("shared memory", __version__, request.variant)


def _run_as(candidate: _Candidate, warmup: Warmup) -> Any:
    """It does not see Triton's `AsyncCompileMode`, which would hand the compile to another thread."""
    context = contextvars.copy_context()
    for variable in context:
        if variable.name == "async_compile_active_mode":
            context.run(variable.set, None)
    context.run(_candidate.set, candidate)
    return context.run(warmup.run)
