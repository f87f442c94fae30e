"""Reads a Triton kernel as Triton does, from its syntax tree, and digests it with all that it refers to.

No file name, line number or comment is in the digest, and all versions of Python give the same one.
Nothing here imports Triton.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Callable, Iterator
from typing import Any

from tunewell.core.records import digest
from tunewell.core.state import ForkSafeLock

_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug")
UNKNOWN = object()
PARSING = ForkSafeLock()  # In Python 3.11, `ast.parse` is not safe in threads.


def is_jitted(value: object) -> bool:
    """Whether it is a `@triton.jit` or constexpr function, interpreted or not."""
    is_tritons = any(str(kind.__module__).startswith("triton.runtime.") for kind in type(value).__mro__)
    return is_tritons and inspect.isfunction(getattr(value, "fn", None))


def is_part_of_triton(value: object) -> bool:
    value = value.fn if is_jitted(value) else value  # type: ignore[attr-defined]
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0] == "triton"


class Body:
    """One function's tree, and the names around it. Raises `OSError` if it has no source."""

    def __init__(self, jitted: Any) -> None:
        function = jitted.fn
        # `src` may have been rewritten. The interpreter has none.
        text = getattr(jitted, "src", None) or textwrap.dedent(inspect.getsource(function))
        try:
            with PARSING:
                tree = ast.parse(text).body[0]
        except SyntaxError as error:
            raise OSError(error) from None
        if not isinstance(tree, ast.FunctionDef):
            raise OSError(f"{function} is not made by `def`")
        self.tree = tree
        self._function = function
        self._locals = {node.arg for node in ast.walk(tree.args) if isinstance(node, ast.arg)} | {
            node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def value_of(self, node: ast.AST) -> Any:
        """What `name` or `module.name` stands for outside the function, or else `UNKNOWN`."""
        if isinstance(node, ast.Attribute):
            owner = self.value_of(node.value)
            return (
                getattr(owner, node.attr, UNKNOWN) if isinstance(owner, types.ModuleType | type) else UNKNOWN
            )
        if not isinstance(node, ast.Name) or node.id in self._locals:
            return UNKNOWN
        if node.id in self._cells:
            try:
                return self._cells[node.id].cell_contents
            except ValueError:  # It is not assigned yet.
                return UNKNOWN
        return self._function.__globals__.get(node.id, self._function.__builtins__.get(node.id, UNKNOWN))


def triton_version() -> str:
    return str(getattr(sys.modules.get("triton"), "__version__", ""))


def kernel_digest(kernel: Any, digest_of: Callable[[object], str]) -> str:
    """Digests a jitted function and the heuristics round it. `digest_of` is for values not of Triton."""
    return _Digester(digest_of).of(kernel)


def binary_digest(value: Any, digest_of: Callable[[object], str]) -> str:
    """As `kernel_digest`, but with every detail that can change a binary, such as the fields of a layout."""
    return _ExactDigester(digest_of).of(value)


class _Digester:
    def __init__(self, digest_of: Callable[[object], str]) -> None:
        self._digest_of = digest_of
        self._done: dict[int, tuple[object, str]] = {}

    def of(self, value: Any) -> str:
        if id(value) not in self._done:
            self._done[id(value)] = value, "itself"  # A value that refers to itself gets this.
            self._done[id(value)] = value, digest(*self._parts(value))
        return self._done[id(value)][1]

    def _parts(self, value: Any) -> Iterator[str]:
        kind = type(value).__name__
        if isinstance(value, tuple | list):
            yield from map(self.of, value)
        elif isinstance(value, types.ModuleType):
            yield "module"
        elif is_jitted(value):
            yield from [value.fn.__qualname__] if is_part_of_triton(value) else self._function(value)
        elif hasattr(value, "fn") and hasattr(value, "arg_names"):  # heuristics, or an autotuner
            heuristics, configs = getattr(value, "values", {}), getattr(value, "configs", ())
            yield from (name + self._digest_of(each) for name, each in heuristics.items())
            yield from (self.of([*config.all_kwargs().items()]) for config in configs)
            yield self.of(value.fn)
        elif isinstance(value, type) and any(map(is_jitted, vars(value).values())):  # an aggregate
            yield from (name + self.of(each) for name, each in vars(value).items() if is_jitted(each))
            yield from getattr(value, "__annotations__", ())
        elif any(map(is_part_of_triton, type(value).__mro__)):
            yield self.of(value.value) if kind == "constexpr" else str(value) if kind == "dtype" else kind
        else:
            yield self._digest_of(value)

    def _function(self, jitted: Any) -> Iterator[str]:
        # Under the interpreter, the options of `triton.jit` are on the function's rewriter.
        options = getattr(getattr(jitted, "rewriter", None), "kwargs", None) or vars(jitted)
        yield from (f"{name} {options[name]}" for name in _OPTIONS if options.get(name))
        try:
            body = Body(jitted)
        except OSError:
            yield self._digest_of(jitted.fn)
            return
        yield self.of(list(jitted.fn.__defaults__ or ()))
        for node in (body.tree.args, *body.tree.body):
            yield from self._node(node, body)

    def _node(self, node: Any, body: Body) -> Iterator[str]:
        if isinstance(node, list):
            for item in node:
                yield from self._node(item, body)
            yield ";"
        elif not isinstance(node, ast.AST):
            yield repr(node)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # a docstring
            yield type(node).__name__
            if (value := body.value_of(node)) is not UNKNOWN and not _is_known_by_name(value):
                yield self.of(value)
            # Later versions of Python add fields, which old code leaves empty.
            for name, field in ast.iter_fields(node):
                if name not in ("kind", "type_comment") and (field or name == "value"):
                    yield name
                    yield from self._node(field, body)


class _ExactDigester(_Digester):
    """Stored decisions are found by the plain digest, so that one cannot be made finer."""

    def _parts(self, value: Any) -> Iterator[str]:
        yield from super()._parts(value)
        if is_jitted(value):
            # A function may read a global constant, and then assign to the same name.
            code = value.fn.__code__
            shadowed = map(value.fn.__globals__.get, code.co_varnames[code.co_argcount :])
            yield from (self.of(each) for each in shadowed if type(each).__name__ == "constexpr")
        elif isinstance(value, type):  # Triton's aggregates list their methods.
            yield self.of(list(getattr(value, "hash_attrs", ())))
            yield _text_of(vars(value).get("__annotations__"))
        elif isinstance(value, tuple):
            yield repr(getattr(value, "_fields", ()))
        elif not isinstance(value, list | types.ModuleType) and type(value).__name__ != "constexpr":
            yield _text_of(value)


def _text_of(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _is_known_by_name(value: object) -> bool:
    """Whether it is a function of Python's or Triton's. The interpreter swaps Triton's while it runs."""
    is_code = isinstance(value, types.FunctionType | types.BuiltinFunctionType | type) or is_jitted(value)
    return is_code and (is_part_of_triton(value) or getattr(value, "__module__", None) == "builtins")
