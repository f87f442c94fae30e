"""A warm Fortran call beside C's and f2py's, other buffers beside NumPy's, and the stencil example's gain."""

import array
import ctypes
import importlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import numpy.f2py
from harness import interleaved, report

import tunewell as tw
from tunewell.runtime.finder import load_kernel

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/fortran"
CALLS = 20_000
IN_FORTRAN = """
subroutine saxpy(n, a, x, y)
  integer, intent(in) :: n
  real, intent(in) :: a, x(n)
  real, intent(inout) :: y(n)
  y = y + a * x
end subroutine
"""
IN_C = "void saxpy(int n, float a, const float x[n], float y[n]) { while (n--) y[n] += a * x[n]; }"


def with_f2py(folder, name, directive=""):
    """Built by hand, since `f2py -c` needs Meson."""
    (folder / f"{name}.f90").write_text(IN_FORTRAN.replace("  y = ", f"{directive}\n  y = "))
    run = {"cwd": folder, "check": True, "capture_output": True}
    subprocess.run([sys.executable, "-m", "numpy.f2py", f"{name}.f90", "-m", name], **run)
    folders = np.get_include(), numpy.f2py.get_include(), sysconfig.get_path("include")
    sources = f"{name}.f90", f"{name}module.c", f"{numpy.f2py.get_include()}/fortranobject.c"
    flags = "-O3", "-march=native", "-DNDEBUG", "-shared", "-fPIC", *(f"-I{each}" for each in folders)
    subprocess.run(["gfortran", *flags, *sources, "-o", f"{name}.so"], **run)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(name).saxpy


def warm_calls(folder):
    space = tw.Space({"UNUSED": [0]})
    scope = {
        "x": np.ones(1, np.float32),
        "y": np.zeros(1, np.float32),
        "ax": array.array("f", [1]),
        "ay": array.array("f", [0]),
        "fortran": tw.Kernel("saxpy", tw.Fortran(IN_FORTRAN), space=space, key=["n"]),
        "c": tw.Kernel("saxpy", tw.C(IN_C), space=space, key=["n"]),
        "f2py": with_f2py(folder, "holding"),
        "f2py_without_gil": with_f2py(folder, "releasing", "!f2py threadsafe"),
    }
    statements = {
        "fortran": "fortran(1, 2.0, x, y)",
        "c": "c(1, 2.0, x, y)",
        "buffer": "c(1, 2.0, ax, ay)",
        "f2py": "f2py(2.0, x, y, 1)",
        "f2py_without_gil": "f2py_without_gil(2.0, x, y, 1)",
    }
    timers = {name: timeit.Timer(statement, globals=scope) for name, statement in statements.items()}
    for timer in timers.values():
        timer.timeit(3)

    def nanoseconds():
        rivals = {name: lambda each=each: each.timeit(CALLS) for name, each in timers.items()}
        return {name: each / CALLS * 1e9 for name, each in interleaved(101, **rivals).items()}

    # A small call releases the GIL only if there is another thread. A search leaves one for a second.
    for thread in threading.enumerate()[1:]:
        thread.join(5)
    alone = nanoseconds()
    with ThreadPoolExecutor(1) as pool:
        threaded = pool.submit(nanoseconds).result()
    for what, ns, ours, theirs, target in (
        ("Fortran / C", alone, "fortran", "c", 1.1),
        ("Fortran / f2py", alone, "fortran", "f2py", 1),
        ("among threads, Fortran / f2py", threaded, "fortran", "f2py", None),
        (
            "among threads, Fortran / f2py that releases the GIL",
            threaded,
            "fortran",
            "f2py_without_gil",
            None,
        ),
        ("array.array / NumPy", alone, "buffer", "c", 1.5),
    ):
        detail = f"{ns[ours]:.0f} ns, {ns[theirs]:.0f} ns"
        report(f"warm call, {what}", ns[ours] / ns[theirs], at_most=target, detail=detail)


def stencil(folder, n):
    """Each rival is the example's source as gfortran builds it. The winner's flags come from `export`."""
    name = f"{EXAMPLE}/kernels.py:laplacian"
    _, u, v = arguments = load_kernel(name)._declaration.callbacks.inputs({"n": n})
    config = load_kernel(name).tune(*arguments).config
    command = sys.executable, "-m", "tunewell", "export", name, "--problem", f"n={n}", "-o", "tuned.rsp"
    subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def built(label, *flags):
        command = "gfortran", "-cpp", *flags, "-shared", "-fPIC", EXAMPLE / "stencil.f90"
        subprocess.run([*command, "-c", "-o", "stencil.o"], cwd=folder, check=True)
        subprocess.run(["gfortran", "-shared", "stencil.o", "-o", f"{label}{n}.so"], cwd=folder, check=True)
        function = ctypes.CDLL(folder / f"{label}{n}.so")["__stencil_MOD_laplacian"]
        return lambda: function(ctypes.byref(ctypes.c_int(n)), u.ctypes, v.ctypes)

    seconds = interleaved(
        21,
        plain=built("plain", "-O3"),
        native=built("native", "-O3", "-march=native"),
        tuned=built("tuned", "@tuned.rsp"),
    )
    report(f"stencil of {n} cubed, speed over -O3", seconds["plain"] / seconds["tuned"], detail=str(config))
    report(f"stencil of {n} cubed, speed over -O3 -march=native", seconds["native"] / seconds["tuned"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TUNEWELL_HOME=f"{scratch}/home", TUNEWELL_PROGRESS="0")
        warm_calls(Path(scratch))
        for size in 256, 100:
            stencil(Path(scratch), size)
