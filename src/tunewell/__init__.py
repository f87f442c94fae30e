"""Find the fastest configuration of a compute kernel, remember it, and ship it."""

from importlib import import_module as _import_module

from tunewell.core.version import __version__

TYPE_CHECKING = False  # Importing `typing` takes milliseconds, in which the command cannot yet catch Ctrl-C.
if TYPE_CHECKING:
    from tunewell.backends.c.program import C
    from tunewell.backends.cuda.source import CUDA, HIP
    from tunewell.backends.fortran.program import Fortran
    from tunewell.backends.opencl.source import OpenCL
    from tunewell.backends.python import Python
    from tunewell.check.standard import Tolerance
    from tunewell.core.device import Device
    from tunewell.core.errors import ArgumentError, Error, NotTuned, TuningError
    from tunewell.core.hints import Flags, Inline, Unroll
    from tunewell.core.options import configure, options
    from tunewell.core.space import Space
    from tunewell.core.state import stats
    from tunewell.runtime.decision import Decision
    from tunewell.runtime.kernel import Kernel, Op
    from tunewell.runtime.problem import pow2
    from tunewell.selector.model import Selector
    from tunewell.strategy.search import search

__all__ = [
    "CUDA",
    "HIP",
    "ArgumentError",
    "C",
    "Decision",
    "Device",
    "Error",
    "Flags",
    "Fortran",
    "Inline",
    "Kernel",
    "NotTuned",
    "Op",
    "OpenCL",
    "Python",
    "Selector",
    "Space",
    "Tolerance",
    "TuningError",
    "Unroll",
    "__version__",
    "configure",
    "options",
    "pow2",
    "search",
    "stats",
]

# Names load on first use, so a program pays only for what it touches, and the worker starts without NumPy.
_NAMES_BY_MODULE = {
    "backends.c.program": ("C",),
    "backends.cuda.source": ("CUDA", "HIP"),
    "backends.fortran.program": ("Fortran",),
    "backends.opencl.source": ("OpenCL",),
    "backends.python": ("Python",),
    "core.state": ("stats",),
    "core.device": ("Device",),
    "core.errors": ("ArgumentError", "Error", "NotTuned", "TuningError"),
    "core.hints": ("Flags", "Inline", "Unroll"),
    "core.options": ("configure", "options"),
    "core.space": ("Space",),
    "check.standard": ("Tolerance",),
    "runtime.decision": ("Decision",),
    "runtime.kernel": ("Kernel", "Op"),
    "runtime.problem": ("pow2",),
    "selector.model": ("Selector",),
    "strategy.search": ("search",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = value = getattr(_import_module(f"tunewell.{module}"), name)
                return value
        if name == "ops":
            return _import_module("tunewell.ops")
        raise AttributeError(f"module 'tunewell' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
