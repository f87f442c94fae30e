"""Checks a call against a GPU kernel's prototype. Its arrays may be on the device or on the host."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tunewell.backends.gpu.arrays import DeviceArray, GpuPlace
from tunewell.backends.gpu.protocol import LOCAL, POINTER, QUEUE, Driver
from tunewell.backends.native.arguments import Binder
from tunewell.backends.native.program import NativeProgram
from tunewell.backends.native.prototype import VOID, Argument, CType, Prototype, type_holding
from tunewell.core.arrays import Array
from tunewell.core.call import Call
from tunewell.core.errors import BuildError, Error, did_you_mean
from tunewell.core.state import once
from tunewell.toolchain.inputs import Dialect

_CODES = {
    "bool": "?",
    "float16": "e",
    "float32": "f",
    "float64": "d",
    "complex64": "8s",
    "complex128": "16s",
} | {
    f"{sign}int{bits}": code.upper() if sign else code
    for sign in ("", "u")
    for bits, code in zip((8, 16, 32, 64), "bhiq", strict=True)
}
_LARGEST_ALIGNMENT = 16
_COMPLEX = {"float32": "complex64", "float64": "complex128"}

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
    "cfloat_t": "float _Complex",  # PyOpenCL's
    "cdouble_t": "double _Complex",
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


class GpuBinder(Binder):
    """Its prototype is what the caller passes: the kernel's `own` arguments, then those for `symbols`.

    `driver` gives the driver of the current device.
    """

    _ARRAYS = "a NumPy array, or an array on the device"
    _OPEN_NUMBER = CType("double _Complex", "complex128")

    def __init__(
        self,
        program: NativeProgram,
        key: Collection[str],
        symbols: Mapping[str, str],
        driver: Callable[[], Driver],
    ) -> None:
        self.program, self.driver, kernel = program, driver, program.kernel
        is_opencl = program.dialect == "opencl"
        self._whole = whole = program.prototype()
        if whole.result.type not in (VOID, None):
            raise Error(f"{program.entry} returns a value, so it is not a kernel. Name that with `entry=`.")
        self._locals = [at for at, each in enumerate(whole.arguments) if each.is_local]
        if len(self._locals) > 1:
            raise Error(
                f"{kernel} has several `__local` arguments, and `shared` is the size of one. Keep one, and "
                "declare the others in the kernel's body."
            )
        own = [each for each in whole.arguments if not each.is_local]
        self.symbols = dict(symbols)  # The argument that fills each.
        if is_opencl:
            own, self.symbols = _renamed(kernel, own, self.symbols), {}
        self.own = len(own)
        extra = {
            name: _symbol(program, symbol)._replace(name=name, is_output=False)
            for symbol, name in self.symbols.items()
            if all(each.name != name for each in own)
        }
        super().__init__(
            kernel, Prototype((*own, *extra.values()), whole.result), program.sizes, key, program.bare_texts
        )
        self._keywords = set(symbols.values()) - {each.name for each in whole.arguments}
        self.by_position = sorted(self.names, key=self._keywords.__contains__)
        self._takes_queue = is_opencl and QUEUE not in self.names

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        kwargs = dict(kwargs)
        given = kwargs.pop(QUEUE, None) if self._takes_queue else None
        positional = dict(zip(self.by_position, args, strict=False))
        if self._keywords and len(positional) == len(args) and positional.keys().isdisjoint(kwargs):
            args, kwargs = (), positional | kwargs
        call = super().bind(args, kwargs)
        if self._keywords:  # Callbacks get these by keyword, as the caller gave them.
            call = call._replace(
                args=tuple(value for name, value in call.named.items() if name not in self._keywords),
                kwargs={name: value for name, value in call.named.items() if name in self._keywords},
            )
        on_device = [each for each in call.arrays.values() if isinstance(each, DeviceArray)]
        driver = self.driver()
        queue = driver.queue(on_device, given)
        for array in on_device:
            array.queue = queue
        return call._replace(place=GpuPlace(driver, queue, given))

    def codes(
        self, call: Call, defines: Sequence[str], types: Mapping[str, Any], tuned: Collection[str]
    ) -> list[str]:
        """How each argument travels under one config's macros, which may settle the types left open.

        `types` are the dtype and lanes of those that the preprocessor settled.
        """
        codes = []
        for argument in self.prototype.arguments:
            alias, is_open = argument.alias, not (argument.type or argument.is_record)
            if is_open and argument.name in types:
                dtype, lanes = types[argument.name]
                argument = argument._replace(type=type_holding(dtype), is_opaque=lanes > 1, lanes=lanes)
            elif is_open and not argument.is_opaque:
                settled = self.program.declared(f"{alias} {'*' * argument.is_array}x", defines)
                argument = argument._replace(type=settled.type, is_opaque=settled.is_opaque)
            if not argument.is_array:
                codes.append(self._code(argument, call))
            elif (array := call.arrays.get(argument.name)) is None or self._holds(argument, array):
                codes.append(POINTER)
            else:
                error = self._error(
                    argument.name, f"is {array.dtype}, which does not fit {alias} here. Convert it."
                )
                raise BuildError(str(error)) if alias in tuned else error
        return codes

    def slots(self, codes: Sequence[str]) -> list[str]:
        """What the driver loads the kernel with."""
        slots = list(codes[: self.own])
        for position in self._locals:
            slots.insert(position, LOCAL)
        return slots

    def _code(self, argument: Argument, call: Call) -> str:
        if argument.is_record:
            return f"{call.named[argument.name].nbytes}s"
        kind = self.type_of(argument, call)
        dtype = kind.dtype if kind else "int32" if argument.alias.startswith("enum ") else ""
        if dtype not in _CODES or argument.is_opaque:
            raise Error(
                f"The type {dtype or argument.alias} of `{argument.name}` in {self._kernel} cannot be passed "
                f"by value. {self._whole.with_stand_in([argument], 'float', self.program.entry)}"
            )
        return _CODES[dtype]

    def _is_null(self, argument: Argument, value: Any) -> bool:
        return argument.name not in self.symbols.values() and super()._is_null(argument, value)

    def _described(self, argument: Argument, value: Any) -> Array:
        driver = self.driver()
        if isinstance(value, np.ndarray) or (array := driver.array_of(value, argument.name)) is None:
            return super()._described(argument, value)
        if not array.dtype:  # Plain memory holds what the kernel says it does.
            array = self._typed(argument, array)
        # A misaligned access would cost the caller its whole context.
        element = int(re.sub(r"\D", "", argument.type.dtype) or 8) // 8 if argument.type else 1
        alignment = min(element * (1 if argument.lanes == 3 else argument.lanes), _LARGEST_ALIGNMENT)
        if array.address % alignment and self._holds(argument, array):
            raise self._error(
                argument.name, f"does not start at a multiple of {alignment} bytes. Pass a copy of it."
            )
        return DeviceArray(array, driver)

    def _typed(self, argument: Argument, memory: Array) -> Array:
        if argument.type is None and not argument.is_opaque:
            raise self._error(argument.name, "has no dtype, and its type is open. Pass an array with one.")
        kind = np.dtype(argument.type.dtype if argument.type else np.uint8)
        layout = kind.name, kind.itemsize, [memory.size // kind.itemsize], [kind.itemsize]
        return Array(memory.given, *layout, memory.address, memory.place, memory.is_writable)

    def _holds(self, argument: Argument, array: Array) -> bool:
        """A vector's elements may also come as complex numbers, or as the fields of a record."""
        if super()._holds(argument, array):
            return True
        assert argument.type is not None
        fields = getattr(getattr(array.given, "dtype", None), "fields", None) or {}
        is_record = {str(field[0].base) for field in fields.values()} == {argument.type.dtype}
        return argument.is_opaque and (is_record or array.dtype == _COMPLEX.get(argument.type.dtype))


