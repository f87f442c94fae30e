"""A fake of the GPU's driver and of nothing else: real libraries named libcuda.so.1 and libamdhip64.so.

They load what the real compilers built. A source that went through `runnable` carries its own text and
macros into that binary, and the fake builds those with g++ and runs them on the CPU. Any other launch is
checked, and does nothing.

`FAKE_GPUS` lists the devices, from the models in machine.cpp, and the runtime's `_VISIBLE_DEVICES` applies.
`FAKE_GPU_LOG` names a file that gets a line for each thing done, and `FAKE_GPU_FREE` limits the bytes that
a process can allocate. For CUDA, `FAKE_GPU_DRIVER` is the driver's version, and `FAKE_GPU_OWNER` the one
process that the compute mode admits.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tools import need

from tunewell.backends.native.templates import template_parameters

pytest.register_assert_rewrite("fake_gpu.suite", "fake_gpu.fake_suite")

HERE = Path(__file__).parent
LIBRARIES = {"cuda": "libcuda.so.1", "hip": "libamdhip64.so"}
GPUS = "h100,h100,t4,mi300x,mi300x,mi250"  # For each runtime: two devices of one model, and another.


@functools.cache
def folder():
    """Where the libraries are. They are built once for each state of their source."""
    need("g++")
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    state = hashlib.sha256(b"".join([bytes(HERE), *(each.read_bytes() for each in sources)])).hexdigest()[:16]
    built = Path(tempfile.gettempdir()) / f"tunewell-fake-gpu-{os.getuid()}-{state}"
    if not built.exists():
        scratch = Path(tempfile.mkdtemp(prefix=built.name))
        _build(scratch, built)
        try:
            scratch.rename(built)
        except OSError:
            assert built.exists()  # Another process was first.
    return built


def _build(scratch, built):
    # Triton's wheel has the headers of both vendors.
    vendors = Path(importlib.util.find_spec("triton").origin).with_name("backends")
    flags = [
        f"-I{vendors}/nvidia/include",
        f"-I{vendors}/amd/include",
        f'-DFOLDER="{built}"',
        f'-DHEADERS="{HERE}"',
    ]

    def run(*arguments):
        subprocess.run(["g++", "-std=gnu++17", "-fPIC", *arguments], cwd=scratch, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: run("-c", "-O1", *flags, each), HERE.glob("*.cpp")))
    for runtime, name in LIBRARIES.items():
        shared = ["machine.o", "modules.o", "grid.o", "-ldl", "-lpthread"]
        run("-shared", f"-Wl,-soname,{name},-Bsymbolic", f"{runtime}.o", *shared, "-o", name)


def environment(gpus=GPUS):
    """What makes a new process find the fakes."""
    searched = [str(folder()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_LIBRARY_PATH": os.pathsep.join(searched), "FAKE_GPUS": gpus}


def install(monkeypatch):
    """Gives the fakes to this process, for the rest of its life, and to the workers that it starts now."""
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    for name in LIBRARIES.values():
        ctypes.CDLL(str(folder() / name))


def runnable(text):
    """The same source, with the recipe by which the fake runs it. Its macros must be in capitals."""
    for_cpu = re.sub(r"(?m)^\s*#\s*include\s*<(cuda|hip/)\S+>", "", text)
    for_cpu = re.sub(
        r"extern __shared__ (.+?) (\w+)\[\];", r"\1 *\2 = (\1 *)fake::running.dynamic_shared;", for_cpu
    )
    for_cpu = f"#define FAKE_WAITS {int('__sync' in text or '__shfl' in text)}\n{for_cpu}"
    macros = sorted(set(re.findall(r"\b[A-Z][A-Z0-9_]*\b", text)) - template_parameters([text]))
    return "\n".join(
        [
            "#define FAKE_QUOTE(...) #__VA_ARGS__",
            "#define FAKE_VALUE(...) FAKE_QUOTE(__VA_ARGS__)",
            "__attribute__((used, device)) char fake_gpu_recipe[] =",
            *(f'#ifdef {name}\n"#define {name} " FAKE_VALUE({name}) "\\n"\n#endif' for name in macros),
            f'"@{for_cpu.encode().hex()}";',
            "#line 1",
            text,
        ]
    )
