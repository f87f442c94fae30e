"""The words of OpenCL C, CUDA and HIP, in terms that the reader of C prototypes knows."""

from __future__ import annotations

from tunewell.core.state import once
from tunewell.toolchain.hint_marks import Dialect

_ELEMENTS = {
    "char": "char",
    "uchar": "unsigned char",
    "short": "short",
    "ushort": "unsigned short",
    "int": "int",
    "uint": "unsigned",
    "long": "long",
    "ulong": "unsigned long",
    "float": "float",
    "double": "double",
    "half": "_Float16",
}
_OPENCL = {
    "uchar": "unsigned char",
    "half": "_Float16",
    "local": "__local",
    **dict.fromkeys(("constant", "__constant"), "const"),
    **dict.fromkeys(("kernel", "__kernel", "global", "__global", "private", "__private"), ""),
}
_CUDA = {
    **dict.fromkeys(("half", "__half"), "_Float16"),
    **dict.fromkeys(("nv_bfloat16", "__nv_bfloat16", "hip_bfloat16", "__hip_bfloat16"), "__bf16"),
    **dict.fromkeys(("nv_bfloat162", "__nv_bfloat162", "__hip_bfloat162"), "vector 2 __bf16"),
    **dict.fromkeys(("cuComplex", "cuFloatComplex", "hipComplex", "hipFloatComplex"), "float _Complex"),
    **dict.fromkeys(("cuDoubleComplex", "hipDoubleComplex"), "double _Complex"),
    **dict.fromkeys(("__global__", "__device__", "__constant__", "__grid_constant__"), ""),
    "__half2": "vector 2 _Float16",
}
_SPELLINGS = {"float32": "float", "float64": "double", "bool": "bool"} | {
    f"{sign}int{bits}": f"{'unsigned' if sign else 'signed'} {name}"
    for sign in ("", "u")
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long"))
}
_HALVES = {
    "cuda": {"float16": "__half", "bfloat16": "__nv_bfloat16"},
    "hip": {"float16": "_Float16", "bfloat16": "__bf16"},
}


def spelling_of(dtype: str, dialect: Dialect) -> str | None:
    return _HALVES.get(dialect, {}).get(dtype) or _SPELLINGS.get(dtype)


@once
def prelude(dialect: Dialect) -> str:
    lengths = (2, 3, 4, 8, 16) if dialect == "opencl" else (2, 3, 4)
    vectors = {
        f"{name}{length}": f"vector {length} {each}" for name, each in _ELEMENTS.items() for length in lengths
    }
    words = vectors | (_OPENCL if dialect == "opencl" else _CUDA)
    return "\n".join(f"#define {word} {meaning}".rstrip() for word, meaning in words.items())