def _renamed(kernel: str, own: list[Argument], symbols: Mapping[str, str]) -> list[Argument]:
    """In OpenCL, constant memory that the host fills is an argument of the kernel."""
    arrays = [each.name for each in own if each.is_array]
    for symbol, name in symbols.items():
        if symbol not in arrays:
            raise Error(
                f"`symbols` names {symbol!r}, which is no pointer argument of {kernel}. OpenCL fills "
                f"constant memory through one, like `__constant float *{symbol}`. "
                f"{did_you_mean(symbol, arrays)}"
            )
        if name != symbol and (any(each.name == name for each in own) or [*symbols.values()].count(name) > 1):
            raise Error(f"`symbols` gives {kernel} two arguments called {name!r}. Choose another keyword.")
    return [each._replace(name=symbols.get(each.name, each.name)) for each in own]


def _symbol(program: NativeProgram, symbol: str) -> Argument:
    """The argument that fills a symbol, typed by its declaration. Failing that, it takes any array."""
    name = re.escape(symbol.rpartition("::")[2])
    pattern = (
        rf"([^;{{}}()\n]*__(?:constant|device)__(?:__align__\(\d+\)|[^;{{}}(),=])*?)\b{name}\b ?([\[;=])"
    )
    for text in program.bare_texts:
        if found := re.search(pattern, text):
            declared = program.declared(f"{found[1]} *x")
            is_array = found[2] == "[" or declared.is_opaque or not declared.type
            return declared._replace(is_array=is_array, is_opaque=declared.is_opaque or not declared.type)
    return Argument(symbol, None, "", is_array=True, is_opaque=True)


def spelling_of(dtype: str, dialect: Dialect) -> str | None:
    return _HALVES.get(dialect, {}).get(dtype) or _SPELLINGS.get(dtype)


@once
def prelude(dialect: Dialect) -> str:
    """The words of OpenCL C, CUDA or HIP, defined in terms that the reader of C prototypes knows."""
    lengths = (2, 3, 4, 8, 16) if dialect == "opencl" else (2, 3, 4)
    vectors = {
        f"{name}{length}": f"vector {length} {each}" for name, each in _ELEMENTS.items() for length in lengths
    }
    words = vectors | (_OPENCL if dialect == "opencl" else _CUDA)
    return "\n".join(f"#define {word} {meaning}".rstrip() for word, meaning in words.items())
