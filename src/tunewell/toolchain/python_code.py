"""A digest of a Python callable: its code, closures, referenced globals and callees.

No file name, line number, comment or address is in it. A value that cannot be digested counts by its type.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import hashlib
import os
import sys
import types
from array import array as ArrayType
from collections.abc import Iterator
from typing import Any

import numpy as np

from tunewell.core.arrays import array_of, is_tensor
from tunewell.core.records import digest
from tunewell.toolchain.triton_code import is_part_of_triton, kernel_digest, triton_version

_DEEPEST = 60
_PLAIN = (int, float, complex, str, bytes, type(None), range, slice, np.generic, np.dtype, enum.Enum)
_TELLING = ("operator", "datetime")  # Modules whose values are told apart by their `repr`.
_PLACES = frozenset({"__file__", "__name__", "__spec__", "__loader__", "__cached__", "__builtins__"})
_CLASS_TRIVIA = frozenset(
    {"__doc__", "__module__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl"}
)
_JITS = ("numba", "llvmlite", "jax", "jaxlib", "taichi", "warp")
# Never the user's own code, even in a checkout or a copy. Their objects hold caches, locks and addresses.
_LIBRARIES = ("tunewell", *_JITS)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def code_digest(function: object, with_data: bool = True) -> str:
    """Exact, and so bound to this version of Python. Unless `with_data`, arrays count by dtype and shape."""
    return _Digester(function, portable=False, with_data=with_data).of(function, 0)


def digest_and_jit(function: object) -> tuple[str, bool]:
    """`code_digest`, and whether it is or refers to a function that a JIT or Cython has compiled."""
    digester = _Digester(function, portable=False)
    return digester.of(function, 0), digester.has_met_jit


def portable_digest(function: object) -> str:
    """For a small callback of a compiled kernel, whose decisions should outlive a Python version.

    Only operands, operators and branch conditions count, since those are what versions share.
    """
    return _Digester(function, portable=True).of(function, 0)


class _Digester:
    def __init__(self, root: object, portable: bool, with_data: bool = True) -> None:
        self._portable, self._with_data = portable, with_data
        while isinstance(root, functools.partial):
            root = root.func
        self._package = _package_of(root)
        self.has_met_jit = False
        self._done: dict[int, tuple[object, str]] = {}

    def of(self, value: Any, depth: int) -> str:
        if type(value) is int:
            return hex(value)  # Python refuses to print a long one in decimal.
        if isinstance(value, _PLAIN):
            return f"{value.dtype} {value.item()!r}" if isinstance(value, np.generic) else repr(value)
        if id(value) not in self._done:
            self._done[id(value)] = value, "itself"  # What a cycle finds.
            parts = self._parts(value, depth + 1) if depth < _DEEPEST else iter(())
            try:
                self._done[id(value)] = value, digest(type(value).__name__, *parts)
            except Exception:  # It is on a device, another thread is changing it, or it is a proxy.
                self._done[id(value)] = value, type(value).__name__
        return self._done[id(value)][1]

    def _parts(self, value: Any, depth: int) -> Iterator[str | bytes]:
        if isinstance(value, tuple | list | collections.deque | ArrayType):
            yield from (self.of(item, depth) for item in value)
        elif isinstance(value, set | frozenset):
            yield from sorted(self.of(item, depth) for item in value)
        elif isinstance(value, dict | types.MappingProxyType):
            yield from sorted(self.of(name, depth) + self.of(item, depth) for name, item in value.items())
        elif isinstance(value, np.ndarray | bytearray) or is_tensor(value):
            if (array := array_of(value, "a value")) and not array.view.dtype.hasobject:
                yield f"{array.dtype} {array.view.shape}"
                yield _content(array.view) if self._with_data else b""
        elif isinstance(value, functools.partial):
            yield self.of((value.func, value.args, value.keywords), depth)
        elif isinstance(value, types.MethodType):
            yield self.of((value.__func__, value.__self__), depth)
        elif isinstance(value, staticmethod | classmethod | property):
            yield self.of(value.fget if isinstance(value, property) else value.__func__, depth)
        elif isinstance(value, types.ModuleType):
            yield value.__name__.rpartition(".")[2]
        elif isinstance(value, types.FunctionType):
            yield from self._function(value, depth)
        elif isinstance(value, type):
            yield value.__qualname__
            if not self._is_own(value):
                yield _package_of(value)
            else:
                members = {name: member for name, member in vars(value).items() if name not in _CLASS_TRIVIA}
                yield self.of((value.__bases__, members), depth)
        else:
            yield from self._instance(value, depth)

    def _instance(self, value: Any, depth: int) -> Iterator[str]:
        kind = type(value)
        self.has_met_jit |= _is_jitted(value)
        if hasattr(kind, "_source_digest"):  # a tunewell kernel
            yield value._source_digest()
        elif any(map(is_part_of_triton, kind.__mro__)):
            yield triton_version() + kernel_digest(value, lambda other: self.of(other, depth))
        elif isinstance(value, types.SimpleNamespace) or self._is_own(kind):
            slots = [name for base in kind.__mro__ for name in vars(base) if _is_slot(base, name)]
            state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
            yield self.of((kind, state), depth)
        elif (
            kind.__name__ in ("dtype", "device", "Decimal", "Fraction", "Pattern")
            or kind.__module__ in _TELLING
        ):
            yield repr(value)
        elif isinstance(value, os.PathLike):
            yield os.path.basename(value)
        elif wrapped := callable(value) and getattr(value, "__wrapped__", None):  # a decorator's object
            yield self.of(wrapped, depth)
        elif callable(value):
            # A built-in, a method of one, or a library's object with settings, such as a PyTorch layer.
            yield f"{_package_of(value)} {getattr(value, '__name__', '')}"
            yield self.of((getattr(value, "__self__", None), getattr(value, "__dict__", None)), depth)

    def _function(self, function: types.FunctionType, depth: int) -> Iterator[str]:
        cells = [_cell_value(cell) for cell in function.__closure__ or ()]
        if not self._is_own(function):
            yield f"{_package_of(function)} {function.__qualname__}"
            yield self.of([cell for cell in cells if callable(cell)], depth)
            return
        code = function.__code__
        yield self.of((function.__defaults__, function.__kwdefaults__, cells), depth)
        yield repr(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        instructions = list(_instructions(code))
        for instruction, following in zip(instructions, [*instructions[1:], instructions[-1]], strict=True):
            # Since Python 3.13 a call's keywords are a constant like any other.
            if not (self._portable and following.opname == "CALL_KW"):
                yield from self._instruction(instruction, depth)
        attributes = sorted({each.argval for each in instructions if each.opname in _ATTRIBUTE_LOADS})
        names = sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        referenced = [function.__globals__.get(name) for name in names if name not in _PLACES]
        imported = [sys.modules.get(each.argval) for each in instructions if each.opname == "IMPORT_NAME"]
        yield self.of(referenced, depth)
        modules = [value for value in (*referenced, *cells, *imported) if isinstance(value, types.ModuleType)]
        functions = [value for value in (*referenced, *cells) if isinstance(value, types.FunctionType)]
        self.has_met_jit |= any(_is_jitted(vars(each).get(name)) for each in modules for name in attributes)
        # It may compile a function for each config as it runs.
        self.has_met_jit |= any(_package_of(each) in _JITS for each in (*modules, *functions))
        modules = list(filter(self._is_own, modules))
        for module in modules:  # Grows, for `package.module.function`.
            for name in attributes:
                if name in vars(module) and name not in _PLACES:
                    yield name + self.of(value := vars(module)[name], depth)
                    if self._is_own_module(value) and value not in modules:
                        modules.append(value)

    def _instruction(self, instruction: dis.Instruction, depth: int) -> Iterator[str]:
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_COMMON_CONSTANT" and isinstance(argument, int | str | None):
            name = "LOAD_CONST"  # Python 3.15 loads True, -1 and a few others so.
        if instruction.opcode in dis.hasconst or name in ("LOAD_SMALL_INT", "LOAD_CONST"):
            argument = "code" if isinstance(argument, types.CodeType) else self.of(argument, depth)
        if not self._portable:
            yield f"{name} {argument}"
        elif name == "BINARY_OP":
            yield from [instruction.argrepr] if instruction.argrepr != "[]" else []
        elif "JUMP" in name and "_IF_" in name:
            yield name.partition("_IF_")[2].removesuffix("_OR_POP")
        elif name.startswith(_OPERAND_USES) and argument not in ("code", "None", ".0"):
            yield from map(str, argument) if isinstance(argument, tuple) else [str(argument)]
        elif name in ("UNARY_NOT", "UNARY_NEGATIVE", "UNARY_INVERT"):
            yield name

    def _is_own_module(self, value: object) -> bool:
        return isinstance(value, types.ModuleType) and self._is_own(value)

    def _is_own(self, value: Any) -> bool:
        """Whether this is the user's code. A library's counts by name alone."""
        if isinstance(value, types.FunctionType):
            path = value.__code__.co_filename
            package = str(value.__globals__.get("__name__")).partition(".")[0]
        else:
            module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
            package = _package_of(value)
            path = getattr(module, "__file__", None) or ""
        if package in sys.builtin_module_names or path.startswith("<frozen"):
            return False
        if "-packages" + os.sep in path or package in _LIBRARIES or _is_installed(package):
            return package == self._package
        return not path.startswith(_STANDARD_LIBRARY)


_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_OPERAND_USES = (
    *("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "STORE_FAST"),
    *("LOAD_ATTR", "LOAD_METHOD", "COMPARE_OP", "CONTAINS_OP", "IS_OP"),
)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        if instruction.opname not in ("NOP", "EXTENDED_ARG"):
            yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)


def _package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _is_installed(package: str) -> bool:
    """Whether an installer put this package where it is, as `pip install --target` does in any folder."""
    module = sys.modules.get(package)
    path = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    if package == "__main__" or not isinstance(path, str):
        return False
    folder = os.path.dirname(path.removesuffix(f"{os.sep}__init__.py"))
    return os.path.relpath(path, folder or ".") in _installed_files(folder)


@functools.cache
def _installed_files(folder: str) -> frozenset[str]:
    """The top of each package and module that the records of a folder list."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        for record in (each for each in os.listdir(folder) if each.endswith(".dist-info")):
            with (
                contextlib.suppress(OSError),
                open(os.path.join(folder, record, "RECORD"), errors="replace") as file,
            ):
                names += [line.partition(",")[0] for line in file if line.count("/") < 3]
    return frozenset(names)


def _is_jitted(value: object) -> bool:
    """Such a function may be typed for writable arrays, though it only reads them."""
    kind = type(value)
    if not callable(value) or isinstance(value, types.FunctionType | type) or _package_of(value) == "numpy":
        return False
    wraps = any(hasattr(value, name) for name in ("py_func", "__wrapped__"))
    is_foreign = _package_of(kind) not in (*sys.stdlib_module_names, "numpy", "torch", "triton", "tunewell")
    return kind.__name__ in ("cython_function_or_method", "fused_cython_function") or (wraps and is_foreign)


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None


def _is_slot(owner: type, name: str) -> bool:
    return isinstance(vars(owner)[name], types.MemberDescriptorType)


def _content(view: np.ndarray[Any, Any]) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(view).reshape(-1).view(np.uint8).data).digest()
