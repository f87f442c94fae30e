"""Ends the compile of a config that cannot fit in shared memory, before the stages that cost the most.

Triton learns the size in its LLVM stage, and tests it only when it loads the binary. The first few passes of
that stage give the same size, so they are run on a copy. They are private to Triton, so this is done only on
releases where the two sizes were compared. Any other Triton compiles in full.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import triton
from triton._C import libtriton
from triton._C.libtriton import ir, passes
from triton.compiler import make_backend
from triton.runtime.errors import OutOfResources

from tunewell.core.records import digest
from tunewell.core.state import once
from tunewell.toolchain.triton_drafts import parsed_module

# For a release and a backend, a digest of the source of its `make_llir`, which a fork would have changed.
_VERIFIED = {
    ("3.4.0", "cuda"): "2c277b2668dfe378",
    ("3.4.0", "hip"): "41f190710e360485",
    ("3.6.0", "cuda"): "840e79b4e982b6ad",
    ("3.6.0", "hip"): "e3f3d6cb0e3aeee4",
    ("3.8.0", "cuda"): "4c2f0ce4a1064a01",
    ("3.8.0", "hip"): "41c6349afca61f70",
    ("3.9.0", "cuda"): "78436d958df39224",
    ("3.9.0", "hip"): "3eb878b05a20b2de",
}

_limit: contextvars.ContextVar[int | None] = contextvars.ContextVar("shared memory", default=None)


@contextlib.contextmanager
def limited_to(most_bytes: int, target: Any) -> Iterator[None]:
    """A compile in this block may raise `OutOfResources`, as loading its binary would have."""
    token = _limit.set(most_bytes if _prepare(type(make_backend(target)), target.backend) else None)
    try:
        yield
    finally:
        _limit.reset(token)


def _fingerprint(backend: Any) -> str:
    try:
        return digest(inspect.getsource(backend.make_llir))[:16]
    except (AttributeError, OSError, TypeError):
        return ""


@once
def _prepare(kind: Any, name: str) -> bool:
    """Puts the test into the stages of a backend class, if that is one of those verified."""
    if _VERIFIED.get((triton.__version__, name)) != _fingerprint(kind):
        return False
    add_stages, add_passes = kind.add_stages, _PASSES[name]

    @functools.wraps(add_stages)
    def add_stages_with_test(backend: Any, stages: dict[str, Any], options: Any, *rest: Any) -> None:
        add_stages(backend, stages, options, *rest)
        if (limit := _limit.get()) is not None:
            add = functools.partial(add_passes, backend=backend, options=options)
            stages["llir"] = functools.partial(_if_it_fits, stages["llir"], add, limit)

    kind.add_stages = add_stages_with_test
    return True


def _if_it_fits(
    stage: Callable[..., Any], add_passes: Callable[[Any], None], limit: int, module: Any, metadata: Any
) -> Any:
    size = 0
    with contextlib.suppress(Exception):  # If the size cannot be had early, the full compile tells.
        copy = parsed_module(module.str_nodebug(), module.context)
        add_passes(manager := ir.pass_manager(module.context))
        manager.run(copy, *["shared_memory"] * (_release() >= (3, 6)))
        size = copy.get_int_attr("ttg.shared") or 0
    if size > limit:
        raise OutOfResources(size, limit, "shared memory")
    return stage(module, metadata)


def _release() -> tuple[int, ...]:
    return tuple(map(int, triton.__version__.split(".")[:2]))


def _add_nvidia_passes(manager: Any, backend: Any, options: Any) -> None:
    own, release = libtriton.nvidia.passes, _release()
    if release < (3, 5):
        own.ttnvgpuir.add_lower_mma(manager)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager, *[False] * (release >= (3, 8)))
    passes.convert.add_scf_to_cf(manager)
    if release < (3, 5):
        passes.ttgpuir.add_allocate_shared_memory(manager)
        return
    passes.gluon.add_inliner(manager)
    ptx = sys.modules[type(backend).__module__].get_ptx_version_from_options(options, backend.target.arch)
    own.ttgpuir.add_allocate_shared_memory_nv(manager, backend._parse_arch(options.arch), ptx)


def _add_amd_passes(manager: Any, backend: Any, options: Any) -> None:
    own, release = libtriton.amd.passes.ttgpuir, _release()
    if release >= (3, 6):
        own.add_update_async_wait_count(manager, options.arch)
    if release < (3, 7):
        own.add_optimize_lds_usage(manager, options.arch, 0)
    else:
        own.add_warp_pipeline_conversion(manager, options.arch)
    passes.convert.add_scf_to_cf(manager)
    if release >= (3, 6):
        passes.gluon.add_inliner(manager)
    passes.convert.add_index_to_llvmir(manager)
    allocate = (passes.ttgpuir if release < (3, 5) else own).add_allocate_shared_memory
    allocate(manager, *[options.arch] * (release >= (3, 8)))


_PASSES = {"cuda": _add_nvidia_passes, "hip": _add_amd_passes}
